"""The memory that one call works in, and its part of the budgets. docs/guides/inference.md has the sums.

Buffers outlast their call for a while, since fresh pages are slow, and freeing CUDA's stalls all that share the GPU.
Nothing that a call left in them is ever sent to another.
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from feedline._core.error_codes import BusyError
from feedline.errors import LimitError
from feedline_server.engine.core import Engine
from feedline_server.engine.memory.arenas import Block, host_array
from feedline_server.worker.memory.budget import Account, Budget

# The call's thread, and gRPC's buffers.
_CALL_BYTES = 1 << 20
# A chunk of 4 MiB may be in Python and again in gRPC, while the next is made.
_MOST_CHUNK_BYTES = 16 << 20
# Buffers count as the largest of each part that they have held, so large ones could get a call refused that would fit.
_LARGEST_SHARE_KEPT = 1 / 16
_MOST_IDLE = 8


class Needs(NamedTuple):
    """One call's bytes."""

    inputs: int = 0
    host: int = 0  # all that the host stage can take
    kernels: int = 0
    outputs: int = 0


class Buffer:
    """Bytes that are used again, for as long as they suffice."""

    def __init__(self, make: Callable[[int], Block]) -> None:
        self._make = make
        self._block: Block | None = None

    def room_for(self, nbytes: int) -> np.ndarray:
        if not self._block or self._block.nbytes < nbytes:
            self._block = None
            self._block = self._make(_with_room(nbytes))
        return host_array(self._block, self._block.address, nbytes)


class CallBuffers:
    """`budgets` are the host's and the GPU's. Call `reserve` before using any of the memory."""

    def __init__(self, engine: Engine, budgets: tuple[Budget, Budget]) -> None:
        self.workspace = engine.workspace()._replace(queue=None)
        self.inputs, self.outputs = Buffer(self.workspace.host.make), Buffer(self.workspace.host.make)
        self._on_gpu = engine.gpu is not None
        self._accounts = [(budget, Account()) for budget in budgets]
        self._paid = Needs()

    @property
    def is_small(self) -> bool:
        return all(account.minimum <= budget.limit * _LARGEST_SHARE_KEPT for budget, account in self._accounts)

    def reserve(self, needs: Needs) -> None:
        """Raises LimitError if the call can never fit, and BusyError if others are in its way."""
        needs = Needs(*map(max, self._paid, needs))
        for (budget, account), minimum in zip(self._accounts, self._cost(needs), strict=True):
            try:
                if minimum > account.minimum:
                    budget.require(account, minimum, "this call", newcomer=True)
            except LimitError as error:
                raise (BusyError if minimum <= budget.limit else LimitError)(*error.args) from None
        self._paid = needs

    def close(self) -> None:
        self.workspace.trim()
        del self.inputs, self.outputs
        for budget, account in self._accounts:
            budget.close(account)

    def _cost(self, needs: Needs) -> tuple[int, int]:
        chunks = min(4 * max(needs.inputs, needs.outputs), _MOST_CHUNK_BYTES)
        host = _CALL_BYTES + chunks + _with_room(needs.inputs) + needs.host + _with_room(needs.outputs)
        return (host, 2 * needs.kernels) if self._on_gpu else (host + needs.kernels, 0)


class CallBufferPool:
    def __init__(self, engine: Engine, budgets: tuple[Budget, Budget]) -> None:
        self._engine = engine
        self._budgets = budgets
        self._idle = collections.deque[tuple[float, CallBuffers]]()  # oldest first
        self._lock = threading.Lock()
        for budget in budgets:
            budget.reclaimers.insert(0, self.drop_oldest)

    @contextlib.contextmanager
    def using(self) -> Iterator[CallBuffers]:
        with self._lock:
            buffers = self._idle.pop()[1] if self._idle else CallBuffers(self._engine, self._budgets)
        try:
            yield buffers
        except BaseException:
            buffers.close()
            raise
        with self._lock:
            if buffers.is_small and len(self._idle) < _MOST_IDLE:
                self._idle.append((time.monotonic(), buffers))
                return
        buffers.close()

    def drop_older(self, moment: float) -> None:
        while self.drop_oldest(moment):
            pass

    def drop_oldest(self, idle_before: float = math.inf) -> bool:
        """Whether there were idle buffers to drop."""
        with self._lock:
            if not self._idle or self._idle[0][0] >= idle_before:
                return False
            buffers = self._idle.popleft()[1]
        buffers.close()
        return True


def _with_room(nbytes: int) -> int:
    """Ragged batches differ in size."""
    return nbytes + nbytes // 4 + 1
