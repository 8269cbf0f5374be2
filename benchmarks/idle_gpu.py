"""A GPU that does nothing, so that the host's side of a GPU worker can be measured anywhere."""

import contextlib
import sys
from typing import Any
from unittest import mock

from feedline_server.engine import device
from feedline_server.engine.memory.arenas import Block, host_block


class Idle(contextlib.nullcontext):
    """Stands in for any object or function of CUDA's, and does nothing."""

    def __getattr__(self, name: str) -> "Idle":
        setattr(self, name, self)
        return self

    def __call__(self, *args: object, **options: object) -> "Idle":
        return self


def idle_gpu() -> device.Gpu:
    cupy: Any = Idle()
    blocks: dict[int, Block] = {}

    def allocate(nbytes: int, flags: int = 0) -> int:
        block = host_block(nbytes)
        blocks[block.address] = block
        return block.address

    cupy.getDeviceProperties = lambda ordinal: {"name": b"none", "totalGlobalMem": 80 << 30}
    cupy.get_elapsed_time = lambda start, end: 0.0
    cupy.malloc = cupy.hostAlloc = allocate
    cupy.free = cupy.freeHost = blocks.pop
    with mock.patch.dict(sys.modules, cupy=cupy), mock.patch.object(device, "cuda_device", Idle()):
        return device.Gpu(0)
