"""NVRTC needs no GPU. The emulation also passes it every variant that a test runs."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from feedline._core.schema import ENUMS
from feedline_server.cli.doctor.kernels import FAMILIES
from feedline_server.engine.device import COMPILE_OPTIONS, GpuStream
from feedline_server.ops.decoders.jpeg.gpu.launch import kernels_for
from feedline_server.ops.image.map_gpu import map_kernel
from feedline_server.ops.video.pixels import convert_kernel
from tests.emulation import emulated_gpu
from tests.emulation.compilers import compile_for_gpu
from tests.support import ROOT, compute, noise

TYPES = [np.dtype(name) for name in ENUMS["dtype"]]
U8, F16, F32 = map(np.dtype, ("uint8", "float16", "float32"))
FLAGS = [False, True]


def assert_compiles(kernel, architecture="sm_90"):
    assert kernel.name.encode() in compile_for_gpu(kernel.source(), COMPILE_OPTIONS, architecture)


@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_every_set_of_map_options(group):
    for resample, triangles, normalize in itertools.product(FLAGS, repeat=3):
        assert_compiles(map_kernel((U8, U8, F16, F16), resample, triangles, normalize, group))
    assert_compiles(map_kernel((U8, U8, F16, F16), True, True, True, group, compact=False))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_map_with_every_type_in_every_role(dtype):
    assert_compiles(map_kernel((dtype, dtype, dtype, dtype), False, False, True, 3))
    assert_compiles(map_kernel((dtype, F32, dtype, F16), True, False, False, 3))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_100", "sm_120"])
def test_the_recipe_on_other_architectures(architecture):
    for kernel in (
        *kernels_for("rgb", U8),
        convert_kernel(U8, False),
        convert_kernel(F32, True),
        map_kernel((U8, U8, F16, F16), True, True, True, 3),
    ):
        assert_compiles(kernel, architecture)


@pytest.mark.slow
def test_every_kernel_of_the_tensor_operators_on_the_oldest_and_the_newest_gpus():
    """They are taken from `feedline doctor`, so this also shows that it leaves none out."""

    def graph(x):
        return tuple(output for family in FAMILIES.values() if not family.files for output in family.graph(x))

    with emulated_gpu(), mock.patch.object(GpuStream, "launch") as launch:
        compute("emulated", graph, noise([(40, 40, 3)]), layout="HWC", prefetch_queue_depth=1)
    kernels = {call.args[0] for call in launch.call_args_list}
    assert len({kernel.name for kernel in kernels}) == 32  # one or two for each operator
    assert {kernel.file.name for kernel in (*kernels, *kernels_for("rgb", U8), convert_kernel(U8, False))} == {
        path.name for path in (ROOT / "server").rglob("*.cu")
    }
    for kernel, architecture in itertools.product(kernels, ["sm_75", "sm_120"]):
        assert_compiles(kernel, architecture)


def test_a_broken_kernel_is_reported():
    with pytest.raises(RuntimeError, match="undefined"):
        compile_for_gpu('extern "C" __global__ void k() { nothing(); }', COMPILE_OPTIONS)


def test_resizing_uses_no_double_precision():
    """An L4 or a T4 has a 32nd or a 64th of its float32 rate for that, and for conversions from 64 bits."""
    for triangles, compact in itertools.product(FLAGS, repeat=2):
        kernel = map_kernel((U8, U8, F16, F16), True, triangles, True, 3, compact)
        code = compile_for_gpu(kernel.source(), COMPILE_OPTIONS, "compute_75").decode()
        assert "fma.rn.ftz.f32" in code and not re.search(r"\.f64|\.f32\.[su]64", code)
