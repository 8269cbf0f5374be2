"""What FFmpeg does not say of an MP4 or MOV file's boxes (ISO/IEC 14496-12)."""

import operator
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit

_TABLES = b"mdia", b"minf", b"stbl"
_DISPENSABLE = [(b"edts",), (b"edts", b"elst"), (b"mdia", b"mdhd"), (*_TABLES, b"ctts"), (*_TABLES, b"stss")]
_SIMILAR_NAMES = {b"stps", b"stsc", b"stsd", b"stsf", b"stsh", b"stsz", b"stts"}


class Box(NamedTuple):
    name: bytes
    start: int  # of its contents
    end: int
    is_whole: bool


def is_mp4(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(12)[4:8] in (b"ftyp", b"moov")


def boxes(file: IO[bytes], at: int, end: int) -> Iterator[Box]:
    """The one that is not whole is the last."""
    while file.seek(at) < end:
        head = file.read(16)
        length, name = int.from_bytes(head[:4]), head[4:8]
        start, length = (at + 16, int.from_bytes(head[8:])) if length == 1 else (at + 8, length or end - at)
        yield (box := Box(name, start, at + length, name.isalnum() and 8 <= length <= end - at))
        if not box.is_whole:
            return
        at += length
        advance()
        renew_limit()


def is_fragmented(file: IO[bytes], size: int) -> bool:
    return any(box.name == b"moof" for box in boxes(file, 0, size))


def count_edits(file: IO[bytes], size: int, track_id: int) -> int:
    """Those that show a part of the track. Others only delay it."""
    return sum(map(_edits_in, _contents(file, size, track_id, b"edts", b"elst")))


def duration_of(file: IO[bytes], size: int, track_id: int) -> int:
    """In the track's ticks, before any edit. 0 if it is not stated."""
    header = next(_contents(file, size, track_id, b"mdia", b"mdhd"), b"")
    return int.from_bytes(header[24:32] if header[:1] == b"\1" else header[16:20])


def count_offsets(file: IO[bytes], size: int, track_id: int) -> int:
    """The packets for which a table says how long after their decoding they are shown."""
    table = next(_contents(file, size, track_id, *_TABLES, b"ctts"), b"")[8:]
    return int(np.frombuffer(table, ">u4", len(table) // 4)[::2].sum())


def misspelt_box(file: IO[bytes], size: int, track_id: int) -> str | None:
    """One that FFmpeg would do without, since a byte of its name is wrong."""
    for *path, name in _DISPENSABLE:
        for parent in _in_track(file, size, track_id, *path):
            names = {box.name for box in boxes(file, parent.start, parent.end)} - _SIMILAR_NAMES
            if name not in names and any(sum(map(operator.eq, name, other)) == 3 for other in names):
                return name.decode()
    return None


def _contents(file: IO[bytes], size: int, track_id: int, *path: bytes) -> Iterator[bytes]:
    for box in _in_track(file, size, track_id, *path):
        file.seek(box.start)
        yield file.read(max(box.end - box.start, 0))


def _in_track(file: IO[bytes], size: int, track_id: int, *path: bytes) -> Iterator[Box]:
    for track in _found(file, 0, size, b"moov", b"trak"):
        for header in _found(file, track.start, track.end, b"tkhd"):
            file.seek(header.start)
            head = file.read(24)
            if int.from_bytes(head[20:] if head[:1] == b"\1" else head[12:16]) == track_id:
                return _found(file, track.start, track.end, *path) if path else iter([track])
    return iter([])


def _edits_in(data: bytes) -> int:
    width = 8 if data[:1] == b"\1" else 4
    return sum(data[at : at + width] != b"\xff" * width for at in range(8 + width, len(data), 2 * width + 4))


def _found(file: IO[bytes], at: int, end: int, name: bytes, *inner: bytes) -> Iterator[Box]:
    for box in boxes(file, at, end):
        if box.name == name and box.is_whole:
            yield from _found(file, box.start, box.end, *inner) if inner else [box]
