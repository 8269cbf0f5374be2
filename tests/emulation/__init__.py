"""Stand-ins for CuPy and the CUDA driver, which run the real kernels and the real launch code on the host.

docs/internals/development.md says what they catch, and what they cannot. These variables change the emulated GPU:

    EMULATED_GPU               its name, from which its UUID is made
    EMULATED_GPU_FREE          the bytes that can be allocated
    EMULATED_GPU_ARCHITECTURE  what NVRTC compiles for, such as sm_75
    EMULATED_GPU_UNCHECKED     if not empty, kernels run about four times as fast, and their accesses are not checked
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import cuda.bindings

from feedline._arrays.cuda_driver import cuda_device
from tests.emulation import fake_cupy, fake_driver, streams


@contextlib.contextmanager
def installed():
    real_cupy, sys.modules["cupy"] = sys.modules.get("cupy"), fake_cupy
    cuda_device.cache_clear()
    try:
        with mock.patch.object(cuda.bindings, "driver", fake_driver, create=True):
            yield fake_cupy
            streams.default.run_all()  # so that a fault in what was left queued is not blamed on a later test
    finally:
        cuda_device.cache_clear()
        del sys.modules["cupy"]
        if real_cupy:
            sys.modules["cupy"] = real_cupy


@contextlib.contextmanager
def emulated_gpu():
    """For a test's own process. The self-test is left out, since the test's patches and spies would see it."""
    with installed() as cupy, mock.patch("feedline_server.engine.self_test.require_sound"):
        yield cupy


def environment(base=os.environ):
    """Variables under which every Python process has the emulated GPU."""
    folders = Path(__file__).with_name("site"), base.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
