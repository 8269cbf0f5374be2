"""readers.numpy

Its listing has two `facts`: `dtype`, NumPy's name for the data set's type, and `ndim`, its number of axes.
"""

import os
from dataclasses import replace

import numpy as np

from feedline._core.schema import ENUMS, ArgSchema
from feedline.errors import ArgumentError, DataError, StateError
from feedline_server.data.formats.file_list import FileList
from feedline_server.data.formats.npy import Header, common_type, distinct_headers, parse_header, require_whole
from feedline_server.data.formats.unlabelled_folders import DEFAULT_PATTERN, list_two_levels
from feedline_server.data.listing.folders import require_folder
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.named_files import list_named
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, PerSample, SampleError
from feedline_server.graph.declaration import Arg, Ignored, Output, operator
from feedline_server.graph.document import Node
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.axes import dense_strides
from feedline_server.ops.common.convert import convert
from feedline_server.ops.gather.on_cpu import gather_on_cpu
from feedline_server.ops.gather.slice import Slice, coordinates
from feedline_server.ops.gather.window import Window
from feedline_server.ops.readers.base import Reader

# For each argument that places the region, the one of `slice` that means the same.
_REGION = {f"{kind}roi_{part}": f"{kind}{part}" for kind in ("", "rel_") for part in ("start", "end", "shape")}


