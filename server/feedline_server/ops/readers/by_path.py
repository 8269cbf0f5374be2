"""io.file.read"""

import functools
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.data.listing.listing import Listing, Packing
from feedline_server.data.listing.named_files import look_up
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import Status
from feedline_server.graph.context import Batch, MismatchError, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.base import BYTES
from feedline_server.ops.readers.fetch.local_files import LocalFiles, plain_sizes, unreadable
from feedline_server.ops.readers.fetch.sources import storage_for


@operator("io.file.read")
class ReadFile(HostOperator):
    """Read the files whose paths another node gives. They must lie in the worker's data roots.

    No listing holds these files, so nothing notices that one has changed. docs/guides/storage.md says what follows.
    """

    filepaths = Input("Each sample's path or URL as uint8. Zeros at its end are dropped.", host_needs=Needs.DATA)
    contents = Output("The bytes, as uint8.")

    offset: PerSample = Arg("int", "Beyond DALI: the first byte to read.", 0, per_sample=True, minimum=0)
    size: PerSample = Arg(
        "int", "Beyond DALI: how many bytes to read. -1 is all that follow.", -1, per_sample=True, minimum=-1
    )
    dont_use_mmap = Ignored("bool", False)
    use_o_direct = Ignored("bool", False)

    def attach(self, roots: Roots) -> None:
        self._roots, self._folder = roots, roots.resolve("")

    def infer(self, paths: Spec) -> Spec:
        if paths.dtype != np.uint8 or paths.ndim != 1:
            raise ArgumentError(
                f"needs the bytes of paths (uint8, one axis), but got {paths.dtype} of shape {list(paths.shape)}. "
                "Make each with np.frombuffer(path.encode(), np.uint8)."
            )
        return BYTES

    def compute(self, batch: Batch, paths: Ragged) -> Ragged:
        files = self._found(paths)
        starts, asked = self.offset.values(batch), self.size.values(batch)
        refuse_rows(
            starts + np.maximum(asked, 0) > files.sizes,
            lambda row: (
                f"{files.name(row)} has {files.sizes[row]:,} bytes, too few for the 'offset' {starts[row]:.0f} and "
                f"the 'size' {asked[row]:.0f}."
            ),
        )
        starts, rows = starts.astype(np.int64), np.arange(len(files))
        sizes = np.where(asked < 0, files.sizes - starts, asked.astype(np.int64))
        parts = replace(files, sizes=sizes, packing=Packing(files, rows, starts))
        contents = batch.room_for(Extents.of(BYTES, sizes[:, None]))
        storage = storage_for(self._folder, files)(self._roots, self._folder, parts)
        batch.read(functools.partial(storage.read, rows, 0 * rows, contents))
        return contents

    def _found(self, paths: Ragged) -> Listing:
        text, starts = paths.data.tobytes(), paths.starts
        bounds = zip(starts.tolist(), (starts + paths.counts).tolist(), strict=True)
        written = [text[start:end].rstrip(b"\0") for start, end in bounds]
        names, ends = np.frombuffer(bytearray().join(written), np.uint8), np.cumsum(list(map(len, written)))
        is_no_path = np.array([not name or 0 in name for name in written])
        refuse_rows(is_no_path, lambda row: "the path is empty, or has a zero byte in it.")
        files = Listing(names, ends, np.zeros(0, np.int32), np.full(len(ends), -1, np.int64), [], [])
        if storage_for(self._folder, files) is LocalFiles:
            files.sizes[:] = plain_sizes(self._roots, self._folder, names, ends)
        if rows := np.flatnonzero(files.sizes < 0).tolist():
            files.sizes[rows] = self._sizes_of(files, rows)
        return files

    def _sizes_of(self, files: Listing, rows: list[int]) -> list[int]:
        found = look_up(self._roots, self._folder, list(map(files.name, rows)))
        if faults := [(row, one) for row, one in zip(rows, found, strict=True) if not isinstance(one, Status)]:
            # A failure of the storage first: the others' errors must then not pass for bad samples.
            row, error = max(faults, key=lambda fault: isinstance(fault[1], StoreError))
            if isinstance(error, DataError):
                raise MismatchError(row, str(error))  # another worker may have other roots
            raise unreadable(row, self._roots.join(self._folder, files.name(row)), error)
        return [one.size for one in found if isinstance(one, Status)]
