"""The nested boxes that AVIF and JPEG 2000 files consist of."""

from collections.abc import Iterator

# Before the boxes within these, there are this many bytes of fields.
_FIELDS = {b"meta": 4, b"stsd": 8, b"av01": 78}


def find_boxes(data: memoryview, path: bytes) -> Iterator[memoryview]:
    """The contents of each box at a path such as b"jp2h/colr"."""
    name, _, rest = path.partition(b"/")
    at = 0
    while at + 8 <= len(data):
        size, start = int.from_bytes(data[at : at + 4]) or len(data) - at, at + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8]), start + 8
        if at + size < start:
            return
        if data[at + 4 : at + 8] == name:
            contents = data[start + _FIELDS.get(name, 0) : at + size]
            yield from find_boxes(contents, rest) if rest else [contents]
        at += size
