"""noise.shot"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import uint64

from feedline_server.data.order.rng import hashed
from feedline_server.graph.context import PerSample
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.ragged import Ragged
from feedline_server.native.floats import move
from feedline_server.native.primitives import copy_bytes, inner, native
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.noise.base import RUN, Noise, through_floats

# The rejection method holds from this rate on.
_LARGE_RATE = 10
# From here on the noise is a millionth of a millionth of the rate, and float64 can no longer shape it.
_NOISELESS_RATE = 1e24
# Either method ends sooner, but for a chance below 1e-30.
_MOST_TURNS = 100


@operator("noise.shot")
class ShotNoise(Noise):
    """Replace each element `x` by `factor` times a draw from a Poisson distribution with the mean `max(0, x / factor)`.

    This is the noise of a sensor that counts photons. Integers are rounded, and saturate.
    """

    factor: PerSample = Arg(
        "float", "What one photon adds. Larger is noisier, and 0 changes nothing.", 20.0, per_sample=True
    )

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _count_photons(params.placed(inputs[0], out), *through_floats(out.dtype))


@inner
def _fraction(bits: Any) -> float:
    return np.int64(bits >> uint64(11)) * 2.0**-53


@inner
def _log_chance(count: float, rate: float) -> float:
    if count < _LARGE_RATE:
        return count * math.log(rate) - rate - math.lgamma(count + 1)
    # By Stirling's series, in an order in which huge terms do not have to cancel.
    excess, square = count - rate, count * count
    rest = (1 / 12 - (1 / 360 - 1 / 1260 / square) / square) / count
    return excess - count * math.log1p(excess / rate) - 0.5 * math.log(2 * math.pi * count) - rest


@inner
def _poisson(bits: Any, rate: float) -> float:
    if not rate > 0:
        return 0.0
    if rate >= _NOISELESS_RATE:
        return rate
    if rate < _LARGE_RATE:
        count, chance, rest = 0.0, math.exp(-rate), _fraction(bits)
        while rest >= chance and count < _MOST_TURNS:
            count, rest = count + 1, rest - chance
            chance *= rate / count
        return count
    # Transformed rejection with a squeeze (Hörmann, 1993), in the paper's letters.
    b = 0.931 + 2.53 * math.sqrt(rate)
    a, squeeze = -0.059 + 0.02483 * b, 0.9277 - 3.6224 / (b - 2)
    for turn in range(_MOST_TURNS):
        u, v = _fraction(hashed(bits, 2 * turn)) - 0.5, _fraction(hashed(bits, 2 * turn + 1))
        us = 0.5 - abs(u)
        count = np.floor((2 * a / us + b) * u + rate + 0.43)
        if us >= 0.07 and v <= squeeze:
            return count
        if count < 0 or (us < 0.013 and v > us):
            continue
        if math.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b)) <= _log_chance(count, rate):
            return count
    return np.floor(rate)


@native
def _count_photons(samples: np.ndarray, values: np.ndarray, read: int, write: int, size: int) -> None:
    ends, address = np.empty(2, np.int64), np.int64(values.ctypes.data)
    for sample in samples:
        key, factor = uint64(sample.key), sample.factor
        if factor == 0:
            copy_bytes(sample.target, sample.source, sample.count * size)
            continue
        for first in range(0, sample.count, RUN):
            count = min(RUN, sample.count - first)
            move(read, ends, address, sample.source + first * size, count)
            for i in range(count):
                values[i] = _poisson(hashed(key, first + i), values[i] / factor) * factor
            move(write, ends, sample.target + first * size, address, count)
