"""readers.dataset"""

from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, DataError, LimitError
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.order import rng, split
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.document import hash_json
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.fetch.copies import some_of
from feedline_server.ops.user.python_call import MOST_FATAL_TRIALS, PythonCall
from feedline_server.user_code.calls import Call, Request
from feedline_server.user_code.collation import CollatingCall
from feedline_server.user_code.pool.pool import FatalSampleError

# It goes into a version's digest, so it never changes.
_PROBED_SAMPLES = 8
# A length costs nothing to claim, and a split needs some 30 bytes for each sample.
_MOST_SPLIT = 1 << 28


@operator("readers.dataset")
class DatasetReader(Reader, PythonCall):
    """Beyond DALI: read a map-style Python data set, such as PyTorch's. See [the rules](../guides/custom-code.md)."""

    value = Output(
        "What each of `keys` names, or else the sample. Bytes and text are uint8.", for_each="output_layouts"
    )

    dataset: str = Arg("str", "In Python the object, and in JSON a name for it.", required=True)
    samples: int = Arg("int", "In JSON: its length.", required=True, minimum=1, maximum=2**48)
    collate: bool = Arg("bool", "In JSON: the first row holds a DataLoader's whole batch.", False)

    path_argument = "dataset"
    needs_rows = True
    split_by = "their indices"

    @property
    def takes_whole_batches(self) -> bool:
        return self.collate or bool(self.batch_info)

    def check(self) -> None:
        Reader.check(self)
        PythonCall.check(self)
        if self.group_by is not None:
            raise ArgumentError("'group_by' needs a listing of its samples. Name them in a table, for readers.table.")
        if not self.node.outputs or (self.collate and self.results is None):
            raise ArgumentError("'output_layouts' needs an item for each output, and 'collate' their types too.")

    def call(self) -> tuple[type[Call], dict[str, Any]]:
        kind, settings = super().call()
        return CollatingCall if self.collate else kind, settings | {"samples": self.samples}

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        return replace(ListingBuilder().finish(), length=self.samples)

    def has_names(self, listing: Listing) -> bool:
        return False

    def split_keys(self, listing: Listing) -> np.ndarray:
        if len(listing) > _MOST_SPLIT:
            raise LimitError(f"'split' takes a data set of at most {_MOST_SPLIT:,} samples. Choose with 'indices'.")
        return split.number_keys(listing.whole_rows(np.arange(len(listing))))

    def source(self, roots: Roots) -> Any:
        """The code does its own reading."""

    def sample_name(self, index: int) -> str:
        return f"{self.title}[{self.listing.whole_rows(index)}]"

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Ragged, ...]:
        if not self.collate:
            return PythonCall.compute(self, batch)
        ((encoded,),) = self.rows(batch, self.request(batch))
        batch.claim(encoded.nbytes)
        shapes = np.zeros((len(batch), 1), np.int64)
        shapes[0] = encoded.nbytes
        return (Ragged.from_flat(encoded, shapes),)

    def probe(self) -> str:
        """A hash of a few samples. It shows most changes of the data, and whether two unlike objects hold the same."""
        digests: list[str | None] = []
        faults: list[tuple[int, SampleError]] = []
        indices = some_of(len(self.listing), _PROBED_SAMPLES).tolist()
        for index in indices:
            try:
                digests.append(self._digest_of(index))
            except SampleError as error:
                digests.append(None)
                faults.append((index, error))
            if not any(digests) and sum(isinstance(e, FatalSampleError) for _, e in faults) == MOST_FATAL_TRIALS:
                break
        if not any(digests):
            index, first = faults[0]
            raise DataError(
                f"sample {index} ({self.sample_name(index)}): {first} (All others that were tried fail too.)"
            )
        # The trainer has tried it too, unless it lacks the files.
        index, digest = next(pair for pair in zip(indices, digests, strict=False) if pair[1])
        if self.is_source and self._digest_of(index) != digest:
            raise ArgumentError(
                f"its source keeps state, so it cannot be served: asked again for sample {index}, it gave other data. "
                "Compute each result from the argument alone, as docs/guides/custom-code.md shows."
            )
        return hash_json(digests)

    def _digest_of(self, index: int) -> str:
        assert self.pool
        own = self.listing.whole_rows(np.array([index]))
        request = Request(rng.derive(np.zeros(1, np.uint64), own).tolist(), [0], own.tolist())
        return self.pool.submit(self.node.outputs[0], request, self.timeout, True).result().rows[0]

    def _indices(self, batch: Batch) -> np.ndarray:
        return self.listing.whole_rows(self.indices(batch.task))
