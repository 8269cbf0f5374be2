"""Decodes chosen frames of a video, each as decoding from the start would give it."""

import io
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline_server.data.formats.video.headers import headers_for
from feedline_server.data.formats.video.index import DROPPABLE, HIDDEN, KEY, SELF_SIZED, Index, Track, group_sum
from feedline_server.data.formats.video.library import VideoError, as_damage, decoder_for, opened, packet_of, packets_of

# Reading so much takes about as long as asking again does.
_HARMLESS_GAP = 1 << 18


class ChangedError(VideoError):
    """The bytes are not those from which the index was made."""


class Clip:
    """Plans which packets to read and to decode. It touches no storage.

    Attributes:
        numbers: The distinct frames, in rising order.
        spans: The start and the size of each run of the file that `decode` needs.
    """

    def __init__(self, index: Index, frames: np.ndarray, file_size: int, from_start: bool = False) -> None:
        """`frames` are in any order, and may repeat. -1 stands for none."""
        self.track, self.frames, self._index, self._file_size = index.track, frames, index, file_size
        self.numbers = numbers = np.unique(frames[frames >= 0])
        first, last = numbers[[0, -1]].tolist() if len(numbers) else (0, 0)
        self._window = window = index.window(0 if from_start else first, last)
        wanted = window.shown[numbers - window.first_frame]
        self._wanted = dict(zip(wanted.tolist(), numbers.tolist(), strict=True))
        self._runs = self._runs_for(np.sort(wanted))
        if from_start:
            self._runs = [[0, self._runs[-1][1]]]
        is_read = np.zeros(len(window.groups) - 1, bool)
        for first, last in np.searchsorted(window.groups, self._runs, side="right").reshape(-1, 2) - 1:
            is_read[first : last + 1] = True
        self._groups = np.flatnonzero(is_read)
        self._read = np.flatnonzero(np.repeat(is_read, np.diff(window.groups)))
        starts, sizes = window.packets.starts[self._read], window.packets.sizes[self._read]
        if self.track.is_addressed and len(starts):
            gaps = starts - np.append(-np.inf, (starts + sizes)[:-1])
            begins = (gaps < 0) | (gaps > _HARMLESS_GAP)
            firsts = np.flatnonzero(begins)
            lengths = np.maximum.reduceat(starts + sizes, firsts) - starts[firsts]
            self.spans = np.stack([starts[firsts], lengths], axis=1)
            self._places = starts + (np.cumsum(lengths) - lengths - starts[firsts])[np.cumsum(begins) - 1]
        else:
            self.spans = np.array([[0, file_size * bool(len(starts))]])

    @property
    def nbytes(self) -> int:
        return int(self.spans[:, 1].sum())

    @property
    def decoded_frames(self) -> int:
        """At most."""
        return sum(last + 1 - first for first, last in self._runs)

    @property
    def is_summed(self) -> bool:
        """Whether `decode` notices other bytes than the listed ones."""
        return len(self._window.sums) > 0

    def confirmed(self, data: np.ndarray) -> "Clip":
        """Itself or, if a frame that the container calls a key frame is none, a clip whose spans must be read anew."""
        if self.is_summed or not self._runs:
            return self
        packets = dict(zip(self._read.tolist(), self._packets_in(data), strict=True))
        starts = [first for first, _ in self._runs if first + self._window.first_packet]
        if all(self._flags_by_headers([packets[first]])[0] & KEY for first in starts):
            return self
        return Clip(self._index, self.frames, self._file_size, from_start=True)

    def decode(self, data: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Each wanted frame once, with its number, as PyAV's VideoFrame. `data` has the spans, one after another.

        Raises VideoError. Damage may show only after the frames that it has spoilt, so take all before using any.
        """
        if not self._runs:
            return
        packets = dict(zip(self._read.tolist(), self._packets_in(data), strict=False))
        bounds, sums = self._window.groups.tolist(), self._window.sums
        for group in self._groups.tolist() if self.is_summed else ():
            found = [zlib.crc32(packets.get(number, b"")) for number in range(bounds[group], bounds[group + 1])]
            if group_sum(found) != sums[group]:
                raise ChangedError(
                    "it is not the file that was listed: the frames' bytes differ. Register the pipeline again or, "
                    "in-process, build a new one."
                )
        with as_damage():
            for first, last in self._runs:
                yield from self._decode_run(packets, first, last)

    def _runs_for(self, wanted: np.ndarray) -> list[list[int]]:
        """The first and the last packet of each stretch that is decoded."""
        _, _, ticks, flags = self._window.packets
        keys = np.flatnonzero(flags & KEY)
        nearest = np.searchsorted(keys, wanted, side="right") - 1
        # In an open GOP, the frames that are shown before their key frame need the GOP before it.
        firsts = keys[np.maximum(nearest - (ticks[wanted] < ticks[keys[nearest]]), 0)]
        runs: list[list[int]] = []
        for first, last in sorted(zip(firsts.tolist(), wanted.tolist(), strict=True)):
            last += last + 1 < len(flags) and int(flags[last + 1]) & (HIDDEN | KEY) == HIDDEN  # maybe a second field
            if runs and first <= runs[-1][1]:
                runs[-1][1] = max(last, runs[-1][1])
            else:
                runs.append([first, last])
        return runs

    def _packets_in(self, data: np.ndarray) -> list[Any]:
        if not self.track.is_addressed:
            numbers = set((self._read + self._window.first_packet).tolist())
            with opened(io.BytesIO(data.data)) as stream:
                each = enumerate(itertools.islice(packets_of(stream), max(numbers) + 1))
                return [bytes(packet) for number, packet in each if number in numbers]
        memory, (_, sizes, _, flags) = data.data, self._window.packets
        places = zip(self._places.tolist(), sizes[self._read].tolist(), flags[self._read].tolist(), strict=True)
        return [
            memory[at : at + (4 + int.from_bytes(memory[at : at + 4]) if flag & SELF_SIZED else size)]
            for at, size, flag in places
        ]

    def _flags_by_headers(self, packets: list[Any]) -> np.ndarray:
        headers = headers_for(self.track.codec, self.track.extradata, self.track.reorder_depth)
        for packet in packets:
            headers.add(bytes(packet), True)
        return headers.flags()

    def _decode_run(self, packets: dict[int, Any], first: int, last: int) -> Iterator[tuple[int, Any]]:
        ticks, flags = (column[first : last + 1] for column in self._window.packets[2:])
        numbers = np.arange(first, last + 1)
        if not self.is_summed:
            flags = flags | self._flags_by_headers([packets[number] for number in numbers.tolist()]) & DROPPABLE
        is_sent = (flags & DROPPABLE == 0) | np.isin(numbers, list(self._wanted))
        # Those that lead an open GOP lack their references here. Nothing that is wanted needs them.
        is_leading = (ticks < ticks[0]) & (np.cumsum(flags & KEY) == 1) & (first + self._window.first_packet > 0)
        is_due = is_sent & ~is_leading & (flags & HIDDEN == 0)
        due = iter(numbers[is_due][np.argsort(ticks[is_due])].tolist())
        decoder = decoder_for(self.track)
        for number in [*numbers[is_sent].tolist(), None]:
            for frame in decoder.decode(None if number is None else packet_of(packets[number], number)):
                if frame.pts is None or is_leading[frame.pts - first]:
                    continue
                if frame.is_corrupt:
                    raise VideoError("the video is damaged: a frame that the clip needs cannot be decoded.")
                if not is_due[frame.pts - first]:
                    continue
                if frame.pts != next(due, None):
                    raise VideoError("the video is damaged: frames are missing, or not in the order of their times.")
                if frame.pts in self._wanted:
                    _require_like(frame, self.track)
                    yield self._wanted[frame.pts], frame
        if next(due, None) is not None:
            raise VideoError("the video is damaged: a frame that the clip needs is missing.")


def _require_like(frame: Any, track: Track) -> None:
    first = f"{track.width}x{track.height} {track.pixel_format}"
    if (found := f"{frame.width}x{frame.height} {frame.format.name}") != first:
        raise VideoError(f"its frames change from {first} to {found}. Encode it again, at one size.")
