"""Lists the values of LMDB databases.

LMDB keeps each value as one run of bytes in its file. So the library is needed only to find them, and they are read as
any packed samples are. A sample's name is its key.
"""

import ctypes
import mmap
import os
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import Found, Shard, find_shards, list_shards, name_shards
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import urls

DATA_FILE = "data.mdb"
# The library refuses to open a database twice in a process, and its calls hold the GIL most of the time anyway.
_ONE_AT_A_TIME = threading.Lock()
_VALUES_A_REPORT = 256


def list_values(roots: Roots, paths: Sequence[str], progress: Progress) -> Listing:
    """Each path is a database's folder, or its file."""
    for path in paths:
        if urls.is_url(real := roots.resolve(path)):
            raise DataError(f"{real}: LMDB opens only local files. Copy the database to a disk, or mount the bucket.")
    files = find_shards(roots, [path if roots.is_file(path) else os.path.join(path, DATA_FILE) for path in paths])
    try:
        import lmdb
    except ImportError:
        raise DataError("it needs the lmdb package on the workers: pip install 'feedline[lmdb]'.") from None

    def scan(number: int, shard: Shard, report: Progress) -> Found:
        path = roots.resolve(files.name(number))
        try:
            with _ONE_AT_A_TIME, lmdb.open(path, subdir=False, readonly=True, lock=False, create=False) as database:
                return _scan(database, shard, report)
        except lmdb.Error as error:
            cause = str(error).removeprefix(f"{path}: ").rstrip(".")
            raise DataError(f"LMDB cannot read it ({cause}). Name a complete database that is not open.") from None

    listing = list_shards(roots, files, scan, progress)
    if not len(listing):
        raise DataError(f"there are no records in {name_shards(files)}.")
    return listing


def _scan(database: Any, shard: Shard, report: Progress) -> Found:
    page_size = database.stat()["psize"]
    # The library maps the file, so a read beyond its end would kill the process.
    if (needed := (database.info()["last_pgno"] + 1) * page_size) > shard.size:
        raise DataError(f"it is cut short: it has {shard.size:,} of its {needed:,} bytes. Copy or write it again.")
    names, name_ends, offsets, sizes, base = bytearray(), array("q"), array("q"), array("q"), 0
    with database.begin(buffers=True) as transaction:
        for key, value in transaction.cursor():
            base = base or _start_of_map(_address(key), page_size, shard)
            text = bytes(key).decode(errors="backslashreplace")
            names += (text if text.isprintable() else bytes(key).hex()).encode()
            name_ends.append(len(names))
            offsets.append(_address(value) - base if len(value) else 0)
            sizes.append(len(value))
            if not len(sizes) % _VALUES_A_REPORT:
                report(_VALUES_A_REPORT)
    report(len(sizes) % _VALUES_A_REPORT)
    arrays = {"name_ends": np.asarray(name_ends), "offsets": np.asarray(offsets), "sizes": np.asarray(sizes)}
    if len(sizes) != (stated := database.stat()["entries"]):
        raise DataError(f"it is damaged: {len(sizes):,} of its {stated:,} records are found. Copy or write it again.")
    return Found(arrays | {"names": np.frombuffer(names, np.uint8)})


def _address(buffer: memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _start_of_map(key: int, page_size: int, shard: Shard) -> int:
    """The library does not tell it, but the page that holds a key begins with its own number."""
    step = min(page_size, mmap.PAGESIZE)  # another machine may have written larger pages
    for page in range(key - key % step, key - page_size, -step):
        offset, mapped = ctypes.c_size_t.from_address(page).value * page_size, ctypes.string_at(page, step)
        if offset + step <= shard.size and shard.read(offset, np.empty(step, np.uint8)).tobytes() == mapped:
            return page - offset
    raise DataError("it is damaged, or changed while it was being listed. Copy or write it again.")
