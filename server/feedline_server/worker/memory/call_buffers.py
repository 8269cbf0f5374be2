"""The memory that one call works in, and its part of the budgets.

Buffers outlast their call for a while, since fresh pages are slow, and freeing CUDA's stalls all that share the GPU.
Nothing that a call left in them is ever sent to another.
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from feedline._core.error_codes import BusyError
from feedline.errors import LimitError
from feedline_server.engine.core import Engine
from feedline_server.engine.memory.arenas import Block, Workspace, host_array, with_room
from feedline_server.worker.memory.budget import Budget
from feedline_server.worker.memory.cost import BatchSizes, CostModel
from feedline_server.worker.memory.reservation import Reservation

# Buffers count as the largest of each part that they have held, so large ones could get a call refused that would fit.
_LARGEST_SHARE_KEPT = 1 / 16
_MOST_IDLE = 8


class Buffer:
    """Bytes that are used again, for as long as they suffice."""

    def __init__(self, make: Callable[[int], Block]) -> None:
        self._make = make
        self._block: Block | None = None

    def room_for(self, nbytes: int) -> np.ndarray:
        if not self._block or self._block.nbytes < nbytes:
            self._block = None
            self._block = self._make(with_room(nbytes) or 1)
        return host_array(self._block, self._block.address, nbytes)


class CallBuffers:
    """Call `reserve` before using any of the memory."""

    def __init__(self, workspace: Workspace, memory: Reservation) -> None:
        self.workspace = workspace._replace(queue=None)
        self.inputs, self.outputs = Buffer(workspace.host.make), Buffer(workspace.host.make)
        self.memory = memory

    def reserve(self, sizes: BatchSizes) -> None:
        """Raises LimitError if the call can never fit, and BusyError if others are in its way."""
        try:
            if not self.memory.covers(sizes):
                self.memory.require(sizes, newcomer=True)
        except LimitError as error:
            raise (BusyError if self.memory.is_within(1, sizes) else LimitError)(*error.args) from None

    def close(self) -> None:
        self.workspace.trim()
        del self.inputs, self.outputs
        self.memory.close()


class CallBufferPool:
    def __init__(self, engine: Engine, budgets: tuple[Budget, Budget], model: CostModel) -> None:
        self._engine = engine
        self._budgets = budgets
        self._model = model
        self._idle = collections.deque[tuple[float, CallBuffers]]()  # oldest first
        self._lock = threading.Lock()
        for budget in budgets:
            budget.reclaimers.insert(0, self.drop_oldest)

    @contextlib.contextmanager
    def using(self) -> Iterator[CallBuffers]:
        with self._lock:
            buffers = self._idle.pop()[1] if self._idle else None
        buffers = buffers or CallBuffers(self._engine.workspace(), Reservation(self._budgets, self._model, "this call"))
        try:
            yield buffers
        except BaseException:
            buffers.close()
            raise
        with self._lock:
            if buffers.memory.is_within(_LARGEST_SHARE_KEPT, BatchSizes()) and len(self._idle) < _MOST_IDLE:
                self._idle.append((time.monotonic(), buffers))
                return
        buffers.close()

    def drop_oldest(self, idle_before: float = math.inf) -> bool:
        """Whether there were idle buffers to drop."""
        with self._lock:
            if not self._idle or self._idle[0][0] >= idle_before:
                return False
            buffers = self._idle.popleft()[1]
        buffers.close()
        return True
