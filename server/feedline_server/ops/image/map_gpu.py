"""Carries out a Mapping on a GPU, in one launch for the batch."""

import functools

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.image import mapping
from feedline_server.ops.image.mapping import CHANNEL, SAMPLE, TRIANGLE, MapParams

_THREADS, _ROWS = 256, 8
_MAX_COMPACT = 1 << 30  # elements, with room for the sum of two offsets
_MAX_GROUP = 4
_NAMES = {name: getattr(mapping, name) for name in ["FRAME", "CHANNEL", "NEAREST", "CUBIC", "LANCZOS", "GAUSSIAN"]}


@functools.cache
def map_kernel(
    types: tuple[np.dtype, ...], resample: bool, triangles: bool, normalize: bool, group: int, compact: bool = True
) -> Kernel:
    """The variant for these types and options; map.cu says what each means.

    `compact` is the usual case, which takes far fewer instructions: samples of moderate size, channels last.
    """
    return Kernel.of(
        "image/map.cu",
        "map_images",
        Sample=SAMPLE,
        **dict(zip(("In", "Sampled", "Finished", "Out"), types, strict=True)),
        **_NAMES,
        RESAMPLE=resample,
        ONLY_TRIANGLES=triangles,
        NORMALIZE=normalize,
        GROUP=group,
        Offset=np.dtype(np.int32 if compact else np.int64),
        INTERLEAVED=compact,
        THREADS=_THREADS,
        ROWS=_ROWS,
    )


def map_on_gpu(stream: Stream, params: MapParams, source: DeviceRagged, target: DeviceRagged) -> None:
    samples, tone = params.placed(source, target), params.tone
    channels = max(1, int(samples["source_extents"][:, CHANNEL].max()))
    tones = np.zeros((len(samples), channels, 3), np.float32)
    tones[..., 2] = tone.fill
    if tone.mean is not None:
        tones[..., 0], tones[..., 1] = tone.mean, tone.gain
    interleaved = channels == 1 or (samples["source_strides"][:, CHANNEL] == 1).all()
    kernel = map_kernel(
        (source.dtype, tone.sampled, tone.finished, tone.cast),
        params.resamples,
        bool((samples["filter"] == TRIANGLE).all()),
        tone.mean is not None,
        min(channels, _MAX_GROUP),
        bool(interleaved and max(source.counts.max(), target.counts.max()) <= _MAX_COMPACT),
    )
    frames, depth, height, width, _ = samples["extents"].T
    grid = grid_for(-(-frames * depth * -(-height // _ROWS) * width // _THREADS))
    arguments = [source.pointer, target.pointer, stream.upload(samples), stream.upload(tones), channels]
    stream.launch(kernel, grid, _THREADS, [*arguments, tone.shift, tone.added_channel[0]])