@operator("readers.numpy")
class NumpyReader(Reader):
    """Read arrays from .npy files, whole or a region of each.

    With only `file_root`, its own files are read and then those of its sub-folders, in sorted order. The arrays may
    differ in their extents, but not in their type or their number of axes.
    """

    array = Output("Each file's array, in row-major order and this machine's byte order.")

    file_root: str | None = Arg("str", "The folder to list, or the one that `files` and `file_list` start from.")
    file_filter: str = Arg("str", "A glob pattern for the names of the files in a listed folder.", DEFAULT_PATTERN)
    file_list: str | None = Arg(
        "str", "A text file with a path on each line. Without `file_root`, paths start from its folder."
    )
    files: list[str] | None = Arg("str", "The paths to read.", many=True)
    roi_start = coordinates("int", "Where the region starts. The default is 0.")
    rel_roi_start = coordinates("float", "Where the region starts, as a fraction of the extent.")
    roi_end = coordinates("int", "The region's excluded end. The default is the extent.")
    rel_roi_end = coordinates("float", "The region's excluded end, as a fraction.")
    roi_shape = coordinates("int", "The region's extents.")
    rel_roi_shape = coordinates("float", "The region's extents, as fractions.")
    roi_axes: list[int] = Arg("int", "The axes that the coordinates are for. An empty list means all.", [], many=True)
    out_of_bounds_policy: str = Arg(
        "str",
        'What a region that leaves the array does: fail, shrink, or get `fill_value` ("pad" or "constant").',
        "error",
        choices=["error", "trim_to_shape", "pad", "constant"],
    )
    fill_value: np.ndarray = Arg("float", "What to pad with, converted as `cast` does.", 0.0, finite=False)

    cache_header_information = Ignored("bool", False)
    register_buffers = Ignored("bool", True)
    use_o_direct = Ignored("bool", False)

    typed_by_data = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._slice = Slice(replace(node, args={"out_of_bounds_policy": self.out_of_bounds_policy}))
        # It gets this operator's own arguments, so that its messages have their names.
        vars(self._slice).update({theirs: getattr(self, ours) for ours, theirs in _REGION.items()})
        self._slice.axes = PerSample(ArgSchema("roi_axes", "int", "", many=True), self.roi_axes)
        self._has_region = any(name in node.args for name in _REGION)

    def check(self) -> None:
        super().check()
        self.refuse_together("files", "file_list")
        self.refuse_together("roi_start", "rel_roi_start")
        self.refuse_together("roi_end", "rel_roi_end", "roi_shape", "rel_roi_shape")
        if self.file_root is None and self.files is None and self.file_list is None:
            raise ArgumentError("nothing says what to read. Give 'file_root', 'files' or 'file_list'.")
        if self.files == []:
            raise ArgumentError("'files' is empty. Give at least one item, or leave it out.")

    def folder(self, roots: Roots) -> str:
        return roots.resolve(os.path.dirname(self.file_list or "") if self.file_root is None else self.file_root)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        if self.file_root is not None:
            require_folder(roots, self.file_root)
        folder = self.folder(roots)
        if self.file_list is not None:
            written = FileList(roots, roots.resolve(self.file_list), folder)
            listing = list_named(roots, folder, written.paths(), progress)
            listing.warnings.extend(written.warnings)
        elif self.files is not None:
            entries = ((f"files[{i}]", name, None) for i, name in enumerate(self.files))
            listing = list_named(roots, folder, entries, progress)
        else:
            listing = list_two_levels(roots, folder, self.file_filter, progress)
        dtype, ndim = common_type(roots, folder, listing)
        return replace(listing, facts={"dtype": dtype.name, "ndim": ndim})

    def learn(self, listing: Listing) -> None:
        dtype, ndim = listing.facts.get("dtype"), listing.facts.get("ndim")
        if str(dtype) not in ENUMS["dtype"] or not isinstance(ndim, int) or not 0 <= ndim <= 64:
            raise StateError("the data set snapshot is damaged (the arrays have no type). Register the pipeline again.")
        super().learn(listing)
        self._stored = Spec(np.dtype(dtype), (None,) * ndim)

    def infer(self) -> Spec:
        return Spec.from_extents(self._stored.dtype, self._region(None, self._stored.extents())[1])

    def compute(self, batch: Batch) -> Ragged:
        files = self.fetch(batch)
        headers, which = self._headers(files)
        _, shapes, is_fortran, is_swapped, data_starts, data_ends = (
            np.array(field)[which] for field in zip(*headers, strict=True)
        )
        require_whole(files, shapes, data_ends)
        starts, extents = self._region(batch, shapes.astype(np.float64))
        arrays = batch.room_for(Extents.of(self._stored, extents))
        window = self._window(shapes.astype(np.int64), starts, extents, is_fortran, is_swapped)
        # Only the addresses of the source count, which need not be aligned.
        data = replace(files, offsets=files.offsets + np.append(data_starts, 0))

        def copy(rows: slice) -> None:
            part, swapped = arrays.part(rows), is_swapped[rows]
            gather_on_cpu(window[rows], data.part(rows), part)
            for values in [part.data] if swapped.all() else [part[row] for row in np.flatnonzero(swapped).tolist()]:
                values.byteswap(inplace=True)

        batch.in_parallel(copy, arrays.counts * arrays.dtype.itemsize)
        return arrays

    def _headers(self, files: Ragged) -> tuple[list[Header], np.ndarray]:
        """The batch's distinct headers, and which of them each row has."""
        starts, which = distinct_headers(files)
        headers, faults, stored = [], {}, self._stored
        for number, start in enumerate(starts):
            try:
                headers.append(header := parse_header(start))
                if (header.dtype, len(header.shape)) != (stored.dtype, stored.ndim):
                    raise DataError(
                        f"the array is {header.dtype} of shape {list(header.shape)}, but those of the data set are "
                        f"{stored.dtype} with ndim {stored.ndim}. Save all alike, or choose some with 'file_filter'."
                    )
            except DataError as error:
                faults[number] = str(error)
        if faults:
            row = int(np.isin(which, list(faults)).argmax())
            raise SampleError(row, faults[which[row]])
        return headers, which

    def _region(self, batch: Batch | None, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._slice.box(batch, shapes, "") if self._has_region else (np.zeros_like(shapes), shapes)

    def _window(
        self, shapes: np.ndarray, starts: np.ndarray, extents: np.ndarray, fortran: np.ndarray, swapped: np.ndarray
    ) -> Window:
        window = Window.cut(shapes, starts, extents)
        fill = convert(self.fill_value.reshape(1), self._stored.dtype)
        return replace(
            window,
            strides=np.where(fortran[:, None], dense_strides(window.lengths[:, ::-1])[:, ::-1], window.strides),
            # Bytes are swapped after the copy, the padding's too.
            fills=np.where(swapped[:, None], fill.byteswap(), fill),
        )
