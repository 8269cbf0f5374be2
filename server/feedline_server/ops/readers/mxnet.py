"""readers.mxnet"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.formats.recordio import LABELS, PAYLOAD, list_records, parse_records
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import find_shards
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.readers.records import RecordReader


@operator("readers.mxnet")
class MXNetReader(RecordReader):
    """Read images and labels from MXNet's RecordIO files, without MXNet. docs/guides/shards.md has the details."""

    contents = Output("Each record's bytes after its header and labels, as uint8.")
    label = Output("Each record's labels, as float32 with one axis.")

    path: list[str] = Arg("str", "The .rec files.", required=True, many=True)
    index_path: list[str] = Arg(
        "str", "One .idx file, whose offsets count through all of `path` in order.", required=True, many=True
    )

    def check(self) -> None:
        super().check()
        if not self.path:
            raise ArgumentError("'path' is empty. Give at least one item.")
        if len(self.index_path) != 1:
            raise ArgumentError(
                f"'index_path' has {len(self.index_path)} items. Give one index, whose offsets count through all files."
            )

    def infer(self) -> tuple[Spec, Spec]:
        return PAYLOAD, LABELS

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        return list_records(roots, find_shards(roots, self.path), self.index_path[0], progress)

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        assert self.listing.packing
        places = zip(self.listing.containers(indices), self.listing.packing.offsets[indices].tolist(), strict=True)
        return [f"{file} at index {offset}" for file, offset in places]

    def compute(self, batch: Batch) -> tuple[Ragged, Ragged]:
        return parse_records(self.fetch(batch))
