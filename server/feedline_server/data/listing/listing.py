"""What a reader found in storage, in compact arrays and with no Python object for each sample."""

import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline_server.data.storage.status import NO_TIME, Status

# Told how many samples were just found. It may raise to stop the listing.
Progress = Callable[[int], None]


@dataclass(frozen=True)
class Packing:
    """Where samples lie that are parts of larger files."""

    files: "Listing"  # their paths as the pipeline would write them, and their sizes
    file: np.ndarray  # int32: each sample's entry in `files`
    offsets: np.ndarray  # int64: where its bytes begin


@dataclass(frozen=True)
class Checks:
    """What shows that the bytes which are read are those that were listed. ops/readers/fetch has the sums."""

    sums: np.ndarray  # uint32: a row for each of the reader's `runs`, or no row. 0 for a sample without a checksum
    identities: np.ndarray  # uint64: for each file, a hash that stays while its sums hold. Empty if none can be reused
    is_whole: bool  # whether every sample has a checksum
    is_strict: bool  # whether one without is refused unless storage vouches for it
    place: str  # a hash of where the listed copy lies


@dataclass(frozen=True)
class Kept:
    """Which of a data set's samples a listing has. A reader that filters says so, and those in step with it follow."""

    rows: np.ndarray  # int64: each sample's number in the whole data set. Ascending, as a reader gives them
    total: int


def _no_numbers() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Listing:
    """Each sample is one run of bytes: the file that it names or, with `packing`, a part of a file."""

    names: np.ndarray  # the bytes of all names, one after another
    name_ends: np.ndarray  # empty if samples have no names
    labels: np.ndarray  # int32: each sample's class; empty if there are none
    sizes: np.ndarray
    classes: list[str]  # in label order
    warnings: list[str]
    packing: Packing | None = None
    column_classes: dict[str, list[str]] = field(default_factory=dict)  # for a reader with several label columns
    # The reader's own arrays, of any length, and its own JSON values. Both are part of the stored format.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    # Where the entries are files: the rest of each one's Status. Each is empty if no file has one.
    times: np.ndarray = field(default_factory=_no_numbers)
    tags: np.ndarray = field(default_factory=_no_numbers)
    inodes: np.ndarray = field(default_factory=_no_numbers)
    checks: Checks | None = None  # not in a snapshot of format 1, nor if no file is read for a sample
    length: int | None = None  # for samples that code makes, of which the listing knows nothing else
    registered: int = NO_TIME  # when its version was, in nanoseconds. Not stored
    kept: Kept | None = None  # only while the samples are being chosen. Not stored

    def __len__(self) -> int:
        return self.length or len(self.sizes)

    @property
    def nbytes(self) -> int:
        arrays = [self.names, self.name_ends, self.labels, self.sizes, self.times, self.tags, self.inodes]
        arrays += [*self.columns.values(), *((self.checks.sums, self.checks.identities) if self.checks else ())]
        packed: list[Any] = [self.packing.files, self.packing.file, self.packing.offsets] if self.packing else []
        return sum(part.nbytes for part in arrays + packed)

    def name(self, index: int) -> str:
        start = self.name_ends[index - 1] if index else 0
        return os.fsdecode(self.names[start : self.name_ends[index]].tobytes())

    def whole_rows(self, indices: Any) -> Any:
        """The numbers that these samples have in the whole data set, for a reader that `needs_rows`."""
        rows = self.kept.rows if self.kept else self.columns.get("rows")
        return indices if rows is None else rows[indices]

    @property
    def files(self) -> "Listing":
        """The files that hold the samples."""
        return self.packing.files if self.packing else self

    @property
    def checked(self) -> "Listing":
        """The listing that has the Checks: this one, unless its samples are several whole files."""
        return self.files if self.files.checks else self

    def with_sums(self, part: int) -> "Listing":
        """With only this row of the sums, as a Source needs it."""
        return replace(self, checks=self.checks and replace(self.checks, sums=self.checks.sums[part : part + 1]))

    def status(self, entries: Any) -> Status:
        """Of entries that are files: one, or an array or a slice of them."""
        sizes, columns = self.sizes[entries], ((self.times, NO_TIME), (self.tags, 0), (self.inodes, 0))
        return Status(sizes, *(one[entries] if len(one) else np.broadcast_to(no, sizes.shape) for one, no in columns))

    def container(self, index: int) -> str | None:
        """The file that a packed sample is part of."""
        return self.packing.files.name(self.packing.file[index]) if self.packing else None

    def containers(self, indices: np.ndarray) -> list[str]:
        """As `container` for each, in a listing of packed samples."""
        assert self.packing
        files = self.packing.file[indices].tolist()
        names = {file: self.packing.files.name(file) for file in set(files)}
        return [names[file] for file in files]


class ListingBuilder:
    """Give every sample a name or none, and a label or none. `dataclasses.replace` adds the other fields."""

    def __init__(self, progress: Progress = lambda count: None) -> None:
        self._progress = progress
        self._names = bytearray()
        self._name_ends, self._labels, self._sizes = array("q"), array("i"), array("q")
        self._times, self._tags, self._inodes = array("q"), array("q"), array("i")

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, name: str | None, label: int | None, size: int) -> None:
        if name is not None:
            self._names += os.fsencode(name)
            self._name_ends.append(len(self._names))
        if label is not None:
            self._labels.append(label)
        self._sizes.append(size)
        self._progress(1)

    def add_file(self, name: str, label: int | None, status: Status) -> None:
        """For a sample that is a whole file. If one is, all are."""
        size, time, tag, inode = status
        self._times.append(time)
        if tag:  # local files need no room for them
            self._tags.frombytes(bytes(8 * (len(self._sizes) - len(self._tags))))
            self._tags.append(tag)
        self._inodes.append(inode)
        self.add(name, label, size)

    def add_files(self, names: bytes, ends: np.ndarray, label: int | None, statuses: Status) -> None:
        """As `add_file` for each. `names` has them one after another."""
        if statuses.tag.any():
            self._tags.frombytes(bytes(8 * (len(self._sizes) - len(self._tags))) + statuses.tag.tobytes())
        if label is not None:
            self._labels.extend(array("i", [label]) * len(ends))
        self._name_ends.frombytes((ends + len(self._names)).tobytes())
        self._names += names
        self._sizes.frombytes(statuses.size.tobytes())
        self._times.frombytes(statuses.time.tobytes())
        self._inodes.frombytes(statuses.inode.astype(np.int32).tobytes())
        self._progress(len(ends))

    def finish(self, classes: Sequence[str] = (), warnings: Sequence[str] = ()) -> Listing:
        ends, labels, sizes = (np.asarray(column) for column in (self._name_ends, self._labels, self._sizes))
        listing = Listing(np.frombuffer(self._names, np.uint8), ends, labels, sizes, list(classes), list(warnings))
        tags = np.pad(self._tags, (0, len(sizes) - len(self._tags))) if self._tags else _no_numbers()
        inodes = np.asarray(self._inodes) if np.any(self._inodes) else _no_numbers()
        return replace(listing, times=np.asarray(self._times), tags=tags, inodes=inodes)
