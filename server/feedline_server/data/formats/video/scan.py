"""Makes a file's index, in one pass over its packets or from its tables.

Only the first frame is decoded, for its size, colours and rotation. But where neither the container nor the headers
show which packet gives which frame, or its times look damaged, the whole video is.
"""

import contextlib
import io
import itertools
import threading
import zlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from feedline_server.data.formats.video import mp4, times
from feedline_server.data.formats.video.headers import LONGEST_EMPTY_VOP, Headers, headers_for
from feedline_server.data.formats.video.index import DROPPABLE, HIDDEN, KEY, SELF_SIZED, Index, Packets, Track
from feedline_server.data.formats.video.library import (
    MOST_FRAMES,
    MOST_PIXELS,
    ONLY_HEADERS,
    VideoError,
    opened,
    packet_of,
    packets_of,
    shown_order,
)
from feedline_server.data.formats.video.losses import CUT_SHORT, require_whole
from feedline_server.data.formats.video.sparse_file import SparseFile
from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit

_NO_TICK = -(2**62)
# In these a packet lies in one piece, a fixed number of bytes after the position that FFmpeg gives.
_ADDRESSED, _LONGEST_LEAD = ("mov", "matroska", "avi", "flv", "ivf"), 32
# A gap that is no longer is read along with the packet before it.
_SHORT_GAP = 1 << 14
# A stream that starts in the middle of a GOP has a frame within so many packets.
_MOST_BEFORE_A_FRAME = 1000
# A packet's first slice starts within so many bytes.
_HEAD_BYTES = 1 << 13
# Memory: for each pixel, to decode one frame or all of them, and for each packet.
_FOR_ONE_FRAME, _FOR_ALL_FRAMES, _FOR_A_PACKET = 8, 60, 300
_LONGEST_WAIT = 0.1

_turn = threading.Lock()


def scan(file: IO[bytes], size: int, needs: Callable[[int], None] = lambda nbytes: None) -> tuple[Index, int]:
    """And a checksum of all that its frames depend on. Raises VideoError.

    `needs` is told how much memory the next part of the work takes, and may raise to prevent it.
    """
    if not size:
        raise VideoError("the file is empty.")
    with opened(file) as stream:
        kind, source = stream.container.format.name.partition(",")[0], packets_of(stream)
        track, is_interlaced, first = _track_of(stream, source, needs)
        headers = headers_for(track.codec, track.extradata, track.reorder_depth)
        with _in_turn() if isinstance(file, io.BytesIO) else contextlib.nullcontext():
            packets, sums, decoding_ticks = _read(itertools.chain(first, source), headers, kind == "avi", needs)
        require_whole(file, size, stream, packets)
        # What the decoder gives after such a cut depends on what it happens to hold from before.
        if kind == "mov" and headers.has_open_gops and mp4.count_edits(file, size, stream.id) > 1:
            raise VideoError("its edit list joins several parts of a video with open GOPs. Encode it again.")
        lead = _lead(file, packets, bytes(first[0])) if kind in _ADDRESSED else None
        is_plain = headers.is_one_to_one and not (is_interlaced and track.codec == "h264")
        ticks = _stated_ticks(packets, headers, kind == "avi") if is_plain else None
        # An edit list goes by the stated times even if the order does not.
        are_used = headers.is_one_to_one if kind == "mov" else ticks is not None and kind != "avi"
        is_doubtful = are_used and times.are_doubtful(file, size, stream, packets, decoding_ticks)
    if is_doubtful or ticks is None:
        needs(_FOR_ALL_FRAMES * track.width * track.height + _FOR_A_PACKET * len(sums))
    if is_doubtful:
        times.require_order(file, track)
    packets = _by_decoding(file, track, packets) if ticks is None else packets._replace(ticks=ticks)
    return _indexed(track, packets, lead, sums)


