"""The indices of a data set's videos, as columns of its listing.

The files' listing has `sums`, and `derived.index` with `derived.index_ends`. `derived.track` has each file's place
among the different tracks, which are in `derived.tracks` and `derived.track_ends` of the clips' listing. A bad file has
-1 there, and the reason in place of its index. `derived.identity` stays while a file is untouched, or is 0.
"""

import contextlib
import io
import os
import threading
import zlib
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.video.index import Index, Track
from feedline_server.data.formats.video.library import MOST_FRAMES, VideoError
from feedline_server.data.formats.video.scan import scan, skim
from feedline_server.data.formats.video.watching import UnwatchedFile, watched
from feedline_server.data.listing import crashes
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.rows import take_rows
from feedline_server.data.listing.shards import in_order
from feedline_server.data.storage.retries import StoreError, with_retries
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import follows_contents
from feedline_server.graph.hangs import HarmfulSampleError

TRACK_COLUMNS = ("derived.tracks", "derived.track_ends")

_FOR_EACH_FILE = ("sums", "derived.index_ends", "derived.track", "derived.identity")
_SCANNED_AGAIN = 4
# A file that is no larger is read in one go.
_READ_WHOLE = 16 << 20


class CatalogueBuilder:
    def __init__(self, roots: Roots, folder: str, files: Listing, checksums: bool | None) -> None:
        self._roots, self._folder, self._files = roots, folder, files
        tags = files.status(slice(None)).tag
        self._hashes = tags * follows_contents(tags)
        # As with other readers, the frames of these need not be read.
        self._is_skimmed = self._hashes != 0 if checksums is None else np.full(len(files), not checksums)
        self._identities = np.zeros(len(files), np.uint64)
        self._known: dict[int, tuple[Catalogue, int]] = {}
        self._tracks: dict[Track, int] = {}
        self._indices = bytearray()
        self._rows = np.zeros((3, len(files)), np.int64)

    def reuse(self, identities: np.ndarray, earlier: Sequence[Listing]) -> None:
        """Spare the scanning of the files that an earlier listing has with the same identity."""
        self._identities = identities = np.where(self._is_skimmed & (identities != 0), ~identities, identities)
        entries = dict(zip(identities.tolist(), range(len(identities)), strict=True))
        for catalogue in map(Catalogue, filter(Catalogue.fits, earlier)):
            own = catalogue.identities().items()
            self._known |= {entries[identity]: (catalogue, entry) for identity, entry in own if identity in entries}
        # A web server's tag may stay when its file is replaced, and so may a mapped file's times.
        tried = list(self._known)[:: len(self._known) // _SCANNED_AGAIN + 1]
        if any(self._scan(entry)[1] != self._found(entry)[1] for entry in tried):
            self._known = {}

    def scan_all(self, fps: float | None) -> Generator[Index | str, None, None]:
        """Each file's index, or why it is bad. It may be closed early."""
        if crashes.has_suspects():  # one at a time, so that a crash shows its cause
            for entry in filter(lambda entry: crashes.is_suspect(self._name(entry)), range(len(self._files))):
                self._scan(entry)
        with contextlib.closing(in_order(self._found, range(len(self._files)), threading.Event())) as each:  # type: ignore[type-var]
            for entry, (found, checksum) in enumerate(each):
                if isinstance(found, Index) and fps and found.duration * fps > MOST_FRAMES:  # as damaged times may give
                    found = (
                        f"it lasts {found.duration:,.0f} s, and so has more than {MOST_FRAMES:,} frames at this 'fps'."
                    )
                self._indices += found.encode() if isinstance(found, str) else found.stored
                track = -1 if isinstance(found, str) else self._tracks.setdefault(found.track, len(self._tracks))
                self._rows[:, entry] = len(self._indices), track, checksum
                yield found

    def files(self, count: int) -> Listing:
        """The first so many, which `scan_all` has given."""
        ends, tracks, sums = self._rows[:, :count]
        columns: dict[str, np.ndarray] = {"sums": sums.astype(np.uint32), "derived.track": tracks.astype(np.int32)}
        columns |= {"derived.index": np.frombuffer(self._indices, np.uint8), "derived.index_ends": ends.copy()}
        columns |= {"derived.identity": self._identities[:count].copy()}
        return replace(take_rows(self._files, np.arange(count)), columns=columns)

    def track_columns(self) -> dict[str, np.ndarray]:
        stored = [track.dump() for track in self._tracks]
        ends = np.cumsum(list(map(len, stored)), dtype=np.int64)
        return dict(zip(TRACK_COLUMNS, (np.frombuffer(b"".join(stored), np.uint8), ends), strict=True))

    def _found(self, entry: int) -> tuple[Index | str, int]:
        if known := self._known.get(entry):
            return known[0].index(known[1]), int(known[0].sums[known[1]])
        return self._scan(entry)

    def _name(self, entry: int) -> str:
        return self._roots.join(self._folder, self._files.name(entry))

    def _scan(self, entry: int) -> tuple[Index | str, int]:
        path = self._roots.resolve(self._name(entry))
        try:
            with crashes.trying(self._name(entry)):
                return with_retries(self._read, path, entry)
        except (VideoError, HarmfulSampleError) as error:
            return str(error), 0
        except StoreError as error:  # which says nothing of the file
            raise DataError(f"cannot read {path}: {error.strerror}.") from None
        except OSError as error:
            return f"it could not be read when it was listed: {error.strerror}.", 0

    def _read(self, path: str, entry: int) -> tuple[Index, int]:
        size = int(self._files.sizes[entry])
        # The file is known by this if it hangs, since its bytes may never all be in memory.
        mark = np.frombuffer(os.fsencode(f"{path} {self._files.status(entry)}"), np.uint8)
        with self._roots.open(path) as file:
            if file.seek(0, io.SEEK_END) != size:
                raise DataError(f"{path} changed while it was being listed. Register again once it is written.")
            source: Any = UnwatchedFile(file)
            if self._is_skimmed[entry] and (found := watched(0, mark, lambda: skim(source, size))):
                return found[0], zlib.crc32(int(self._hashes[entry]).to_bytes(8, signed=True), found[1])
            file.seek(0)
            source = io.BytesIO(file.readall()) if size <= _READ_WHOLE else io.BufferedReader(source)
            return watched(0, mark, lambda: scan(source, size))


class Catalogue:
    def __init__(self, clips: Listing) -> None:
        self._tracks, self._track_ends = (clips.columns[name] for name in TRACK_COLUMNS)
        columns = clips.files.columns
        self._indices, self._ends = columns["derived.index"], columns["derived.index_ends"]
        self._track_of, self._identities = columns["derived.track"], columns["derived.identity"]
        self.sums = columns["sums"]

    @staticmethod
    def fits(clips: Listing) -> bool:
        own = (clips.files.columns.get(name, ()) for name in _FOR_EACH_FILE)
        has_tracks = clips.columns.keys() >= {*TRACK_COLUMNS} and "derived.index" in clips.files.columns
        return has_tracks and all(len(column) == len(clips.files) for column in own)

    def index(self, entry: int) -> Index:
        """Raises VideoError for a bad file."""
        stored = _part(self._indices, self._ends, entry)
        if self._track_of[entry] < 0:
            raise VideoError(stored.tobytes().decode())
        return Index(self._track(self._track_of[entry]), stored.data)

    def identities(self) -> dict[int, int]:
        """The entry of each sound file that has one."""
        entries = np.flatnonzero((self._identities != 0) & (self._track_of >= 0))
        return dict(zip(self._identities[entries].tolist(), entries.tolist(), strict=True))

    def shapes(self) -> np.ndarray:
        """The height and the width of each file's frames. A bad file has those of another."""
        tracks = map(self._track, range(len(self._track_ends)))
        return np.array([track.shape for track in tracks])[self._track_of]

    def _track(self, number: int) -> Track:
        return Track.load(_part(self._tracks, self._track_ends, number).tobytes())


def _part(values: np.ndarray, ends: np.ndarray, number: int) -> np.ndarray:
    return values[ends[number - 1] if number else 0 : ends[number]]
