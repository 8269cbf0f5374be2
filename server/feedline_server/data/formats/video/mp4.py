"""What FFmpeg does not say of an MP4 or MOV file's boxes (ISO/IEC 14496-12)."""

from collections.abc import Iterator
from typing import IO, NamedTuple

from feedline_server.data.storage.progress import advance
from feedline_server.graph.hangs import renew_limit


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
    for track in _found(file, 0, size, b"moov", b"trak"):
        for header in _found(file, track.start, track.end, b"tkhd"):
            file.seek(header.start)
            head = file.read(24)
            if int.from_bytes(head[20:] if head[:1] == b"\1" else head[12:16]) == track_id:
                return sum(_edits_in(file, box) for box in _found(file, track.start, track.end, b"edts", b"elst"))
    return 0


def _edits_in(file: IO[bytes], box: Box) -> int:
    file.seek(box.start)
    data = file.read(max(box.end - box.start, 0))
    width = 8 if data[:1] == b"\1" else 4
    return sum(data[at : at + width] != b"\xff" * width for at in range(8 + width, len(data), 2 * width + 4))


def _found(file: IO[bytes], at: int, end: int, name: bytes, *inner: bytes) -> Iterator[Box]:
    for box in boxes(file, at, end):
        if box.name == name and box.is_whole:
            yield from _found(file, box.start, box.end, *inner) if inner else [box]
