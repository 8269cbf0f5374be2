"""Gives a new listing its Checks, reading no more of the data than a budget allows."""

import hashlib
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.listing.listing import Checks, Listing, Packing, Progress
from feedline_server.data.listing.shards import in_order
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import NO_TIME, follows_contents
from feedline_server.graph.context import SampleError, StorageError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.checksums import WHOLE, pieces_of, weigh_pieces
from feedline_server.ops.readers.fetch.copies import place_of, some_of
from feedline_server.ops.readers.fetch.sources import storage_for

# These decide the span, and so the digest that checkpoints hold: they never change.
SERVICE_BYTES = 4 << 30
LEAST_SPAN = 8 << 10
# Opening a file, or a request for one, costs about as much as reading this many bytes.
_OPENING_BYTES = 16 << 10
# An in-process pipeline lists at every build.
IN_PROCESS_BYTES = 64 << 20

_SAMPLES_AT_ONCE = 1 << 14
_LOT_BYTES, _LOT_PIECES = 4 << 20, 512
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
    progress: Progress,
) -> Listing:
    """`runs` says where the listing's bytes lie. `checksums` is the reader's, and `earlier` is None in-process."""
    files = listing.files
    if not len(files.times):
        return listing
    chosen, span = _plan(runs, checksums, in_process=earlier is None)
    identity = _identity(runs, chosen, span)
    sums = np.zeros((len(runs) if span else 0, len(listing)), np.uint32)
    if span:
        summer = _Summer(roots, folder, files, span, progress)
        # Without a time or a tag, nothing shows that a file is as it was.
        alike = (one.checks for one in earlier or () if one.checks and one.checks.identity == identity)
        known = next(alike, None) if _is_stamped(files)[chosen].all() else None
        if earlier is not None and not known:
            _let_the_clock_move_on(files)
        for part, run in enumerate(runs):
            sums[part] = summer.sums(run, _is_summed(run, chosen), known.sums[part] if known else None)
    is_whole = span == WHOLE and all((sums[part] > 0)[run.sizes > 0].all() for part, run in enumerate(runs))
    files = replace(files, inodes=np.zeros(0, np.int64))
    listing = replace(listing, packing=replace(listing.packing, files=files)) if listing.packing else files
    return replace(listing, checks=Checks(sums, span, is_whole, place_of(folder), identity))


def _plan(runs: Sequence[Listing], checksums: bool | None, in_process: bool) -> tuple[np.ndarray, int]:
    """Which files' samples are summed, and the span, or 0 for none."""
    files = runs[0].files
    if checksums is not None:
        return np.full(len(files), checksums), WHOLE * checksums
    is_local = files.inodes != 0 if len(files.inodes) else np.zeros(len(files), bool)
    chosen = ~follows_contents(files.tags) if len(files.tags) else np.ones(len(files), bool)
    budget = IN_PROCESS_BYTES if in_process else SERVICE_BYTES

    def cost(span: int) -> int:
        return sum(int(np.minimum(run.sizes, span).sum(where=_is_summed(run, chosen))) for run in runs)

    opened = chosen if in_process else chosen & ~is_local
    if chosen.any() and cost(WHOLE) + _OPENING_BYTES * int(opened.sum()) <= budget:
        return chosen, WHOLE
    # Pieces of an object would take several requests for each sample.
    chosen &= is_local | ~_is_stamped(files)
    if in_process or not chosen.any():
        return np.zeros_like(chosen), 0
    span, largest = LEAST_SPAN, max(int(run.sizes.max()) for run in runs)
    while span < largest and cost(2 * span) <= budget:
        span *= 2
    return chosen, span if span < largest else WHOLE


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


def _identity(runs: Sequence[Listing], chosen: np.ndarray, span: int) -> str:
    files = runs[0].files
    arrays = [
        np.array([span]),
        chosen,
        files.names,
        files.name_ends,
        files.sizes,
        files.times,
        files.tags,
        files.inodes,
    ]
    for run in runs:
        arrays += [run.sizes, run.packing.file, run.packing.offsets] if run.packing else []
    digest = hashlib.sha256(str([len(array) for array in arrays]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _let_the_clock_move_on(files: Listing) -> None:
    """A write in the same tick as the one before it leaves the times as they are, so the sums must be taken later."""
    now = time.time_ns()
    recent = files.times[(files.times > now - 2 * 10**9) & (files.times < now + 2 * 10**9)]
    # FAT counts in twos of seconds, and Linux's own file systems in at most 10 ms.
    time.sleep(float(np.max(2 + (recent[recent % 10**9 == 0] - now) / 1e9, initial=0.02)))


class _Summer:
    def __init__(self, roots: Roots, folder: str, files: Listing, span: int, progress: Progress) -> None:
        link_crc32c()
        self._roots, self._folder, self._files, self._span, self._progress = roots, folder, files, span, progress
        self._storage = storage_for(folder, files)
        self._failures: list[StorageError] = []

    def sums(self, run: Listing, is_wanted: np.ndarray, known: np.ndarray | None) -> np.ndarray:
        """The `known` sums stand if a few of them prove right."""
        sums = np.zeros(len(run), np.uint32)
        if known is not None:
            # A web server's tag may stay when its file is replaced, and so may the times of a mapped file.
            tried = np.flatnonzero((known > 0) & (run.sizes <= _LOT_BYTES))
            tried = tried[some_of(len(tried), _SAMPLES_READ_AGAIN)]
            if np.array_equal(self._sum(run, tried), known[tried]):
                is_wanted, sums = is_wanted & (known == 0), known.copy()
        for start in range(0, len(run), _SAMPLES_AT_ONCE):
            samples = start + np.flatnonzero(is_wanted[start : start + _SAMPLES_AT_ONCE])
            sums[samples] = self._sum(run, samples)
        is_first = _is_first(run)
        return sums if is_first.all() else sums[is_first][np.cumsum(is_first) - 1]

    def _sum(self, run: Listing, samples: np.ndarray) -> np.ndarray:
        """0 for one that cannot be read."""
        rows, starts, lengths, weights = pieces_of(run.sizes[samples], self._span).T
        files = samples[rows]
        if packing := run.packing:
            files, starts = packing.file[files], starts + packing.offsets[files]
        pieces = np.stack([files, starts, lengths, weights])
        turns = np.cumsum(np.maximum(lengths, _LOT_BYTES // _LOT_PIECES)) // _LOT_BYTES
        lots = np.split(pieces, np.flatnonzero(np.diff(turns)) + 1, axis=1) if len(rows) else []
        terms = [np.zeros(0, np.int64)]
        for some in in_order(self._terms, lots, threading.Event()):
            terms.append(some)
            self._progress(0)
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
                self._count(error)
                rest = some[pieces[0, some] != pieces[0, some[error.row]]]
                # In halves, so that each further failure repeats less of the reading.
                waiting += [half for half in np.array_split(rest, 2) if len(half)]
        return terms

    def _count(self, error: SampleError) -> None:
        if isinstance(error, StorageError):
            self._failures.append(error)
        if len(self._failures) > _MOST_STORAGE_FAILURES:
            raise DataError(str(self._failures[0])) from None

    def _read_terms(
        self, files: np.ndarray, starts: np.ndarray, lengths: np.ndarray, weights: np.ndarray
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
        weigh_pieces(contents.addresses[read_of] + starts - starts[firsts][read_of], lengths, weights, terms)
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
