"""Planted faults, each of which the emulation must catch, beside the sound kernel that it was made from."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from feedline import fn
from feedline.errors import DeviceError
from feedline_server.engine.device import Gpu
from feedline_server.graph.kernel import Kernel
from tests.emulation import emulated_gpu
from tests.support import ROOT, apply, noise

# Each block reverses its 64 values, and all count the odd ones.
SOUND = """
extern "C" __global__ void reverse(int* data) {
  __shared__ int tile[64], odd;
  int* own = data + blockIdx.x * 64;
  if (threadIdx.x == 0) odd = 0;
  __syncthreads(); /* cleared */
  tile[threadIdx.x] = own[threadIdx.x];
  atomicAdd(&odd, own[threadIdx.x] % 2);
  __syncthreads(); /* filled */
  own[threadIdx.x] = tile[63 - threadIdx.x];
  if (threadIdx.x == 63) atomicAdd(data + 128, odd);
}"""
VALUES = np.array([*range(128), 0], np.int32)


@pytest.fixture
def run(tmp_path):
    """Gives a function that runs a kernel on a copy of some values, and returns them."""

    def run(source, values, before_waiting=lambda result: None):
        (file := tmp_path / "kernel.cu").write_text(source)
        gpu, result = Gpu(0), np.zeros_like(values)
        stream, data = gpu.stream(), gpu.block(values.nbytes)
        stream.copy(data.address, values, values.nbytes)
        stream.launch(Kernel.of(file, "reverse"), (2,), 64, [data.address])
        stream.copy(result, data.address, result.nbytes)
        before_waiting(result)
        stream.wait()
        return result

    with emulated_gpu():
        yield run


def test_a_sound_kernel_runs_and_no_sooner_than_it_is_waited_for(run):
    early = []
    result = run(SOUND, VALUES, lambda result: early.append(result.any()))
    assert early == [False]
    assert result.tolist() == [*range(63, -1, -1), *range(127, 63, -1), 64]


@pytest.mark.parametrize(
    ("sound", "planted", "words"),
    [
        ("__syncthreads(); /* cleared */", "", r"race between the threads.*atomicAdd\(&odd"),
        ("__syncthreads(); /* filled */", "", r"unwritten shared memory.*tile\[63 - threadIdx.x\]"),
        (
            "if (threadIdx.x == 63) atomicAdd",
            "tile[threadIdx.x] = 0; if (odd < 0) atomicAdd",
            "race between the threads",
        ),
        ("atomicAdd(&odd, own[threadIdx.x] % 2)", "odd += 1", r"race between the threads.*odd \+="),
        ("atomicAdd(data + 128, odd)", "data[128] += odd", r"race between blocks.*data\[128\]"),
        ("threadIdx.x == 0", "threadIdx.x + blockIdx.x == 0", "unwritten shared memory"),
        ("data + 128", "data + 129", "outside the device's memory"),
        ("= own[threadIdx.x]", "= own[int(threadIdx.x) - 1]", "outside the device's memory"),
        ("data + blockIdx.x * 64", "(int*)((char*)data + 2) + blockIdx.x * 64", "misaligned"),
        ("__syncthreads(); /* filled */", "if (threadIdx.x) __syncthreads();\nelse __syncthreads();", "divergent"),
    ],
)
def test_a_planted_fault_is_named_with_its_line(run, sound, planted, words):
    assert sound in SOUND
    with pytest.raises(DeviceError, match=f"(?s){words}"):
        run(SOUND.replace(sound, planted), VALUES)
    assert run(SOUND, VALUES)[-1] == 64


def test_a_barrier_that_is_taken_out_of_an_operator_is_missed(monkeypatch):
    source = Kernel.source
    monkeypatch.setattr(Kernel, "source", lambda kernel: source(kernel).replace("__syncthreads();", "", 1))
    with emulated_gpu(), pytest.raises(DeviceError, match=r"a race|unwritten shared memory"):
        apply("emulated", fn.equalize, noise([(40, 40, 3)]))


def test_a_kernel_cannot_reach_host_memory(run):
    source = 'extern "C" __global__ void reverse(const int** data) { if (**data) *data = nullptr; }'
    with pytest.raises(DeviceError, match="outside the device's memory"):
        run(source, np.array([VALUES.ctypes.data]))


def test_subnormal_floats_are_flushed_in_kernels_alone(run):
    source = 'extern "C" __global__ void reverse(float* data) { data[blockIdx.x * 64 + threadIdx.x] *= 0.25f; }'
    values = np.full(128, np.finfo(np.float32).tiny * 2)
    assert not run(source, values).any() and (values * 0.25).all()


def test_nvrtc_must_accept_what_gxx_does(run):
    with pytest.raises(DeviceError, match="NVRTC"):
        run(SOUND.replace("% 2", "% 2 + 0 * M_PI"), VALUES)


def test_the_host_cannot_read_the_devices_memory():
    program = """
import ctypes, resource, numpy as np
from tests.emulation import emulated_gpu
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with emulated_gpu() as cupy:
    array = cupy.asarray(np.arange(3))
    print(array.get(), flush=True)
    ctypes.string_at(array.data.ptr, 1)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("[0 1 2]\n", -signal.SIGSEGV)
