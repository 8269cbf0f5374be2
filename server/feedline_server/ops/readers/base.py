"""What all readers share: how they list, name and fetch their samples."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.rows import take_rows
from feedline_server.data.order import split
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.fetch.cache import CachePartition
from feedline_server.ops.readers.fetch.sources import CheckedSource, Source
from feedline_server.ops.readers.order.positions import OrderedReader

BYTES = Spec(np.dtype(np.uint8), (None,))


class Reader(OrderedReader):
    # Only the data shows its outputs' types or axes, so `infer` is called once it has its `listing`.
    typed_by_data: ClassVar[bool] = False
    # A sample is several whole files, which others share. So the Checks are those of the listing's `files`.
    reads_several_files: ClassVar[bool] = False
    # It names or finds a sample by its number in the whole data set, which `listing.whole_rows` then gives.
    needs_rows: ClassVar[bool] = False
    # The listing's columns that are not of its samples, and so stay as they are when some are chosen.
    whole_columns: ClassVar[tuple[str, ...]] = ()
    # What `split_keys` hashes, for messages.
    split_by: ClassVar[str] = "their names"

    # While a service lists: the listings of the name's earlier version, whose findings may be used again.
    earlier: Sequence[Listing] | None = None
    # While it lists: no other reader is in step with it, so it may leave out samples that will not be chosen.
    is_alone = False
    cache_partition: CachePartition | None = None

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        """Look at the storage. This happens once for each version, on one worker."""
        raise NotImplementedError

    def has_names(self, listing: Listing) -> bool:
        """Whether `split_keys` go by names, and not by numbers, which change when a data set is sorted anew."""
        return True

    def split_keys(self, listing: Listing) -> np.ndarray:
        """A uint64 from data/order/split.py for each sample. Those with the same key are on one side of any split."""
        return split.path_keys(listing.names, listing.name_ends, self.split_parts)

    def take_samples(self, listing: Listing, rows: np.ndarray) -> Listing:
        """A listing of only these samples of one that `list_samples` gave."""
        return take_rows(listing, rows, self.whole_columns)

    def runs(self) -> list[Listing]:
        """After `learn`: where the bytes lie that are read from storage, as one or more runs for each sample."""
        return [self.listing]

    def plain_runs(self, output: int) -> Listing | None:
        """After `learn`: where an output's bytes lie, if storage has them as they are given."""
        return None

    def sample_sizes(self) -> np.ndarray:
        """After `learn`: the bytes of each."""
        return self.listing.sizes

    def stated_image_sizes(self) -> np.ndarray | None:
        """After `learn`: the height and width of each image, where annotations state them, and otherwise zeros."""
        return None

    def attach(self, roots: Roots) -> None:
        """After `learn`, get ready to read."""
        self._source = self.source(roots)
        self._weigh()

    def source(self, roots: Roots) -> Source:
        """What `fetch` reads from."""
        return CheckedSource(roots, self.folder(roots), self.listing)

    def folder(self, roots: Roots) -> str:
        """The resolved folder at which the listing's relative paths start."""
        return roots.resolve("")

    def listed_labels(self, output: int) -> np.ndarray | None:
        """All the values of one output, if they are labels that the listing holds."""
        return None

    def classes_of(self, output: int) -> list[str]:
        """What the numbers of one output stand for, if the listing says so."""
        name = self.schema.outputs_for(self.node.args)[output].name
        return self.listing.classes if name in ("label", "labels", "mask") else []

    def sample_name(self, index: int) -> str:
        """A path or a key."""
        return self.listing.name(index)

    def sample_place(self, index: int) -> str:
        container = self.listing.container(index)
        return f"{self.sample_name(index)} in {container}" if container else self.sample_name(index)

    def describe_sample(self, index: int) -> dict[str, Any]:
        listing = self.listing
        label = int(listing.labels[index]) if len(listing.labels) else None
        return {"index": index, "name": self.sample_name(index), "file": listing.container(index), "label": label}

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        """Where one output's samples come from, in DALI's form, since programs take this text apart."""
        return list(map(self.sample_place, indices.tolist()))

    def fetch(self, batch: Batch) -> Ragged:
        """Each row's run of bytes, from the worker's cache or from storage."""
        indices = self.indices(batch.task)
        contents = batch.room_for(Extents.of(BYTES, self.listing.sizes[indices, None]))

        def read(copies: np.ndarray) -> None:
            batch.read(functools.partial(self._source.read, indices, copies, contents))

        if self.cache_partition:
            self.cache_partition.read_through(indices, contents, read)
        else:
            read(np.zeros(len(indices), np.int64))
        return contents