def skim(source: IO[bytes], size: int) -> tuple[Index, int] | None:
    """As `scan`, from an MP4 file's tables and its first frame. None if those may not tell all.

    The index has no checksums, and the one that comes with it does not cover the frames' bytes.
    """
    file: Any = SparseFile(source, size)
    if not mp4.is_mp4(file) or mp4.is_fragmented(file, size):
        return None
    with opened(file, only_tables=True) as stream:
        each = packets_of(stream)
        track, is_interlaced, first = _track_of(stream, each, lambda nbytes: None)
        if is_interlaced or track.codec == "vp8":
            return None
        with file.blank(), _in_turn():
            packets, _, decoding_ticks = _read(itertools.chain(first, each), Headers(True), False, lambda nbytes: None)
        require_whole(file, size, stream, packets)
        if mp4.count_edits(file, size, stream.id) > 1:
            return None
        if times.are_doubtful(file, size, stream, packets, decoding_ticks):
            return None
    headers, keys = headers_for(track.codec, track.extradata, track.reorder_depth), np.flatnonzero(packets.flags & KEY)
    for key in keys[:2].tolist():
        file.seek(int(packets.starts[key]))
        headers.add(file.read(min(int(packets.sizes[key]), _HEAD_BYTES)), True)
    is_rising = (np.diff(packets.ticks[packets.flags & HIDDEN == 0]) > 0).all()
    doubts = [
        not headers.is_one_to_one or headers.has_parameters or not (headers.flags() & KEY).all(),
        is_rising and track.reorder_depth,  # the times may be those of decoding
        track.codec == "mpeg4" and packets.sizes.min() <= LONGEST_EMPTY_VOP,
        track.codec in ("vp9", "av1") and len(keys) == len(packets.flags),  # as in a file that marks none
    ]
    if any(doubts) or not _are_sound(packets.ticks, packets.flags):
        return None
    return _indexed(track, packets._replace(flags=packets.flags & ~SELF_SIZED), 0, np.zeros(0, "<u4"))


def _indexed(track: Track, packets: Packets, lead: int | None, sums: np.ndarray) -> tuple[Index, int]:
    shown = packets.ticks[packets.flags & HIDDEN == 0]
    if not len(shown):
        raise VideoError("the video has no frames.")
    ticks = packets.ticks - shown.min()
    unit = int(np.gcd.reduce(ticks)) or 1
    track = replace(track, tick=(track.tick[0] * unit, track.tick[1]), is_addressed=lead is not None)
    packets.flags[0] |= KEY
    packets = _addressed(packets._replace(ticks=ticks // unit), lead)
    facts = [sums, packets.starts, packets.ticks, packets.flags & HIDDEN]
    checksum = zlib.crc32(np.concatenate(facts, dtype="<i8").tobytes() + replace(track, reorder_depth=0).dump())
    return Index.of(track, packets, sums), checksum


def _track_of(stream: Any, source: Any, needs: Callable[[int], None]) -> tuple[Track, bool, list[Any]]:
    """And whether it is interlaced, and the packets that were taken from `source`."""
    decoder, taken, frames = stream.codec_context, [], []
    if len(stream.index_entries) > MOST_FRAMES:
        raise _too_long()
    if decoder.width * decoder.height > MOST_PIXELS:
        raise VideoError(f"its frames have {decoder.width}x{decoder.height} pixels, and the limit is {MOST_PIXELS:,}.")
    needs(_FOR_ONE_FRAME * decoder.width * decoder.height)
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MOST_PIXELS), **ONLY_HEADERS}
    for packet in itertools.islice(source, _MOST_BEFORE_A_FRAME):
        taken.append(packet)
        if packet.is_corrupt:
            raise VideoError(CUT_SHORT)
        if packet.is_keyframe:
            if frames := decoder.decode(packet_of(bytes(packet), 0)) + decoder.decode(None):
                break
            decoder.flush_buffers()
    if not frames:
        raise VideoError("the video has no frame that can be decoded.")
    frame, codec = frames[0], decoder.codec.canonical_name
    track = Track(
        codec,
        decoder.codec_tag if codec in ("mpeg4", "prores") else "",  # it names the encoder's quirks, or the depth
        decoder.extradata or b"",
        frame.width,
        frame.height,
        frame.format.name,
        int(frame.colorspace),
        int(frame.color_range),
        decoder.reorder_depth,
        stream.time_base.as_integer_ratio(),
    )
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x goes to ax + cy, and y to bx + dy
        turned = abs(b) > abs(a)
        track = replace(track, transposed=turned, flips_x=(c if turned else a) < 0, flips_y=(b if turned else d) < 0)
    return track, frame.interlaced_frame, taken


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    """Threads that demux at once pass the GIL at every packet, and take half as long again. None waits for long."""
    global _turn
    if not (turn := _turn).acquire(timeout=_LONGEST_WAIT):
        _turn = threading.Lock()  # its holder may hang
        yield
        return
    try:
        yield
    finally:
        turn.release()


