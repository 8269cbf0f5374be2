"""What operators have worked out about samples, kept so that a later visit is quicker. It never changes a result.

A full memo keeps what it has and takes no more. Under any policy that replaces the oldest, a shuffled data set that
does not fit would lose most notes just before they are wanted.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable

# Mapped rather than taken from the heap, so that they return to the system.
PAGE_BYTES = 1 << 20
# What a note's key and place take on the heap. A page leaves that much of its end untouched.
_INDEX_BYTES = 256


class Page:
    def __init__(self, nbytes: int) -> None:
        self.memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        self.keys: list[bytes] = []

    def has_room_for(self, note: bytes) -> bool:
        return self.memory.tell() + len(note) + (len(self.keys) + 1) * _INDEX_BYTES <= PAGE_BYTES


# Returns what its second argument makes of so many bytes, or None if they cannot be spared.
Lend = Callable[[int, Callable[[int], Page]], Page | None]


class MemoSpace:
    """The memory that a process's memos share. Once it is full, those that want more get equal parts."""

    def __init__(self, capacity: int, lend: Lend = lambda nbytes, make: make(nbytes)) -> None:
        self.capacity = capacity
        self.lock = threading.Lock()
        self._lend = lend
        self._memos = weakref.WeakSet[Memo]()

    def memo(self) -> "Memo":
        """Its pages go when it does."""
        with self.lock:
            self._memos.add(memo := Memo(self))
            return memo

    def give_back(self) -> bool:
        """Free one page. Returns whether there was one."""
        with self.lock:
            return self._shrink_largest(0)

    def page_for(self, memo: "Memo") -> Page | None:
        """Needs the lock."""
        is_full = PAGE_BYTES * (1 + sum(len(each.pages) for each in self._memos)) > self.capacity
        if is_full and not self._shrink_largest(len(memo.pages) + 1):
            return None
        with contextlib.suppress(OSError):  # every batch can do without
            return self._lend(PAGE_BYTES, Page)
        return None

    def _shrink_largest(self, if_above: int) -> bool:
        largest = max(self._memos, key=lambda memo: len(memo.pages), default=None)
        if largest is None or len(largest.pages) <= if_above:
            return False
        largest.drop_page()
        return True


class Memo:
    """One pipeline's notes, for any thread. A key must stand for all that its note depends on."""

    def __init__(self, space: MemoSpace) -> None:
        self.pages: list[Page] = []
        self._space = space
        self._places: dict[bytes, int] = {}  # a page's number, a start and a length, as digits in base PAGE_BYTES

    def __len__(self) -> int:
        return len(self._places)

    def recall(self, keys: list[bytes]) -> list[bytes | None]:
        with self._space.lock:
            return [None if place is None else self._read(place) for place in map(self._places.get, keys)]

    def keep(self, notes: dict[bytes, bytes]) -> None:
        """As many as there is room for."""
        with self._space.lock:
            for key, note in notes.items():
                if key in self._places or len(note) + _INDEX_BYTES > PAGE_BYTES:
                    continue
                if not (self.pages and self.pages[-1].has_room_for(note)):
                    if not (page := self._space.page_for(self)):
                        return
                    self.pages.append(page)
                page = self.pages[-1]
                self._places[key] = ((len(self.pages) - 1) * PAGE_BYTES + page.memory.tell()) * PAGE_BYTES + len(note)
                page.keys.append(key)
                page.memory.write(note)

    def clear(self) -> None:
        with self._space.lock:
            self.pages, self._places = [], {}

    def drop_page(self) -> None:
        """Needs the lock."""
        for key in self.pages.pop().keys:
            del self._places[key]
        # A dict never shrinks by itself. Copying at each halving keeps the cost for each note constant.
        if len(self.pages).bit_count() <= 1:
            self._places = dict(self._places)

    def _read(self, place: int) -> bytes:
        place, length = divmod(place, PAGE_BYTES)
        page, start = divmod(place, PAGE_BYTES)
        return self.pages[page].memory[start : start + length]
