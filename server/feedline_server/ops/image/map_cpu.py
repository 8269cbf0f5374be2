"""Carries out a Mapping on the CPU.

8-bit values, the usual case, go through one native call for a run of samples, and a lookup table does
all their arithmetic and conversions. Other types are finished by NumPy, a sample at a time.
"""

import math

import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.ops.common.convert import convert
from feedline_server.ops.image import map_loops
from feedline_server.ops.image.mapping import CHANNEL, FRAME, SPATIAL, MapParams


def map_on_cpu(params: MapParams, source: Ragged, target: Ragged) -> None:
    samples, tone = params.placed(source, target), params.tone
    if tone.sampled == np.uint8:
        lookups = tone.lookup[params.first_row :] if len(tone.lookup) > 1 else tone.lookup
        loop = map_loops.resample_bytes if params.resamples else map_loops.gather_bytes
        loop(source.data, samples, lookups, target.data.view(lookups.dtype))
        return
    for row, sample in enumerate(samples):
        if not sample["extents"].all():
            continue
        out = _view(target.data, sample["target_offset"], sample["extents"], sample["target_strides"])
        channels, begin, end = sample["source_extents"][CHANNEL], sample["valid_begin"], sample["valid_end"]
        valid = (sample["extents"][FRAME], *(end - begin), channels)
        if valid != out.shape:
            out[..., :channels] = tone.converted(tone.fill)
            out[..., channels:] = tone.converted(tone.added_channel)
        if not all(valid):
            continue
        if params.resamples:
            values = map_loops.resample(source.data, samples, row, np.dtype(np.float32))
            values = convert(values[: math.prod(valid[:3]), : valid[3] * channels].reshape(valid), tone.sampled)
        else:
            strides = sample["source_strides"].copy()
            offset = sample["source_offset"] + (sample["start"] + sample["direction"] * begin) @ strides[SPATIAL]
            strides[SPATIAL] *= sample["direction"]
            values = _view(source.data, offset, valid, strides)
        out[:, *map(slice, begin, end), :channels] = tone.apply(values, params.first_row + row)


def _view(data: np.ndarray, offset: int, shape: np.ndarray | tuple[int, ...], strides: np.ndarray) -> np.ndarray:
    return np.ndarray(tuple(shape), data.dtype, data, offset * data.itemsize, tuple(strides * data.itemsize))
