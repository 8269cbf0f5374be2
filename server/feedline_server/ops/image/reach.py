"""Which part of its source a Mapping reads, so that whatever makes that source can leave out the rest.

The source's layout is FHWC. Bounds have a row for each sample, and columns for H and W.
"""

from dataclasses import replace

import numpy as np

from feedline_server.graph.kernel import copied
from feedline_server.ops.image.mapping import CHANNEL, FRAME, HEIGHT, MapParams

# A filter's taps from the first to the last, in spreads. At an edge all lie to one side. Lanczos has the most.
_WIDEST_FILTER = 6


def reach(params: MapParams, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first pixel of a box that has all those that are read, and the one beyond its last. No box is empty."""
    samples = params.samples
    shown = np.stack([samples["valid_begin"], samples["valid_end"] - 1])
    ends = (samples["start"] + samples["direction"] * shown)[..., 1:]
    last = samples["source_extents"][:, HEIGHT:CHANNEL] - 1
    if params.resamples:
        centres = np.clip(samples["origin"][:, 1:] + ends * samples["step"][:, 1:], 0, last)
        margin = _WIDEST_FILTER * samples["spread"][:, 1:] + 2
        ends = np.stack([centres.min(axis=0) - margin, centres.max(axis=0) + margin])
    origin, direction = _view(params, shapes)
    ends = np.clip(origin + direction * np.clip(ends, 0, last).astype(np.int64), 0, shapes[:, 1:3] - 1)
    return ends.min(axis=0), ends.max(axis=0) + 1


def within(params: MapParams, shapes: np.ndarray, low: np.ndarray, high: np.ndarray) -> MapParams:
    """The same Mapping, of a source that has only these boxes."""
    samples, (origin, direction) = copied(params.samples), _view(params, shapes)
    (height, width), channels = (high - low).T, shapes[:, 3]
    strides = np.stack([width * channels, channels], axis=1)
    samples["source_offset"] = ((origin - low) * strides).sum(axis=1)
    samples["source_strides"][:, FRAME] = height * width * channels
    samples["source_strides"][:, HEIGHT:CHANNEL] = direction * strides
    return replace(params, samples=samples)


def _view(params: MapParams, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixel at which the Mapping's view of the source starts, and the direction in which it goes on."""
    origin = np.stack(np.divmod(params.samples["source_offset"] // shapes[:, 3], shapes[:, 2]), axis=1)
    return origin, np.sign(params.samples["source_strides"][:, HEIGHT:CHANNEL])
