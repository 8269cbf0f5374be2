"""What the readers share whose samples have no name but their number in a file.

A listing of only some of the records has those numbers in the column `numbers`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from feedline_server.data.listing.listing import Listing
from feedline_server.data.order.split import record_keys
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.order.positions import require_fit


class RecordReader(Reader):
    split_by = "their files' names and their numbers there"

    def has_names(self, listing: Listing) -> bool:
        return False

    def split_keys(self, listing: Listing) -> np.ndarray:
        assert listing.packing
        paths = list(map(listing.files.name, range(len(listing.files))))
        return record_keys(paths, listing.packing.file, _numbers(listing, np.arange(len(listing))))

    def take_samples(self, listing: Listing, rows: np.ndarray) -> Listing:
        taken = super().take_samples(listing, rows)
        return replace(taken, columns=taken.columns | {"numbers": _numbers(listing, rows)})

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        require_fit(listing.packing and len(listing.columns.get("numbers", listing)) == len(listing))

    def sample_name(self, index: int) -> str:
        return f"record {_numbers(self.listing, index)}"


def _numbers(listing: Listing, indices: Any) -> Any:
    assert listing.packing
    if "numbers" in listing.columns:
        return listing.columns["numbers"][indices]
    return indices - np.searchsorted(listing.packing.file, listing.packing.file[indices])
