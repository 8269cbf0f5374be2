"""audio_resample"""

from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, refuse_oversize
from feedline_server.ops.audio import sinc
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.groups import THREADS
from feedline_server.ops.common.owned import OwnedKernel
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.elementwise.arithmetic import apply

_TYPES = ["float32", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
# Enough that loading the filter's table is a small part of a block's work.
_RESULTS_A_JOB = 16 * THREADS


@operator("audio_resample")
class AudioResample(CompositeOperator):
    """Change the rate of signals, with a windowed sinc. Give both rates, or `scale`, or `out_length`.

    A length is rounded up. When the rate falls, a low-pass filter cuts off at half of the new rate. At the default
    `quality` it is flat within 0.02 dB up to 88% of that frequency, and 60 dB down from 112%. At 100 those figures are
    94% and, for 95 dB, 106%.
    """

    data = Input("Signals in the shape [time] or [time, channels].")
    result = Output("The same, with another length.")

    in_rate: PerSample = Arg("float", "The rate of the input.", per_sample=True, minimum=0)
    out_rate: PerSample = Arg("float", "The rate of the result, in the same unit.", per_sample=True, minimum=0)
    scale: PerSample = Arg("float", "The new rate over the old.", per_sample=True, minimum=0)
    out_length: PerSample = Arg("int", "The length of the result.", per_sample=True, minimum=0)
    quality: float = sinc.QUALITY
    dtype: np.dtype | None = Arg(
        "dtype",
        "The type of the result, by default the input's. The range of one type is stretched over the other's, and "
        "that of float32 is from -1 to 1.",
        choices=_TYPES,
    )
    antialias: bool = sinc.ANTIALIAS

    def check(self) -> None:
        self.refuse_together("in_rate out_rate", "scale", "out_length")
        given = {"in_rate", "out_rate", "scale", "out_length"} & set(self.node.args)
        if given not in ({"in_rate", "out_rate"}, {"scale"}, {"out_length"}):
            raise ArgumentError("it needs both 'in_rate' and 'out_rate', or 'scale', or 'out_length'.")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, _TYPES)
        if source.ndim not in (1, 2):
            raise ArgumentError(f"the input has {source.ndim} axes, but must be [time] or [time, channels].")
        return Spec.from_extents(self.dtype or source.dtype, self.geometry(None, source.extents())[0], source.layout)

    def lower(self, parts: Lowering, source: str) -> None:
        before, after = (parts.specs[name].dtype for name in (source, self.node.outputs[0]))
        (low, high), (new_low, new_high) = _range_of(before), _range_of(after)
        gain = (new_high - new_low) / (high - low)
        signal = as_type(parts, source, "float32")
        # The shift comes first, where it is exact.
        if shift := new_low * (high - low) / (new_high - new_low) - low:
            signal = apply(parts, "add", signal, shift)
        if gain != 1:
            signal = apply(parts, "mul", signal, gain)
        filters = sinc.filters_for(self.quality, self.antialias, silence=(new_low + new_high) / 2)
        as_type(parts, parts.add(_Resample, signal, owner=self, filters=filters), after)

    def geometry(self, batch: Batch | None, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The results' shapes, and the distance between their values in the input."""
        shapes = source.astype(np.float64)
        lengths = source[:, 0]
        if "out_length" in self.node.args:
            old, new = lengths, np.trunc(self.out_length.values(batch))
            refuse_rows((old == 0) & (new > 0), lambda row: f"an empty signal cannot give {new[row]:.0f} values.")
            shapes[:, 0] = new
        else:
            is_scaled = "scale" in self.node.args
            old = np.ones(len(source)) if is_scaled else self.in_rate.values(batch)
            new = (self.scale if is_scaled else self.out_rate).values(batch)
            refuse_rows(old == 0, lambda row: "'in_rate' must be above 0.")
            shapes[:, 0] = np.ceil(lengths * new / old)
        return shapes, old / np.where(new == 0, 1, new)


def _range_of(dtype: np.dtype) -> tuple[float, float]:
    high = 1 if dtype.kind == "f" else np.iinfo(dtype).max
    return 0 if dtype.kind == "u" else -high, high


class _Resample(OwnedKernel):
    owner: AudioResample
    filters: sinc.Filters

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, steps = self.owner.geometry(batch, source.shapes)
        refuse_oversize(shapes, source.dtype)
        pieces = Pieces.of_samples(
            length=source.shapes[:, 0],
            channels=source.shapes[:, 1:].prod(axis=1),
            step=np.minimum(steps, sinc.LONGEST_STEP),
            is_filtered=(steps > 1) & self.filters.antialias,
            silence=np.full(len(steps), self.filters.silence),
            count=shapes.prod(axis=1).astype(np.int64),
        )
        return Plan(shapes, pieces)

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        sinc.resample_run(params.placed(inputs[0], out), self.filters)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        samples, table, low_pass = params.placed(inputs[0], out), self.filters.table, self.filters.low_pass
        kernel = Kernel.of(
            "audio/sinc.cu",
            "resample",
            Sample=samples.dtype,
            PHASES=sinc.PHASES,
            TAPS=table.shape[2],
            LOBES=len(low_pass) // sinc.LOW_PASS_POINTS,
            LOBE_PHASES=sinc.LOBE_PHASES,
            LOW_PASS_POINTS=sinc.LOW_PASS_POINTS,
        )
        grid = grid_for(-(-out.counts // _RESULTS_A_JOB))
        stream.launch(kernel, grid, THREADS, [stream.upload(samples), stream.upload(table), stream.upload(low_pass)])
