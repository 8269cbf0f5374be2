"""Outputs that the host stage of an in-process run gives to the caller as they are, so that no kernel copies them."""

import collections
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from feedline._arrays.recycling import Recycler
from feedline._arrays.span import aligned_bytes
from feedline_server.graph.ragged import Extents, Ragged

# JAX copies a host array that is not aligned to this.
_ALIGNMENT = 64
# So much is copied sooner than another thread wakes.
_FEW_BYTES = 1 << 16


class OutputMemory:
    """One consumer's memory for the operators that make its outputs. `batches` may exist at once."""

    def __init__(self, batches: int) -> None:
        # An operator's nth piece has about the same size in every batch.
        self.recyclers = collections.defaultdict[tuple[str, int], Recycler](lambda: Recycler(batches))


class Handover:
    """One batch's part of that memory. Unlike in an arena, each piece lives no longer than its own views."""

    def __init__(self, memory: OutputMemory) -> None:
        self._recyclers = memory.recyclers
        self._pieces: dict[int, np.ndarray] = {}  # by address

    def allocator(self, name: str) -> Callable[[int], np.ndarray]:
        """`Batch.allocate` for the operator whose first output this is."""
        numbers = itertools.count()

        def allocate(nbytes: int) -> np.ndarray:
            piece = self._recyclers[name, next(numbers)].allocate(nbytes)
            self._pieces[piece.ctypes.data] = piece
            return piece

        return allocate

    def outputs(self, values: Sequence[Extents]) -> dict[int, Ragged]:
        """By their positions, those of the batch's outputs that need no destination."""
        found = {}
        for position, value in enumerate(values):
            if not isinstance(value, Ragged) or value.repeated:
                continue
            if value.nbytes <= _FEW_BYTES:
                found[position] = copy = value.on_host(aligned_bytes(value.nbytes))
                copy.data[:] = value.data
            elif self._give_up(value.data):
                found[position] = value
        return found

    def _give_up(self, data: np.ndarray) -> bool:
        """A piece goes to one output, and only if that is most of it, since the caller may keep it for long."""
        address = data.ctypes.data
        for start, piece in self._pieces.items():
            if 0 <= address - start < piece.nbytes <= 2 * data.nbytes and not address % _ALIGNMENT:
                del self._pieces[start]
                return data.flags.writeable
        return False
