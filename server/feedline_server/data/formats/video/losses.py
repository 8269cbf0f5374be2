"""Finds that a container has lost packets. FFmpeg's demuxers pass over damage, and end quietly where a file is cut."""

from typing import IO, Any

import numpy as np

from feedline_server.data.formats.video.index import Packets
from feedline_server.data.formats.video.library import VideoError
from feedline_server.data.formats.video.mp4 import boxes, misspelt_box
from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit

CUT_SHORT = "the file is cut short."
DAMAGED = "the file is damaged: some of its frames cannot be found."

_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x18538067, 0x1F43B675, 0xA0, (0xA1, 0xA3)
# What else a segment, a cluster or a block group may hold (RFC 9559).
_OTHERS = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, 0x5854, 0x75A1, 0x75A2}
_OTHERS |= {0x8E, 0x9B, 0xA2, 0xA4, 0xA7, 0xAB, 0xAF, 0xBF, 0xC8, 0xE7, 0xEC, 0xFA, 0xFB, 0xFD}


def require_whole(file: IO[bytes], size: int, stream: Any, packets: Packets) -> None:
    """After all packets have been read. `starts` are FFmpeg's positions."""
    kind = stream.container.format.name.partition(",")[0]
    if kind == "matroska":
        return _check_matroska(file, size, packets)
    if kind == "avi":
        _check_riff(file, size)
    if kind == "mov":
        _check_fragments(file, size, stream, packets)
        _check_tables(file, size, stream, packets)
    if kind in ("mov", "avi") and len(entries := stream.index_entries) > len(packets.starts):
        last = entries[len(entries) - 1]
        if last.pos + last.size > size:
            raise VideoError(CUT_SHORT)
        if sum(entry.size > 0 for entry in entries) > len(packets.starts):
            raise VideoError(DAMAGED)


def _check_riff(file: IO[bytes], size: int) -> None:
    at = 0
    while file.seek(at) < size and (head := file.read(8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        at += 8 + length
        if at > size and length != 2**32 - 1:  # as it is when written to a pipe
            raise VideoError(CUT_SHORT)


def _check_fragments(file: IO[bytes], size: int, stream: Any, packets: Packets) -> None:
    """A fragmented MP4 file has no table of all its packets. Phones append data of their own to the plain kind."""
    is_fragmented, stored = not stream.frames, 0
    for box in boxes(file, 0, size):
        is_fragmented |= box.name == b"moof"
        if is_fragmented and not box.is_whole:
            raise VideoError(CUT_SHORT if box.name.isalnum() else DAMAGED)
        stored += (box.end - box.start) * (box.name == b"mdat")
    # Only the bytes that no track claims show that a fragment's header was passed over.
    entries = (entry for one in stream.container.streams for entry in one.index_entries)
    if is_fragmented and stored - sum(entry.size for entry in entries) >= packets.sizes.min():
        raise VideoError(DAMAGED)


def _check_tables(file: IO[bytes], size: int, stream: Any, packets: Packets) -> None:
    if name := misspelt_box(file, size, stream.id):
        raise VideoError(f"the file is damaged: its '{name}' box cannot be found.")
    starts, firsts = np.unique(packets.starts, return_index=True)  # an edit list may repeat packets
    if (np.diff(starts) < packets.sizes[firsts[:-1]]).any():
        raise VideoError("the file is damaged: its frames overlap.")


def _check_matroska(file: IO[bytes], size: int, packets: Packets) -> None:
    """Follows the elements, whose lengths must fit together. At an even rate, only the ends can have lost packets."""
    at, name, length = 0, 0, 0
    while name != _SEGMENT:
        name, at, length = _element(file, at + length, size)
    end, (first, last) = at + length if length else size, packets.starts[[0, -1]].tolist()
    steps = np.diff(np.sort(packets.ticks))
    is_even = len(steps) > 1 and steps.max() < 1.5 * steps.min()
    file.seek(first)
    track, blocks = file.read(1), 0
    while at < end:
        name, at, length = _element(file, at, size)
        if name in _BLOCKS:
            file.seek(at)
            blocks += file.read(1) == track and length > 4
        elif name not in (_CLUSTER, _BLOCK_GROUP) and name not in _OTHERS:
            raise VideoError(DAMAGED)
        if is_even and at == first:
            at, blocks = _end_of_block(file, last, size), blocks + len(steps)
        elif name not in (_CLUSTER, _BLOCK_GROUP):
            at += length
        advance()
        renew_limit()
    if blocks > len(packets.starts):
        raise VideoError(DAMAGED)


def _end_of_block(file: IO[bytes], start: int, size: int) -> int:
    """From where its contents start."""
    for width in range(1, 9):
        file.seek(start - width - 1)
        name, first = file.read(2)
        if name in _BLOCKS and 9 - first.bit_length() == width:
            return sum(_element(file, start - width - 1, size)[1:])
    raise VideoError(DAMAGED)


def _element(file: IO[bytes], at: int, size: int) -> tuple[int, int, int]:
    """Its ID, where its contents start, and their length. That is 0 if the file does not state it."""
    file.seek(at)
    head = file.read(12).ljust(12, b"\x80")
    middle = 9 - head[0].bit_length()
    if middle > 4 or not head[middle]:
        raise VideoError(DAMAGED)
    width = 9 - head[middle].bit_length()
    unknown = (1 << 7 * width) - 1
    start, length = at + middle + width, (int.from_bytes(head[middle : middle + width]) & unknown) % unknown
    if start + length > size:
        raise VideoError(CUT_SHORT)
    return int.from_bytes(head[:middle]), start, length
