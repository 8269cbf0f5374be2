"""Gives a new listing its Checks. It reads the samples that storage cannot vouch for, unless it has done so before."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.listing.listing import Checks, Listing, Packing
from feedline_server.data.listing.shards import in_order
from feedline_server.data.order import rng
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import NO_TIME, follows_contents, has_only_a_generation
from feedline_server.graph.context import SampleError, StorageError
from feedline_server.graph.document import hash_json
from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import native
from feedline_server.ops.readers.fetch.checksums import PIECE_BYTES, weigh_pieces
from feedline_server.ops.readers.fetch.copies import place_of, some_of
from feedline_server.ops.readers.fetch.sources import storage_for

# Told how many bytes have been summed, and how many are to be. It may raise to stop the listing.
SumProgress = Callable[[int, int], None]

# So little is read even where something else could vouch for it. These two go into digests, so they never change.
SMALL_BYTES = 64 << 20
# Opening a file, or a request for one, costs about as much as reading this many bytes.
_OPENING_BYTES = 16 << 10

_SAMPLES_AT_ONCE = 1 << 14
_GROUP_BYTES, _GROUP_PIECES = 4 << 20, 512
# Pieces that are this close are one read.
_HARMLESS_GAP = 4 << 10
_SAMPLES_READ_AGAIN = 16
# Each has been tried for a long time. One may be a bad sector, but more are a lost mount.
_MOST_STORAGE_FAILURES = 2


def with_checks(
    roots: Roots,
    folder: str,
    runs: Sequence[Listing],
    listing: Listing,
    checksums: bool | None,
    earlier: Sequence[Listing] | None,
    progress: SumProgress,
) -> Listing:
    """`runs` says where the listing's bytes lie. `checksums` is the reader's, and `earlier` is None in-process."""
    files, in_process = listing.files, earlier is None
    if not len(files.times):
        return listing
    chosen = _chosen(runs, in_process) if checksums is None else np.full(len(files), checksums)
    # In-process, a sample that is not summed now gets its sum when it is first read.
    has_sums = chosen.any() or (in_process and checksums is None)
    sums, identities = np.zeros((len(runs) * has_sums, len(listing)), np.uint32), np.zeros(0, np.uint64)
    if has_sums and not in_process:
        identities = identities_of(folder, runs)
    if has_sums and not (in_process and chosen.all()):
        wait_for_next_tick(files)
    if chosen.any():
        for other in earlier or ():
            _reuse(sums, listing, identities, other)
        _Checksummer(roots, folder, files, progress).fill(sums, runs, chosen)
    is_whole = bool(has_sums) and all(row[run.sizes > 0].all() for row, run in zip(sums, runs, strict=True))
    if is_whole:
        files = replace(files, inodes=files.inodes[:0].copy())
    listing = replace(listing, packing=replace(listing.packing, files=files)) if listing.packing else files
    return replace(listing, checks=Checks(sums, identities, is_whole, checksums is not False, place_of(folder)))


def _chosen(runs: Sequence[Listing], in_process: bool) -> np.ndarray:
    """The files whose samples are summed by default."""
    files = runs[0].files.status(slice(None))
    unhashed = ~follows_contents(files.tag)
    nbytes = sum(int(run.sizes.sum(where=_is_summed(run, unhashed))) for run in runs)
    if nbytes + _OPENING_BYTES * int(unhashed.sum()) <= SMALL_BYTES:
        return unhashed
    # An in-process pipeline lists at every build, and never meets another copy.
    return ~_is_stamped(runs[0].files) if in_process else unhashed & ~has_only_a_generation(files)


def _is_stamped(files: Listing) -> np.ndarray:
    return (files.times != NO_TIME) | (files.tags != 0 if len(files.tags) else False)


def _is_summed(run: Listing, chosen: np.ndarray) -> np.ndarray:
    return (chosen[run.packing.file] if run.packing else chosen) & (run.sizes > 0) & _is_first(run)


def _is_first(run: Listing) -> np.ndarray:
    """False for a sample that has the bytes of the one before it, as the values of a compressed page do."""
    is_first = np.ones(len(run), bool)
    if packing := run.packing:
        is_first[1:] = False
        for column in (packing.file, packing.offsets, run.sizes):
            is_first[1:] |= column[1:] != column[:-1]
    return is_first


def identities_of(folder: str, runs: Sequence[Listing]) -> np.ndarray:
    """For each file, a hash of its path, its status and its runs. 0 if nothing would show a change of it."""
    files = runs[0].files
    # Not of the host, since others may have the same mount.
    identities = np.full(len(files), int(hash_json(folder)[:16], 16), np.uint64)
    _hash_into(identities, files.names, files.name_ends)
    for column in filter(len, (files.sizes, files.times, files.tags, files.inodes)):
        identities = rng.derive(identities, column)
    for run in runs:
        if run.packing:
            order, bounds = _by_file(run.packing)
            _hash_into(identities, run.packing.offsets[order], bounds[1:])
            _hash_into(identities, run.sizes[order], bounds[1:])
    identities[~_is_stamped(files)] = 0
    return identities


def _by_file(packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """The samples, one file's after another's, which `indices` may have mixed; and the bounds of each file's."""
    counts = np.bincount(packing.file, minlength=len(packing.files))
    return np.argsort(packing.file, kind="stable"), np.append(0, np.cumsum(counts))


