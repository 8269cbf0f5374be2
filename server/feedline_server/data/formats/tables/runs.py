"""How a listing says where values lie in compressed Parquet and Arrow files.

A value is part of a *run*: the shortest stretch of its file that can be decompressed alone. `packing.offsets` has
the run's start and `sizes` the value's length. Unless no value at all is compressed, these columns hold the rest:

- `run.codec`: an index into CODECS. A Snappy run lacks the length with which a stream begins;
- `run.stored` and `run.size`: the run's bytes in the file, and once decompressed;
- `run.start`: where the value begins among the latter.
"""

from typing import NamedTuple

import numpy as np

from feedline._core.schema import brief
from feedline_server.data.formats.tables.snappy import BLOCK
from feedline_server.data.listing.listing import Listing

# As pyarrow's metadata names them. Stored listings rely on the order.
CODECS = ["UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD", "LZ4", "LZ4_FRAME"]
SNAPPY = 1
RUN_COLUMNS = {"run.codec": "uint8", "run.stored": "int32", "run.size": "int32", "run.start": "int32"}
# What a process keeps of decompressed pages.
PAGE_CACHE_BYTES = 256 << 20
# From this many bytes for each that is wanted, decompressing costs more than decoding a JPEG does.
_TOLERABLE_WASTE = 8


class Place(NamedTuple):
    """A run's offset, and then RUN_COLUMNS."""

    offset: int
    codec: int
    stored: int
    size: int
    start: int


def slowness(column: str, sizes: np.ndarray, run_sizes: np.ndarray, rewrite: str) -> list[str]:
    """A warning, if pages are large and do not fit the cache."""
    wanted, unpacked = sizes.mean(), run_sizes.mean()
    if sizes.sum() <= PAGE_CACHE_BYTES or unpacked <= _TOLERABLE_WASTE * max(wanted, BLOCK):
        return []
    return [
        f"shuffled reading of the column {brief(column)} will be slow: a value of {wanted / 1024:,.0f} KiB "
        f"needs a page of {unpacked / 1024:,.0f} KiB decompressed. {rewrite}."
    ]


def has_runs(listing: Listing) -> bool:
    return any(name in listing.columns for name in RUN_COLUMNS)


def runs_are_sound(listing: Listing) -> bool:
    for name, dtype in RUN_COLUMNS.items():
        column = listing.columns.get(name)
        if column is None or column.dtype != dtype or column.shape != listing.sizes.shape or column.min() < 0:
            return False
    codec, stored, size, start = (listing.columns[name] for name in RUN_COLUMNS)
    fits = (codec < len(CODECS)) & (start + listing.sizes <= size) & ((codec > 0) | (stored == size))
    return bool(listing.packing and fits.all())
