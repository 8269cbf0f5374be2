"""What is known of a video without reading it again. Snapshots store this, so its form never changes.

A packet is a frame's coded bytes. Packets are numbered in the order of decoding, and frames in that of showing.

An index is cut into pages, so that a clip costs the same in a file of any length. It starts with the number of pages,
as uint16. A row of `_PAGE` follows for each, and then the pages. A page is a raw deflate stream of four bytes, which
say how many bytes each column's numbers take; the columns, a byte plane at a time; and the checksums. An index that
was made from a container's tables alone has none. Its KEY flags are then only claims, and it has no DROPPABLE ones.
"""

import itertools
import json
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

# A packet's flags.
KEY = 1  # decoding may start here, for the frames that are not shown before it
HIDDEN = 2  # it gives no frame of the video, as when an edit list cuts it off
DROPPABLE = 4  # no other needs it
SELF_SIZED = 8  # its first four bytes count the rest. Its size is the distance to the next, so no gap need be stored

# So many of a page's packets share a checksum, and so are read together.
SUMMED_TOGETHER = 16

_LEAST_PAGE = 1024
# The frames and the packets up to the page's end, where its bytes end, and the time of its last frame.
_PAGE = np.dtype([("frames", "<i4"), ("packets", "<i4"), ("end", "<i4"), ("tick", "<i8")])


@dataclass(frozen=True)
class Track:
    """What a decoder must be told, and what its frames are like. Many files have the same."""

    codec: str
    tag: str
    extradata: bytes
    width: int  # as decoded
    height: int
    pixel_format: str  # FFmpeg's name
    matrix: int  # an AVColorSpace
    range: int  # an AVColorRange
    reorder_depth: int
    tick: tuple[int, int]  # the unit of time, as a fraction of a second
    # To stand upright, a frame is transposed and then flipped.
    transposed: bool = False
    flips_x: bool = False
    flips_y: bool = False
    # Each packet is a run of the file's bytes. If not, a clip takes the whole file and FFmpeg's demuxer.
    is_addressed: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width, upright."""
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    def dump(self) -> bytes:
        fields = [None if name == "extradata" else value for name, value in vars(self).items()]
        return json.dumps(fields).encode() + b"\n" + self.extradata

    @classmethod
    def load(cls, stored: bytes) -> Self:
        text, _, extradata = stored.partition(b"\n")
        track = cls(*json.loads(text))
        return replace(track, extradata=extradata, tick=(track.tick[0], track.tick[1]))


class Packets(NamedTuple):
    starts: np.ndarray
    sizes: np.ndarray
    ticks: np.ndarray  # from the video's first frame
    flags: np.ndarray


class Window(NamedTuple):
    """Some pages, one after another."""

    first_frame: int
    first_packet: int
    packets: Packets
    shown: np.ndarray  # each frame's place in `packets`
    groups: np.ndarray  # where each checksum's packets begin, and where the last one's end
    sums: np.ndarray


def group_sum(sums: np.ndarray | list[int]) -> int:
    """From the CRC-32 of each packet."""
    return zlib.crc32(np.asarray(sums, "<u4").tobytes())


class Index:
    def __init__(self, track: Track, stored: bytes | memoryview) -> None:
        self.track, self.stored = track, stored
        self._pages = np.frombuffer(stored, _PAGE, int.from_bytes(stored[:2], "little"), 2)
        self.frames = int(self._pages["frames"][-1])

    @classmethod
    def of(cls, track: Track, packets: Packets, sums: np.ndarray) -> Self:
        """`sums` has each packet's CRC-32, or is empty."""
        is_shown = packets.flags & HIDDEN == 0
        latest = np.maximum.accumulate(np.where(is_shown, packets.ticks, -1))
        earliest = np.minimum.accumulate(np.where(is_shown, packets.ticks, 2**62)[::-1])[::-1]
        bounds = [0]
        for key in (np.flatnonzero((packets.flags[1:] & KEY > 0) & (latest[:-1] < earliest[1:])) + 1).tolist():
            bounds += [key] * (key - bounds[-1] >= _LEAST_PAGE)
        ends = np.array([*bounds[1:], len(is_shown)])
        pages = [
            _dump_page(Packets(*(column[first:end] for column in packets)), sums[first:end])
            for first, end in zip(bounds, ends, strict=True)
        ]
        table = np.zeros(len(pages), _PAGE)
        table["frames"], table["packets"], table["tick"] = np.cumsum(is_shown)[ends - 1], ends, latest[ends - 1]
        table["end"] = np.cumsum(list(map(len, pages)))
        return cls(track, len(pages).to_bytes(2, "little") + table.tobytes() + b"".join(pages))

    def seconds(self, frames: np.ndarray) -> np.ndarray:
        """When each is first shown, counted from the first frame."""
        window = self.window(int(frames.min()), int(frames.max()))
        return window.packets.ticks[window.shown[frames - window.first_frame]] * self.track.tick[0] / self.track.tick[1]

    @property
    def duration(self) -> float:
        """The last frame is taken to last as long as the others do on average."""
        last = int(self._pages["tick"][-1]) * self.track.tick[0] / self.track.tick[1]
        return last * self.frames / max(self.frames - 1, 1)

    @property
    def slack(self) -> float:
        """Times that are so close count as equal. Matroska rounds them to milliseconds, and so do people."""
        return min(1e-3, self.duration / self.frames / 4 or 1)

    def frames_at(self, seconds: np.ndarray, rounds_up: bool = False) -> np.ndarray:
        """The frame that is on show at each time, or else the first that starts no earlier. That may be `frames`."""
        ticks = (seconds + (-self.slack if rounds_up else self.slack)) * self.track.tick[1] / self.track.tick[0]
        pages = np.minimum(np.searchsorted(self._pages["tick"], [ticks.min(), ticks.max()]), len(self._pages) - 1)
        window = self._window(int(pages[0]), int(pages[1]))
        after = window.first_frame + np.searchsorted(window.packets.ticks[window.shown], ticks)
        return after if rounds_up else np.maximum(after - 1, 0)

    def window(self, first_frame: int, last_frame: int) -> Window:
        """All that these frames need. Those of an open GOP may need the page before their own."""
        first, last = np.searchsorted(self._pages["frames"], [first_frame, last_frame], side="right").tolist()
        window = self._window(first, last)
        ticks = window.packets.ticks
        needs_more = first and ticks[window.shown[first_frame - window.first_frame]] < ticks[0]
        return self._window(first - 1, last) if needs_more else window

    def _window(self, first: int, last: int) -> Window:
        rows = self._pages[max(first - 1, 0) : last + 1].tolist()
        rows = rows if first else [(0, 0, 0, 0), *rows]
        body = self.stored[2 + self._pages.nbytes :]
        pages, sums, groups = [], [], []
        for (_, begin, start, _), (_, end, stop, _) in itertools.pairwise(rows):
            page, page_sums = _load_page(body[start:stop], end - begin)
            pages.append(page)
            sums.append(page_sums)
            groups.append(np.arange(begin, end, SUMMED_TOGETHER) - rows[0][1])
        packets = Packets(*np.concatenate(pages, axis=1))
        shown = np.flatnonzero(packets.flags & HIDDEN == 0)
        shown = shown[np.argsort(packets.ticks[shown], kind="stable")]
        bounds = np.concatenate([*groups, [len(packets.flags)]])
        return Window(rows[0][0], rows[0][1], packets, shown, bounds, np.concatenate(sums))


