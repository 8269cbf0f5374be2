"""The working memory of one consumer's batches: a block for each batch in flight, handed out piece by piece.

Blocks are used again, so a batch pays neither for fresh pages nor for a call to CUDA, and they go with the consumer.
CuPy's pools would do neither: they keep every block, one set for each stream and, if pinned, for each power of two.
"""

import collections
import contextlib
import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from feedline_server.engine.fair_share import FairQueue

# CUDA's allocation alignment, which kernels and frameworks assume of an array's start.
ALIGNMENT = 256
# What an arena may allocate beyond a piece, for the pieces to come.
_MOST_SPARE_BYTES = 64 << 20


@dataclass(eq=False)
class Block:
    """Memory that lasts as long as this object."""

    address: int
    nbytes: int
    owner: object = None


def with_room(nbytes: int) -> int:
    """How much to allocate of memory that will be used again, since ragged batches differ in size."""
    return nbytes + nbytes // 4


def host_block(nbytes: int) -> Block:
    # Mapped rather than taken from the heap, so that it returns to the system.
    try:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes:,} bytes: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return Block(np.frombuffer(memory, np.uint8).ctypes.data, nbytes, memory)


def host_array(owner: object, address: int, nbytes: int) -> np.ndarray:
    """Bytes that keep `owner` alive for as long as any view of them lives."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Arenas:
    """With L the most bytes that a batch has taken, a block has at most 1.25 L, and a batch holds at most 2 L."""

    def __init__(self, make: Callable[[int], Block]) -> None:
        self.make = make
        self.largest = 0
        # An arena may die on any thread at any time, and a deque needs no lock.
        self.idle = collections.deque[Block]()
        # Were an arena a block's only owner, collecting it in a cycle would free the block before it is given back.
        self.lent: set[Block] = set()

    def block(self) -> Block:
        try:
            while (block := self.idle.pop()).nbytes < self.largest:
                del block
        except IndexError:
            return self.make(with_room(self.largest)) if self.largest else Block(0, 0)
        return block


class Workspace(NamedTuple):
    host: Arenas  # what the host stage reads and computes
    tables: Arenas  # copies of what launches upload
    scratch: Arenas  # what kernels work in
    queue: FairQueue | None = None  # its place on the CPU's threads

    @classmethod
    def of(cls, on_host: Callable[[int], Block], for_kernels: Callable[[int], Block]) -> "Workspace":
        return cls(Arenas(on_host), Arenas(on_host), Arenas(for_kernels))

    def trim(self) -> None:
        """Free the blocks that no batch is using."""
        for arenas in (self.host, self.tables, self.scratch):
            arenas.idle.clear()


class Arena:
    """One batch's memory. If its block runs out it adds others, up to twice its need, and later blocks are larger."""

    def __init__(self, source: Arenas) -> None:
        self._source = source
        self._filled: dict[Block, int] = {}  # the bytes taken from each block; the first is from `source`
        self._used = 0
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> int:
        block, start = self.place(nbytes)
        return block.address + start

    def place(self, nbytes: int) -> tuple[Block, int]:
        """Allocates, and returns the block and the offset in it."""
        nbytes += -nbytes % ALIGNMENT if nbytes else ALIGNMENT
        with self._lock:
            source, used = self._source, self._used + nbytes
            if not self._filled:
                source.lent.add(block := source.block())
                self._filled[block] = 0
            for block, start in self._filled.items():
                if start + nbytes <= block.nbytes:
                    break
            else:
                allowed = 2 * used - sum(each.nbytes for each in self._filled)
                block, start = source.make(max(nbytes, min(allowed, nbytes + _MOST_SPARE_BYTES))), 0
            self._filled[block], self._used = start + nbytes, used
            source.largest = max(source.largest, used)
            return block, start

    def array(self, nbytes: int) -> np.ndarray:
        """For host memory."""
        return host_array(self, self.allocate(nbytes), nbytes)

    def __del__(self) -> None:
        if block := next(iter(self._filled), None):
            self._source.lent.discard(block)
            if len(self._filled) == 1:
                self._source.idle.append(block)