@native
def _hash_into(hashes: np.ndarray, values: np.ndarray, ends: np.ndarray) -> None:
    """Each hash takes in the values up to its end."""
    for i in range(len(hashes)):
        for value in values[ends[i - 1] if i else 0 : ends[i]]:
            hashes[i] = rng.hashed(hashes[i], value)


def _reuse(sums: np.ndarray, listing: Listing, identities: np.ndarray, earlier: Listing) -> None:
    """Fill in the sums of the files that `earlier` has with the same identity."""
    if not earlier.checks or len(earlier.checks.sums) != len(sums) or not len(earlier.checks.identities):
        return
    known, ours, theirs = earlier.checks.identities, listing.packing, earlier.packing
    is_alike = np.array_equal(ours.file, theirs.file) if ours and theirs else sums.shape == earlier.checks.sums.shape
    if is_alike and np.array_equal(known, identities) and identities.all():
        sums[:] = earlier.checks.sums  # as usual nothing has changed, and no file need be searched for
        return
    order = np.argsort(known)
    if ours and theirs:
        (our_order, our_bounds), (their_order, their_bounds) = _by_file(ours), _by_file(theirs)
    for places in _in_parts(len(listing)):
        samples = our_order[places] if ours and theirs else places
        entries = ours.file[samples] if ours else samples
        found = order.take(np.searchsorted(known, identities[entries], sorter=order), mode="clip")
        is_same = (known[found] == identities[entries]) & (identities[entries] != 0)
        if ours and theirs:
            found = their_order.take(their_bounds[found] + places - our_bounds[entries], mode="clip")
        sums[:, samples[is_same]] = earlier.checks.sums[:, found[is_same]]


def _in_parts(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _SAMPLES_AT_ONCE, count)) for start in range(0, count, _SAMPLES_AT_ONCE))


def wait_for_next_tick(files: Listing) -> None:
    """A write in the same tick as the one before it leaves the times as they are, so the reading must begin later."""
    now = time.time_ns()
    recent = files.times[(files.times > now - 2 * 10**9) & (files.times < now + 2 * 10**9)]
    # FAT counts in twos of seconds, and Linux's own file systems in at most 10 ms.
    time.sleep(float(np.max(2 + (recent[recent % 10**9 == 0] - now) / 1e9, initial=0.02)))


