"""Numbers in a file's bytes, for native code that reads bytes from anyone and so always checks its indices."""

from typing import Any

from numba import int64

from feedline_server.native.compiling import jitable

checked = jitable(boundscheck=True, error_model="numpy", no_cfunc_wrapper=True)

ID3 = int.from_bytes(b"ID3", "little")


@checked
def little(file: Any, place: int, count: int) -> int:
    """Bytes beyond the file count as 0."""
    value = 0
    for i in range(min(count, len(file) - place)):
        value |= int64(file[place + i]) << 8 * i
    return value


@checked
def big(file: Any, place: int, count: int) -> int:
    value = 0
    for i in range(place, place + count):
        value = value << 8 | (int64(file[i]) if i < len(file) else 0)
    return value


@checked
def after_id3(file: Any, place: int) -> int:
    """Where the ID3v2 tags that start here end, which may be beyond the file."""
    while little(file, place, 3) == ID3:
        size = 0
        for i in range(6, 10):
            size = size << 7 | little(file, place + i, 1) & 0x7F
        has_footer = little(file, place + 5, 1) & 0x10
        place += size + (20 if has_footer else 10)
    return place
