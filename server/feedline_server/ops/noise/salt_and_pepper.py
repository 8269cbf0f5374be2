"""noise.salt_and_pepper. Its kernels move elements as unsigned integers, whatever their type."""

from collections.abc import Sequence

import numpy as np
from numba import uint64

from feedline_server.data.order.rng import hashed
from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.ragged import Extents, Ragged
from feedline_server.native.primitives import copy_bytes, native, pointer
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.noise.base import Noise


@operator("noise.salt_and_pepper")
class SaltAndPepper(Noise):
    """Replace pixels at random by one of two values. For an integer type, those lose their fraction and wrap round."""

    prob: PerSample = Arg("float", "The chance that a pixel is replaced.", 0.05, per_sample=True, minimum=0, maximum=1)
    salt_vs_pepper: PerSample = Arg(
        "float", "The chance that a replaced pixel is salt.", 0.5, per_sample=True, minimum=0, maximum=1
    )
    salt_val: PerSample = Arg("float", "By default the type's largest value, or 1 for floats.", per_sample=True)
    pepper_val: PerSample = Arg("float", "By default the type's smallest value, or -1 for floats.", per_sample=True)
    per_channel: bool = Arg(
        "bool", "Draw for each channel by itself. Channels lie along C or, without a layout, the last axis.", False
    )

    def columns(self, batch: Batch, source: Extents) -> dict[str, np.ndarray]:
        dtype, shapes = source.dtype, source.shapes
        axis = source.layout.find("C") if source.layout else shapes.shape[1] - 1
        channels = plane = np.ones(len(source), np.int64)
        if axis >= 0 and not self.per_channel:
            channels, plane = np.maximum(shapes[:, axis], 1), np.maximum(shapes[:, axis + 1 :].prod(axis=1), 1)

        def bits(argument: PerSample, default: int) -> np.ndarray:
            given = argument.name in self.node.args
            values = truncate(argument.values(batch), dtype) if given else np.full(len(source), default, dtype)
            return values.view(_unsigned(dtype)).astype(np.int64)

        least, greatest = (-1, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # A draw is an integer of 53 bits.
        replaced = self.prob.values(batch) * 2**53
        return {
            "channels": channels,
            "plane": plane,  # the elements from one channel to the next
            "salt": bits(self.salt_val, greatest),
            "pepper": bits(self.pepper_val, least),
            "salt_below": (replaced * self.salt_vs_pepper.values(batch)).astype(np.int64),
            "replace_below": replaced.astype(np.int64),
        }

    def kernel_types(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"Element": _unsigned(dtype)}

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _sprinkle(params.placed(inputs[0], out), np.empty(0, _unsigned(out.dtype)))


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


@native
def _sprinkle(samples: np.ndarray, element: np.ndarray) -> None:
    """`element` only gives the type."""
    for sample in samples:
        copy_bytes(sample.target, sample.source, sample.count * element.itemsize)
        target, key = pointer(sample.target, element), uint64(sample.key)
        channels, plane = sample.channels, sample.plane
        salt_below, replace_below = sample.salt_below, sample.replace_below
        for pixel in range(sample.count // channels):
            draw = np.int64(hashed(key, pixel) >> uint64(11))
            if draw < replace_below:
                first = pixel + pixel // plane * plane * (channels - 1)
                for channel in range(channels):
                    target[first + channel * plane] = sample.salt if draw < salt_below else sample.pepper