class _Checksummer:
    def __init__(self, roots: Roots, folder: str, files: Listing, progress: SumProgress) -> None:
        link_crc32c()
        self._roots, self._folder, self._files, self._progress = roots, folder, files, progress
        self._storage = storage_for(folder, files)
        self._failures: list[StorageError] = []
        self._done = self._total = 0

    def fill(self, sums: np.ndarray, runs: Sequence[Listing], chosen: np.ndarray) -> None:
        """Read the samples of the chosen files that have no sum yet."""
        if not all(map(self._are_still_right, sums, runs)):
            sums[:] = 0
        wanted = []
        for row, run in zip(sums, runs, strict=True):
            row *= _is_summed(run, chosen)  # so that the digest does not depend on what was listed before
            wanted.append(_is_summed(run, chosen) & (row == 0))
            self._total += int(run.sizes.sum(where=wanted[-1]))
        self._done = 0
        for row, run, is_wanted in zip(sums, runs, wanted, strict=True):
            for samples in _in_parts(len(run)):
                samples = samples[is_wanted[samples]]
                row[samples] = self._sum(run, samples)
            if not (is_first := _is_first(run)).all():
                row[:] = row[is_first][np.cumsum(is_first) - 1]

    def _are_still_right(self, sums: np.ndarray, run: Listing) -> bool:
        """By a few of them. A web server's tag may stay when its file is replaced, and so may a mapped file's times."""
        tried = np.flatnonzero((sums > 0) & (run.sizes <= _GROUP_BYTES))
        tried = tried[some_of(len(tried), _SAMPLES_READ_AGAIN)]
        return np.array_equal(self._sum(run, tried), sums[tried])

    def _sum(self, run: Listing, samples: np.ndarray) -> np.ndarray:
        """0 for one that cannot be read."""
        counts = -(-run.sizes[samples] // PIECE_BYTES)
        rows = np.repeat(np.arange(len(samples)), counts)
        numbers = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        files, starts = samples[rows], numbers * PIECE_BYTES
        lengths = np.minimum(run.sizes[files] - starts, PIECE_BYTES)
        if packing := run.packing:
            files, starts = packing.file[files], starts + packing.offsets[files]
        pieces = np.stack([files, starts, lengths, numbers])
        group_of = np.cumsum(np.maximum(lengths, _GROUP_BYTES // _GROUP_PIECES)) // _GROUP_BYTES
        groups = np.split(pieces, np.flatnonzero(np.diff(group_of)) + 1, axis=1) if len(rows) else []
        terms = [np.zeros(0, np.int64)]
        for group, some in zip(groups, in_order(self._terms, groups, threading.Event()), strict=True):
            terms.append(some)
            self._done += int(group[2].sum())
            self._progress(min(self._done, self._total), self._total)
        totals, all_terms = np.zeros(len(samples), np.int64), np.concatenate(terms)
        np.add.at(totals, rows, all_terms)
        totals = np.maximum(totals & 0xFFFFFFFF, 1)
        totals[rows[all_terms < 0]] = 0
        return totals

    def _terms(self, pieces: np.ndarray) -> np.ndarray:
        """-1 for the pieces of a file that cannot be read."""
        terms, waiting = np.full(pieces.shape[1], -1), [np.arange(pieces.shape[1])]
        while waiting:
            some = waiting.pop()
            try:
                terms[some] = self._read_terms(*pieces.take(some, axis=1))
            except SampleError as error:
                if isinstance(error, StorageError):
                    self._failures.append(error)
                if len(self._failures) > _MOST_STORAGE_FAILURES:
                    raise DataError(str(self._failures[0])) from None
                rest = some[pieces[0, some] != pieces[0, some[error.row]]]
                # In halves, so that each further failure repeats less of the reading.
                waiting += [half for half in np.array_split(rest, 2) if len(half)]
        return terms

    def _read_terms(
        self, files: np.ndarray, starts: np.ndarray, lengths: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        ends = starts + lengths
        gaps = starts[1:] - ends[:-1]
        begins_read = np.append(True, (files[1:] != files[:-1]) | (gaps < 0) | (gaps > _HARMLESS_GAP))
        firsts, read_of = np.flatnonzero(begins_read), np.cumsum(begins_read) - 1
        sizes = np.maximum.reduceat(ends, firsts) - starts[firsts]
        reads = replace(self._files, sizes=sizes, packing=Packing(self._files, files[firsts], starts[firsts]))
        contents, rows = Ragged.from_flat(np.empty(sizes.sum(), np.uint8), sizes[:, None]), np.arange(len(sizes))
        try:
            self._storage(self._roots, self._folder, reads).read(rows, 0 * rows, contents, slice(0, len(rows)))
        except SampleError as error:
            error.row = int(firsts[error.row])
            raise
        terms = np.empty(len(files), np.int64)
        weigh_pieces(contents.addresses[read_of] + starts - starts[firsts][read_of], lengths, numbers, terms)
        return terms


def has_changed(roots: Roots, files: Listing) -> str | None:
    """The name of a shard that may not be what it was when `files` was made."""

    def is_as_listed(entry: int) -> bool:
        try:
            return roots.status(roots.resolve(files.name(entry))) == files.status(entry)
        except OSError:
            return True  # its samples are bad ones now

    same = np.fromiter(in_order(is_as_listed, range(len(files)), threading.Event()), bool) & _is_stamped(files)
    return None if same.all() else files.name(int(same.argmin()))
