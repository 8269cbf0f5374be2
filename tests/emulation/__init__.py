"""Stand-ins for CuPy and the CUDA driver, which run the real kernels and the real launch code on the host.

Kernels are compiled with g++, and with NVRTC to prove that they can be. Queued work runs only when something
waits for it, fresh memory holds garbage and freed memory is unmapped, so a missing wait or an early free fails.
This proves logic. It says nothing about speed, or about races between the threads of a kernel.
"""

import contextlib
import sys
from unittest import mock

import cuda.bindings

from feedline._cuda import cuda_device
from tests.emulation import fake_cupy, fake_driver


@contextlib.contextmanager
def emulated_gpu():
    real_cupy, sys.modules["cupy"] = sys.modules.get("cupy"), fake_cupy
    cuda_device.cache_clear()
    try:
        with mock.patch.object(cuda.bindings, "driver", fake_driver):
            yield fake_cupy
    finally:
        cuda_device.cache_clear()
        del sys.modules["cupy"]
        if real_cupy:
            sys.modules["cupy"] = real_cupy
