"""Finds where values lie in a Parquet or Arrow file.

pyarrow decodes the values, and each is then looked for in the pages. So no encoding is interpreted here, and a place
is listed only if it holds the very bytes.
"""

from collections.abc import Iterator

import numpy as np

from feedline_server.data.formats.tables import snappy
from feedline_server.data.formats.tables.pages import Page
from feedline_server.data.formats.tables.runs import SNAPPY, Place


class Finder:
    """Is asked for values in their order. `failure` says why one may not be found, and the way out."""

    def __init__(self, pages: Iterator[Page], failure: str, fixed_length: int = 0) -> None:
        self._pages, self.failure = pages, failure
        self._fixed = max(0, fixed_length)
        self._dictionary: dict[memoryview, Place] = {}
        self._page = Page(0, b"", 0, b"", False)
        self._blocks: list[int] = []
        self._cursor = 0

    def find(self, value: bytes) -> Place | None:
        while not (self._dictionary and (place := self._dictionary.get(value))):  # type: ignore[call-overload]
            if (start := self._search(value)) >= 0:
                self._cursor = start + len(value)
                return self._place(start, len(value))
            if not (page := next(self._pages, None)):
                return None
            self._turn_to(page)
        return place

    def _search(self, value: bytes) -> int:
        # As a rule only its length comes first, and a comparison is much faster than a search.
        for start in range(self._cursor, self._cursor + 5):
            if self._page.contents.startswith(value, start):
                return start
        return self._page.contents.find(value, self._cursor)

    def _turn_to(self, page: Page) -> None:
        self._page, self._cursor = page, 0
        if page.codec == SNAPPY:
            self._blocks = snappy.block_starts(np.frombuffer(page.stored, np.uint8), len(page.contents)).tolist()
        if page.is_dictionary:
            # Its values may be asked for again at any time. Each follows its length, unless all have the same.
            view, start = memoryview(page.contents), 0
            while start < len(view):
                length = self._fixed or int.from_bytes(view[start : start + 4], "little")
                start += 0 if self._fixed else 4
                if start + length <= len(view):
                    self._dictionary[view[start : start + length]] = self._place(start, length)
                start += length
            self._cursor = len(view)

    def _place(self, start: int, length: int) -> Place:
        page, blocks = self._page, self._blocks
        if not page.codec or not length:
            return Place(page.offset + (start if length else 0), 0, length, length, 0)
        if page.codec != SNAPPY:
            return Place(page.offset, page.codec, len(page.stored), len(page.contents), start)
        block = snappy.BLOCK if len(blocks) > 2 else len(page.contents)
        first, last = start // block, (start + length - 1) // block + 1
        size = min(last * block, len(page.contents)) - first * block
        return Place(page.offset + blocks[first], SNAPPY, blocks[last] - blocks[first], size, start - first * block)