def _read(
    source: Any, headers: Headers, by_decoding_time: bool, needs: Callable[[int], None]
) -> tuple[Packets, np.ndarray, np.ndarray]:
    """And each one's checksum, and its time of decoding."""
    rows = array("q")
    for count, packet in enumerate(itertools.islice(source, MOST_FRAMES + 1), 1):
        if count.bit_count() == 1:
            needs(2 * count * _FOR_A_PACKET)
        if packet.is_corrupt:
            raise VideoError("the file is damaged or cut short.")
        data, tick = bytes(packet), packet.dts if by_decoding_time else packet.pts
        if packet.has_sidedata("new_extradata") and rows:
            raise VideoError("it is joined from videos that are coded differently. Encode it again.")
        headers.add(data, packet.is_keyframe)
        flags = HIDDEN * packet.is_discard | SELF_SIZED * (int.from_bytes(data[:4]) == len(data) - 4)
        rows.extend((packet.pos or 0, len(data), _NO_TICK if tick is None else tick, flags, zlib.crc32(data)))
        rows.append(packet.dts or 0)
        advance()
        renew_limit()
    starts, sizes, ticks, flags, sums, decoding_ticks = np.asarray(rows).reshape(-1, 6).T
    if len(sums) > MOST_FRAMES:
        raise _too_long()
    return Packets(starts, sizes, ticks, flags | headers.flags()), sums.astype("<u4"), decoding_ticks


def _too_long() -> VideoError:
    return VideoError(f"it has more than {MOST_FRAMES:,} frames, which is the limit. Cut it into parts.")


def _lead(file: IO[bytes], packets: Packets, first: bytes) -> int | None:
    """None if packets are not stored as they are: Matroska may compress them, or put several in a block."""
    file.seek(int(packets.starts[0]))
    lead = file.read(_LONGEST_LEAD + len(first)).find(first)
    return lead if lead >= 0 and packets.starts.all() and np.diff(packets.starts).all() else None


def _stated_ticks(packets: Packets, headers: Headers, by_decoding_time: bool) -> np.ndarray | None:
    """None if they cannot be trusted to give the frames and their order."""
    ticks, is_shown = packets.ticks, packets.flags & HIDDEN == 0
    # AVI has no times of showing, and neither has a raw stream that was copied into another container.
    if by_decoding_time or (np.diff(ticks[is_shown]) > 0).all():
        if (order := headers.order()) is None:
            return None
        ticks = ticks[order]
    return ticks if _are_sound(ticks, packets.flags) else None


def _are_sound(ticks: np.ndarray, flags: np.ndarray) -> bool:
    shown = ticks[flags & HIDDEN == 0]
    are_distinct = ticks.min() > _NO_TICK and len(np.unique(shown)) == len(shown)
    return bool(are_distinct and flags[0] & KEY and (shown >= ticks[0]).all())


def _by_decoding(file: IO[bytes], track: Track, packets: Packets) -> Packets:
    # What comes before HEVC's first key frame gives errors and no frames. The other codecs may show some of it.
    first = int(np.argmax(packets.flags & KEY)) * (track.codec == "hevc")
    with opened(file) as stream:
        order = shown_order(track, itertools.islice(zip(packets_of(stream), itertools.count()), first, None))
    if None in order or len(set(order)) < len(order):
        raise VideoError("it does not start with a key frame, or its frames share packets. Encode it again.")
    numbers, steps = np.array(order, np.int64), np.arange(len(order))
    known = packets.ticks > _NO_TICK
    ticks = np.interp(numbers, np.flatnonzero(known), packets.ticks[known]).astype(np.int64) if known.any() else steps
    flags = packets.flags & ~DROPPABLE
    gives_none = np.isin(np.arange(len(flags)), numbers, invert=True)
    flags[gives_none] = flags[gives_none] & ~KEY | HIDDEN
    rising = np.full(len(flags), ticks.min(initial=0))
    rising[numbers] = np.maximum.accumulate(np.sort(ticks) - steps) + steps
    return packets._replace(ticks=rising, flags=flags)


def _addressed(packets: Packets, lead: int | None) -> Packets:
    if lead is None:
        return packets._replace(starts=0 * packets.starts, sizes=0 * packets.sizes, flags=packets.flags & ~SELF_SIZED)
    gaps = np.append(np.diff(packets.starts) - packets.sizes[:-1], 0)
    takes_gap = (packets.flags & SELF_SIZED > 0) & (gaps >= 0) & (gaps < _SHORT_GAP)
    flags = packets.flags & ~SELF_SIZED | SELF_SIZED * takes_gap
    return Packets(packets.starts + lead, packets.sizes + gaps * takes_gap, packets.ticks, flags)
