"""Finds damaged times. Frames are numbered by their times, so one wrong time would give others wrong numbers."""

import itertools
from array import array
from typing import IO, Any

import numpy as np

from feedline_server.data.formats.video import mp4
from feedline_server.data.formats.video.index import HIDDEN, Packets, Track
from feedline_server.data.formats.video.library import MOST_FRAMES, VideoError, opened, packets_of, shown_order
from feedline_server.data.formats.video.losses import DAMAGED
from feedline_server.data.formats.video.sparse_file import SparseFile
from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit

# Common encoders put at most 16 B-frames in a row.
_FARTHEST_MOVE = 17


def are_doubtful(file: IO[bytes], size: int, stream: Any, packets: Packets, decoding_ticks: np.ndarray) -> bool:
    """Whether only `require_order` can tell that they are sound. Raises VideoError if they cannot be."""
    kind, depth = stream.container.format.name.partition(",")[0], stream.codec_context.reorder_depth
    if kind != "mov":
        return _look_moved(packets.ticks, None if kind == "matroska" else decoding_ticks, depth)
    starts, ticks, shown = packets.starts, packets.ticks, packets.starts[packets.flags & HIDDEN == 0]
    if len(ticks) < stream.frames or mp4.count_edits(file, size, stream.id) > 1:
        starts, ticks, decoding_ticks = _unedited(SparseFile(file, size))
    # A wrong duration is common, and harmless unless the edit list cuts off frames that have moved.
    if len(shown) < stream.frames:
        duration, span = mp4.duration_of(file, size, stream.id), np.ptp(decoding_ticks)
        has_grown = span > duration > 0 and starts[ticks.argmax()] not in shown
        if has_grown or np.ptp(ticks) > max(duration, span) + _FARTHEST_MOVE * span / len(ticks):
            raise VideoError("the file is damaged: its frames' times do not fit its duration. Encode it again.")
    counts_differ = len(ticks) < stream.frames or mp4.count_offsets(file, size, stream.id) not in (0, stream.frames)
    return counts_differ or _look_moved(ticks, decoding_ticks, depth)


def require_order(file: IO[bytes], track: Track) -> None:
    """Decodes all frames, also those that an edit list cuts off, since a wrong time may be why it does."""
    with opened(file, unedited=True) as stream:
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(stream))
        ticks = shown_order(track, ((packet, packet.pts) for packet in packets))
    if None in ticks or ticks != sorted(ticks):
        raise VideoError("the file is damaged: its times put the frames out of order. Encode it again.")


def _unedited(file: Any) -> np.ndarray:
    """The starts, and the times of showing and of decoding, of all packets in an MP4 file's tables."""
    rows = array("q")
    with opened(file, only_tables=True, unedited=True) as stream, file.blank():
        for packet in itertools.islice(packets_of(stream), MOST_FRAMES):
            rows.extend((packet.pos, packet.pts or 0, packet.dts or 0))
            advance()
            renew_limit()
        if not rows or len(stream.index_entries) < stream.frames:
            raise VideoError(DAMAGED)
    return np.asarray(rows).reshape(-1, 3).T


def _look_moved(ticks: np.ndarray, decoding_ticks: np.ndarray | None, reorder_depth: int) -> bool:
    if (np.diff(ticks) > 0).all():  # the order is then taken from the frames' headers
        return False
    order = np.argsort(ticks, kind="stable")
    shown = ticks[order]
    steps = np.diff(shown)
    usual = np.median(steps)
    if abs(order - np.arange(len(order))).max() > _FARTHEST_MOVE or steps[-2:].max() > _FARTHEST_MOVE * usual:
        return True
    if decoding_ticks is None:  # a frame that has moved makes up to two short steps
        return bool(steps.min() <= 0.6 * np.sort(steps)[:3][-1])
    pace = np.diff(decoding_ticks)
    # A cut leaves such a gap only before a B-frame that is decoded straight after the last frame.
    if len(steps) > 1 and steps[-2] > 1.5 * pace.max() and order[-2] != order[-1] + 1:
        return True
    # Frames are decoded at the times at which they are shown, but a few frames ahead.
    leads = range(min(max(reorder_depth, 2) + 1, len(ticks)))
    return all(np.ptp(shown[: len(shown) - lead] - decoding_ticks[lead:]) > pace.min() / 2 for lead in leads)
