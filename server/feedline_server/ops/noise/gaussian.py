"""noise.gaussian"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, int32, uint64

from feedline_server.data.order.rng import hashed
from feedline_server.graph.context import PerSample
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.ragged import Ragged
from feedline_server.native.compiling import jit
from feedline_server.native.floats import move
from feedline_server.native.primitives import native
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.noise.base import RUN, Noise, through_floats

_ROOT_OF_A_HALF = 0x3F3504F3  # as the bits of a float32


@operator("noise.gaussian")
class GaussianNoise(Noise):
    """Add to each element a draw of its own from a normal distribution. Integers are rounded, and saturate."""

    mean: PerSample = Arg("float", "The mean of the noise.", 0.0, per_sample=True)
    stddev: PerSample = Arg("float", "Its standard deviation.", 1.0, per_sample=True, minimum=0)

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _add_noise(params.placed(inputs[0], out), *through_floats(out.dtype))


@jit(inline="always", error_model="numpy")
def _standard_normal(bits: Any) -> Any:
    """Box and Muller's method. Series replace the libraries' log and sin: they vectorise, and agree on every device."""
    fraction = (float32(int32(bits >> uint64(33))) + float32(0.5)) * float32(2.0**-31)
    # fraction = mantissa * 2**exponent, with the mantissa within a factor of sqrt(2) of 1.
    shifted = int32(np.float32(fraction).view(np.int32) - _ROOT_OF_A_HALF)
    mantissa = np.int32((shifted & 0x7FFFFF) + _ROOT_OF_A_HALF).view(np.float32)
    s = (mantissa - float32(1)) / (mantissa + float32(1))
    q = s * s
    atanh = s * (float32(1) + q * (float32(1 / 3) + q * (float32(1 / 5) + q * (float32(1 / 7) + q * float32(1 / 9)))))
    radius = np.sqrt(float32(-4) * atanh - float32(int32(shifted >> 23)) * float32(1.3862944))
    # From -pi/2 to pi/2, over which the sine takes each value as often as over a whole turn.
    angle = (float32(int32(bits & uint64(0x7FFFFF))) - float32(4194303.5)) * float32(np.pi / 2**23)
    q = angle * angle
    series = float32(-1 / 5040) + q * (float32(1 / 362880) + q * float32(-1 / 39916800))
    return radius * (angle * (float32(1) + q * (float32(-1 / 6) + q * (float32(1 / 120) + q * series))))


@native
def _add_noise(samples: np.ndarray, values: np.ndarray, read: int, write: int, size: int) -> None:
    ends, address = np.empty(2, np.int64), np.int64(values.ctypes.data)
    for sample in samples:
        key, mean, stddev = uint64(sample.key), values.dtype.type(sample.mean), values.dtype.type(sample.stddev)
        for first in range(0, sample.count, RUN):
            count = min(RUN, sample.count - first)
            move(read, ends, address, sample.source + first * size, count)
            for i in range(count):
                values[i] += mean + stddev * _standard_normal(hashed(key, first + i))
            move(write, ends, sample.target + first * size, address, count)