def _dump_page(packets: Packets, sums: np.ndarray) -> bytes:
    gaps = packets.starts - np.append(0, (packets.starts + packets.sizes)[:-1])
    signed = np.stack([gaps, np.diff(packets.ticks, prepend=0)])
    columns = np.array([*(signed << 1 ^ signed >> 63), packets.sizes, packets.flags], "<u8")
    widths = [(int(column.max()).bit_length() + 7) // 8 for column in columns]
    planes = columns.view(np.uint8).reshape(4, -1, 8).transpose(0, 2, 1)
    groups = [group_sum(sums[first : first + SUMMED_TOGETHER]) for first in range(0, len(sums), SUMMED_TOGETHER)]
    parts = [bytes(widths), *(plane.tobytes() for i, width in enumerate(widths) for plane in planes[i, :width])]
    deflate = zlib.compressobj(wbits=-15)
    # A block for each plane, since their statistics differ.
    blocks = [deflate.compress(part) + deflate.flush(zlib.Z_BLOCK) for part in parts]
    return b"".join([*blocks, deflate.compress(np.array(groups, "<u4").tobytes()), deflate.flush()])


def _load_page(stored: bytes | memoryview, count: int) -> tuple[np.ndarray, np.ndarray]:
    data = np.frombuffer(zlib.decompress(stored, -15), np.uint8)
    planes, at = np.zeros((4, count, 8), np.uint8), 4
    for column, width in zip(planes, data[:4].tolist(), strict=True):
        column[:, :width] = data[at : at + width * count].reshape(width, count).T
        at += width * count
    columns = planes.view("<i8")[:, :, 0]
    (gaps, steps), (sizes, flags) = columns[:2] >> 1 ^ -(columns[:2] & 1), columns[2:]
    return np.stack([np.cumsum(gaps + sizes) - sizes, sizes, np.cumsum(steps), flags]), data[at:].view("<u4")
