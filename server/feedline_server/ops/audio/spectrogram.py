"""spectrogram"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.audio.fourier import Transform, transform_frames
from feedline_server.ops.audio.signals import mono_lengths
from feedline_server.ops.common import borders
from feedline_server.ops.common.axes import dense_strides, require_type
from feedline_server.ops.common.groups import THREADS
from feedline_server.ops.common.pieces import Pieces

_LONGEST = 1 << 22
# Two buffers of so many points take 36 KiB of a block's 48 KiB of shared memory.
_SHARED_POINTS = 2304
_MOST_FRAMES = 32
# Blocks whose buffers are too large for shared memory each need scratch memory, so there are only about so many.
_SCRATCH_BLOCKS = 256

# The table, the kernel, its grid, and its scratch memory in bytes.
_Launch = tuple[Pieces, Kernel, tuple[int, int], int]


@operator("spectrogram")
class Spectrogram(KernelOperator):
    """Cut a signal into overlapping windows, and give the spectrum of each: `abs(rfft(window)) ** power`."""

    data = Input("Signals of one channel, as float32, in a shape such as [time] or [time, 1].")
    result = Output("`nfft // 2 + 1` frequencies for each window.")

    nfft: int | None = Arg(
        "int",
        "The size of the transform, up to which a window is filled with zeros. The default is `window_length`. "
        "A power of two is fastest, and a size with a large prime factor is slow.",
        minimum=1,
        maximum=_LONGEST,
    )
    window_length: int = Arg("int", "The values in a window.", 512, minimum=1, maximum=_LONGEST)
    window_step: int = Arg("int", "The distance between windows.", 256, minimum=1, maximum=2**31 - 1)
    window_fn: list[float] | None = Arg(
        "float",
        "A weight for each value of a window. The default is `0.5 - 0.5 * cos(2 * pi * (t + 0.5) / window_length)`.",
        many=True,
    )
    power: int = Arg("int", "1 gives magnitudes, and 2 their squares.", 2, minimum=1, maximum=2)
    center_windows: bool = Arg(
        "bool", "Centre windows on the multiples of the step. Otherwise they start there, and must fit.", True
    )
    reflect_padding: bool = Arg("bool", "Beyond its ends, the signal is its mirror image and not zeros.", True)
    layout: str = Arg("str", "Whether frequency or time comes first.", "ft", choices=["ft", "tf"])

    follows_shapes = True

    def check(self) -> None:
        if self._transform.size < self.window_length:
            raise ArgumentError(
                f"'nfft' is {self.nfft}, but must be at least 'window_length', which is {self.window_length}."
            )
        if self.window_fn and len(self.window_fn) != self.window_length:
            raise ArgumentError(
                f"'window_fn' has {len(self.window_fn)} values, but 'window_length' is {self.window_length}. "
                "Make them equal."
            )

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["float32"])
        return Spec.from_extents(source.dtype, self._shapes(source.extents()), self.layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        batch.claim(self._transform.cpu_bytes)
        shapes, time = self._shapes(source.shapes).astype(np.int64), self.layout.index("t")
        strides = dense_strides(shapes)
        columns = {"frames": shapes[:, time], "frame_stride": strides[:, time], "bin_stride": strides[:, 1 - time]}
        return Plan(shapes, Pieces.of_samples(length=source.counts, **columns))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        tables = self._transform.turns, self._transform.radices
        transform_frames(params.placed(inputs[0], out), self._window, self._framing, self.power == 1, tables)

    def plan_for_gpu(self, batch: Batch, params: Pieces, inputs: Sequence[Any], result: Extents) -> tuple[_Launch, int]:
        pitch = self._transform.points + 1
        frames, is_shared = min(max(_SHARED_POINTS // pitch, 1), _MOST_FRAMES), pitch <= _SHARED_POINTS
        jobs = -(-params.table["frames"] // frames)
        grid = grid_for(jobs if is_shared else np.minimum(jobs, -(-_SCRATCH_BLOCKS // len(jobs))))
        scratch = 0 if is_shared else grid[0] * grid[1] * 16 * pitch
        kernel = Kernel.of(
            "audio/fourier.cu",
            "transform_frames",
            SIZE=self._transform.size,
            FRAMES=frames,
            SHARED=is_shared,
            THREADS=THREADS,
            Sample=params.table.dtype,
            **borders.KERNEL_NAMES,
        )
        return (params, kernel, grid, scratch), scratch

    def gpu(self, stream: Stream, params: _Launch, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        pieces, kernel, grid, scratch = params
        samples = stream.upload(pieces.placed(inputs[0], out))
        window, turns = stream.upload(self._window), stream.upload(self._transform.turns)
        options = [self.window_length, *self._framing, int(self.power == 1)]
        stream.launch(kernel, grid, THREADS, [samples, window, *options, turns, scratch and stream.allocate(scratch)])

    @functools.cached_property
    def _transform(self) -> Transform:
        return Transform(self.nfft or self.window_length)

    @functools.cached_property
    def _window(self) -> np.ndarray:
        phases = 2 * np.pi * (np.arange(self.window_length) + 0.5) / self.window_length
        return as_single(self.window_fn or 0.5 - 0.5 * np.cos(phases))

    @property
    def _framing(self) -> tuple[int, int, int]:
        """The step, how early a window starts, and the border."""
        border = borders.REFLECT_101 if self.reflect_padding else borders.CONSTANT
        return self.window_step, self.window_length // 2 if self.center_windows else 0, border

    def _shapes(self, source: np.ndarray) -> np.ndarray:
        lengths = mono_lengths(source)
        refuse_rows(lengths == 0, lambda row: "the signal is empty, and so has no spectrum. Lengthen it with fn.pad.")
        spare = lengths if self.center_windows else lengths - self.window_length
        refuse_rows(
            spare < 0,
            lambda row: (
                f"a window of {self.window_length} does not fit a signal of {lengths[row]:.0f} values. "
                "Pass center_windows=True, or lengthen the signal with fn.pad."
            ),
        )
        extents = {"f": np.full_like(lengths, self._transform.bins), "t": np.floor(spare / self.window_step) + 1}
        return np.stack([extents[name] for name in self.layout], axis=1)
