"""What all shards share, whatever their format: finding them, reading their headers, and joining their listings."""

import collections
import contextlib
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from io import RawIOBase
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from feedline.errors import DataError
from feedline_server.data.listing.globs import expand, what_is_in
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import Status

LARGEST_WINDOW = 1 << 20
_SMALLEST_WINDOW = 1 << 12
# Copying this much from the page cache takes about as long as asking for another window does.
_WORTH_SKIPPING = 1 << 14
_SHARDS_AT_ONCE = 8

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def find_shards(roots: Roots, patterns: Iterable[str]) -> Listing:
    """Each shard's path and status. A missing one is reported before any time goes into the others."""

    def status_of(path: str) -> Status:
        real = roots.resolve(path)
        try:
            return roots.status(real)
        except IsADirectoryError:
            inside = posixpath.join(path, "*")
            raise DataError(f"{path} is a folder. Name its shards, as in {inside}.{what_is_in(roots, path)}") from None
        except FileNotFoundError:
            raise DataError(f"{path} does not exist.{what_is_in(roots, posixpath.dirname(path))}") from None
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror or error}.") from None

    paths, files = expand(roots, patterns), ListingBuilder()
    for path, status in zip(paths, in_order(status_of, paths, threading.Event()), strict=True):
        files.add_file(path, None, status)
    return files.finish()


def find_indices(roots: Roots, patterns: Sequence[str] | None, argument: str, files: Listing) -> list[str]:
    """An index file for each shard, or none at all."""
    found = find_shards(roots, patterns or [])
    if len(found) not in (0, len(files)):
        raise DataError(
            f"'{argument}' names {len(found):,} files for {len(files):,} shards. Give one for each, or leave it out."
        )
    return [found.name(number) for number in range(len(found))]


class Shard:
    """An open shard. Its errors need not name it: `open_shard` adds the path."""

    def __init__(self, file: RawIOBase, size: int) -> None:
        self.size = size
        self._file = file
        self._memory = np.empty(LARGEST_WINDOW, np.uint8)
        self._length = self._end = 0

    def read(self, position: int, target: np.ndarray) -> np.ndarray:
        self._file.seek(position)
        done = self._file.readinto(target.data) or 0
        while done < len(target):
            if not (count := self._file.readinto(target.data[done:])):
                raise DataError("it became shorter while it was being listed. Register again once it is written.")
            done += count
        advance()
        return target

    def window(self, position: int) -> np.ndarray:
        """Some bytes from here on, valid until the next call. Asking for the same place again gives more of them.

        Windows grow while headers lie close together, and stay small while large samples are being skipped.
        """
        is_near = self._length and position - self._end < _WORTH_SKIPPING
        self._length = min(2 * self._length, LARGEST_WINDOW) if is_near else _SMALLEST_WINDOW
        self._end = min(position + self._length, self.size)
        return self.read(position, self._memory[: self._end - position])

    def compression(self) -> str | None:
        """What the first bytes suggest. Ask only once they have failed to be what was expected."""
        head = self.read(0, np.empty(min(self.size, 8), np.uint8)).tobytes()
        return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_shard(roots: Roots, files: Listing, number: int) -> Iterator[Shard]:
    path = files.name(number)
    try:
        with roots.open(roots.resolve(path)) as file:
            yield Shard(file, int(files.sizes[number]))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


@dataclass
class Found:
    """One shard's samples.

    `arrays` holds `offsets` and `sizes`, may hold `names`, `name_ends` and `labels`, and the rest are columns.
    """

    arrays: dict[str, np.ndarray]
    # For each thing that deserves a warning: how often it happened, and the first sample that it happened to.
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)


def list_shards(
    roots: Roots, files: Listing, scan: Callable[[int, Shard, Progress], Found], progress: Progress
) -> Listing:
    """Scan several shards at once, each given with its number, and join what they hold in order."""
    ended, one_at_a_time = threading.Event(), threading.Lock()

    def report(count: int) -> None:
        if ended.is_set():
            raise CancelledError
        with one_at_a_time:
            progress(count)

    def list_one(number: int) -> Found:
        with open_shard(roots, files, number) as shard:
            return scan(number, shard, report)

    # A bytearray grows in place, where concatenating at the end would need the memory twice.
    joined = collections.defaultdict[str, bytearray](bytearray)
    dtypes: dict[str, DTypeLike] = {"names": np.uint8, "name_ends": np.int64, "labels": np.int32}
    notes: dict[str, tuple[int, str]] = {}
    counts = []
    for number, found in enumerate(in_order(list_one, range(len(files)), ended)):
        counts.append(len(found.arrays["sizes"]))
        if "name_ends" in found.arrays:
            found.arrays["name_ends"] += len(joined["names"])
        for name in list(found.arrays):
            dtypes[name] = found.arrays[name].dtype
            joined[name] += found.arrays.pop(name).data
        for what, (count, sample) in found.notes.items():
            before, first = notes.get(what, (0, f"{sample} in {files.name(number)}"))
            notes[what] = before + count, first
    arrays = {name: np.frombuffer(joined[name], dtype) for name, dtype in dtypes.items()}
    packing = Packing(files, np.repeat(np.arange(len(files), dtype=np.int32), counts), arrays.pop("offsets"))
    warnings = [f"{what}: {first}{f' and {n - 1:,} more' * (n > 1)}" for what, (n, first) in notes.items()]
    names, name_ends, labels, sizes = (arrays.pop(name) for name in ("names", "name_ends", "labels", "sizes"))
    return Listing(names, name_ends, labels, sizes, [], warnings, packing, columns=arrays)


def name_shards(files: Listing) -> str:
    return files.name(0) + f" and the {len(files) - 1:,} other shards" * (len(files) > 1)


def in_order(work: Callable[[_Item], _Result], items: Iterable[_Item], ended: threading.Event) -> Iterator[_Result]:
    """Like `map`, on threads that run only a little ahead. `ended` is set once no more results are wanted."""
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE, "feedline-listing")
    ahead, waits = collections.deque[Future[_Result]](), True
    try:
        for item in items:
            ahead.append(pool.submit(work, item))
            advance()
            if len(ahead) == 2 * _SHARDS_AT_ONCE:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    except KeyboardInterrupt:
        waits = False  # the threads may be waiting for a store
        raise
    finally:
        ended.set()
        pool.shutdown(waits, cancel_futures=True)
