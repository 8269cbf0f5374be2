"""readers.webdataset"""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief, refuse_unknown
from feedline.errors import ArgumentError
from feedline_server.data.formats.webdataset.keys import MAX_EXTENSIONS
from feedline_server.data.formats.webdataset.metadata import Metadata
from feedline_server.data.formats.webdataset.samples import INLINE, Component, Request, list_tars
from feedline_server.data.listing.filters import Filters
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import find_indices, find_shards
from feedline_server.data.order.split import path_keys
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.fetch.cache import copy_each
from feedline_server.ops.readers.fetch.sources import CheckedSource, Source
from feedline_server.ops.readers.fetch.tar_headers import TarHeaders
from feedline_server.ops.readers.order.positions import require_fit

_BEHAVIORS = ("empty", "skip", "error")


@operator("readers.webdataset")
class WebdatasetReader(Reader):
    """Read samples from tar files, in which the members that share a name up to its first dot form a sample.

    No index is needed, and shuffling covers all samples of all shards. docs/guides/shards.md has the details.
    """

    component = Output("The member's bytes or, for one of `numbers`, its value with the shape [1].", for_each="ext")

    paths: list[str] = Arg(
        "str", "The tar files, or patterns such as `train-{000..146}.tar` and `train/*.tar`.", required=True, many=True
    )
    ext: list[str] = Arg(
        "str", "An extension for each output. `jpg;png` stands for whichever comes first.", required=True, many=True
    )
    numbers: list[str] | None = Arg(
        "str",
        "The items of `ext` that hold one number as text, as `cls` does. They are parsed to int32, or to their "
        "`dtypes`. The first of an integer type is the class label. Not in DALI.",
        many=True,
    )
    dtypes: list[str] | None = Arg(
        "dtype", "A type for each output, as which its bytes are reinterpreted. The default is uint8.", many=True
    )
    missing_component_behavior: str = Arg(
        "str",
        'For a sample that lacks an extension: "empty" gives an empty tensor, "skip" leaves the sample out, and '
        '"error" refuses the data set. The default is "empty" with a warning.',
        "",
    )
    case_sensitive_extensions: bool = Arg("bool", "Whether extensions tell upper case from lower.", True)
    index_paths: list[str] | None = Arg(
        "str", "DALI's index file for each tar file. They are only checked against the tar files.", many=True
    )
    filters: list[Any] | None = Arg(
        "filters", "Beyond DALI: keep the samples whose JSON member passes these. See docs/guides/sampling.md."
    )

    def check(self) -> None:
        super().check()
        for name in ("paths", "ext"):
            if not getattr(self, name):
                raise ArgumentError(f"'{name}' is empty. Give at least one item.")
        if self.missing_component_behavior.lower() not in ("", *_BEHAVIORS):
            given = brief(self.missing_component_behavior)
            raise ArgumentError(f"'missing_component_behavior' must be one of {list(_BEHAVIORS)}, not {given}.")
        if self.dtypes is not None and len(self.dtypes) != len(self.ext):
            raise ArgumentError(f"'dtypes' has {len(self.dtypes)} items and 'ext' has {len(self.ext)}.")
        refuse_unknown("item of 'ext' in 'numbers':", self.numbers or (), self.ext)
        for component in self._request.components:
            if not component.alternatives or any(one.startswith(b".") for one in component.alternatives):
                raise ArgumentError(f"{brief(component.ext)} is not an extension. Write it as 'jpg' or 'seg.png'.")
            if component.is_number and component.dtype.kind == "b":
                raise ArgumentError(f"'{component.ext}' is one of 'numbers', so its type cannot be bool.")
        if max(len(self.ext), len(self._request.extensions)) > MAX_EXTENSIONS:
            raise ArgumentError(f"'ext' has more than the limit of {MAX_EXTENSIONS} extensions.")

    @functools.cached_property
    def _request(self) -> Request:
        components = []
        for place, ext in enumerate(self.ext):
            is_number, text = ext in (self.numbers or ()), ext.encode(errors="surrogateescape")
            alternatives = (text if self.case_sensitive_extensions else text.lower()).split(b";")
            dtype = np.dtype(self.dtypes[place] if self.dtypes else "int32" if is_number else "uint8")
            components.append(Component(ext, tuple(filter(None, alternatives)), dtype, is_number))
        return Request(components, self.case_sensitive_extensions, self.missing_component_behavior.lower())

    def infer(self) -> tuple[Spec, ...]:
        return tuple(Spec(one.dtype, (1 if one.is_number else None,)) for one in self._request.components)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        files = find_shards(roots, self.paths)
        indices = find_indices(roots, self.index_paths, "index_paths", files)
        return list_tars(roots, files, indices, self._request, self._metadata(), progress)

    def _metadata(self) -> Metadata | None:
        key = None if self.group_by in ("size", "aspect_ratio") else self.group_by
        if not (self.filters or key):
            return None
        named = [one for one in self._request.extensions if one.lower().rpartition(b".")[2] == b"json"]
        extension = named[0] if named and b"json" not in named else b"json"
        return Metadata(extension, Filters(self.filters) if self.filters else None, key)

    def split_keys(self, listing: Listing) -> np.ndarray:
        return path_keys(listing.names, listing.name_ends, self.split_parts, has_extension=False)

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        require_fit(listing.packing and len(listing.name_ends) and all(map(self._is_sound, range(len(self.ext)))))

    def _is_sound(self, place: int) -> bool:
        component, shape = self._request.components[place], self.listing.sizes.shape
        if component.is_number:
            numbers = self.listing.columns.get(f"{place}.numbers")
            return numbers is not None and (numbers.dtype, numbers.shape) == (component.dtype, shape)
        offsets, sizes = self._located(place)
        if not (offsets.dtype == sizes.dtype == np.int64 and offsets.shape == sizes.shape == shape):
            return False
        is_whole = component.dtype.itemsize == 1 or not (sizes % component.dtype.itemsize).any()
        return bool(is_whole and sizes.min() >= 0 and not ((offsets < 0) & (sizes > INLINE)).any())

    def _located(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.listing.packing
        columns, runs = self.listing.columns, self.listing.packing.offsets
        return columns.get(f"{place}.offsets", runs), columns.get(f"{place}.sizes", self.listing.sizes)

    def runs(self) -> list[Listing]:
        return [self.listing, *self._far_runs().values()]

    def plain_runs(self, output: int) -> Listing:
        """Members that are so small that the listing holds them are left out."""
        assert self.listing.packing
        offsets, sizes = self._located(output)
        packing = replace(self.listing.packing, offsets=offsets * (sizes > INLINE))
        return replace(self.listing, sizes=sizes * (sizes > INLINE), packing=packing)

    def sample_sizes(self) -> np.ndarray:
        """Without the headers, padding and other members that lie between those that are read."""
        sizes = (self._located(place)[1] for place, one in enumerate(self._request.components) if not one.is_number)
        return sum(sizes, np.zeros_like(self.listing.sizes))

    def _far_runs(self) -> dict[int, Listing]:
        """For each output with components outside their samples' runs: those, and no bytes for the others."""
        assert self.listing.packing
        far = {}
        for place in range(len(self.ext)):
            if f"{place}.sizes" in self.listing.columns:
                offsets, sizes = self._located(place)
                starts = offsets - self.listing.packing.offsets
                if (is_far := (sizes > INLINE) & ((starts < 0) | (starts > self.listing.sizes - sizes))).any():
                    packing = replace(self.listing.packing, offsets=offsets * is_far)
                    far[place] = replace(self.listing, sizes=sizes * is_far, packing=packing)
        return far

    def attach(self, roots: Roots) -> None:
        components, far, checks = self._request.components, self._far_runs(), self.listing.checks
        require_fit(not checks or len(checks.sums) in (0, 1 + len(far)))
        located = {place: self._located(place) for place, one in enumerate(components) if not one.is_number}
        self._headers = TarHeaders(roots, self.listing, self._request, located)
        super().attach(roots)
        self._far_sources = {
            place: self._source_of(roots, runs.with_sums(part)) for part, (place, runs) in enumerate(far.items(), 1)
        }

    def source(self, roots: Roots) -> Source:
        return self._source_of(roots, self.listing)

    def _source_of(self, roots: Roots, runs: Listing) -> Source:
        assert runs.packing
        headers = functools.partial(self._headers.first_wrong, runs.packing.offsets)
        return CheckedSource(roots, self.folder(roots), runs, headers)

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        return [self._source_info(output, index) for index in indices.tolist()]

    def _source_info(self, output: int, index: int) -> str:
        assert self.listing.packing
        component, name = self._request.components[output], self.sample_name(index)
        offsets, sizes = self._located(output)
        name, offset = f"{name}.{os.fsdecode(component.alternatives[0])}", int(offsets[index])
        if component.is_number or sizes[index] <= INLINE:  # the listing has its bytes in place of their offset
            offset = 0
        elif len(component.alternatives) > 1 or not self.case_sensitive_extensions:
            name = self._headers.name_at(index, offset) or name
        return f"{self.listing.container(index)}:{offset}:{name}"

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        indices, runs = self.indices(batch.task), self.fetch(batch)
        outputs = []
        for place, component in enumerate(self._request.components):
            if component.is_number:
                outputs.append(Ragged.from_dense(self.listing.columns[f"{place}.numbers"][indices, None]))
                continue
            is_run = f"{place}.sizes" not in self.listing.columns
            contents = runs if is_run else self._bytes_of(place, batch, indices, runs)
            if component.dtype.kind == "b":  # kernels count on 0 or 1
                contents = Ragged.from_flat(contents.data != 0, contents.shapes)
            elif component.dtype != contents.dtype:
                shapes = contents.shapes // component.dtype.itemsize
                contents = Ragged.from_flat(contents.data.view(component.dtype), shapes)
            outputs.append(contents)
        return tuple(outputs)

    def _bytes_of(self, place: int, batch: Batch, indices: np.ndarray, runs: Ragged) -> Ragged:
        """A component is copied from the listing or from its sample's run, or else read by itself."""
        assert self.listing.packing
        offsets, sizes = (column[indices] for column in self._located(place))
        if sizes.max() <= INLINE:
            inline = offsets.view(np.uint8).reshape(-1, INLINE)
            return Ragged.from_flat(inline[np.arange(INLINE) < sizes[:, None]], sizes[:, None])
        contents = batch.room_for(Extents.of(BYTES, sizes[:, None]))
        starts = offsets - self.listing.packing.offsets[indices]
        copies = np.where((starts >= 0) & (starts <= runs.counts - sizes), runs.addresses + starts, 0)
        copies = np.where(sizes <= INLINE, offsets.ctypes.data + INLINE * np.arange(len(sizes)), copies)
        if copies.all():  # the reading threads would conclude from it that the storage is fast
            copy_each(contents.addresses, copies, sizes)
        else:
            batch.read(functools.partial(self._far_sources[place].read, indices, copies, contents))
        return contents
