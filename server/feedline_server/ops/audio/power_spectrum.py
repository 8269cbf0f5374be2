"""power_spectrum"""

import numpy as np

from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.audio.signals import VALUES_A_RUN
from feedline_server.ops.common.axes import numbered_axes, require_type

# What NumPy's transform and its temporaries take for each result, at the most.
_WORKING_BYTES = 256


@operator("power_spectrum")
class PowerSpectrum(HostOperator):
    """Give `abs(rfft(x)) ** power` of whole signals. As in DALI, it runs on the CPU only, unlike `spectrogram`."""

    data = Input("Signals, as float32.", host_needs=Needs.DATA)
    result = Output("The same, with `nfft // 2 + 1` frequencies in place of time.")

    nfft: int | None = Arg(
        "int",
        "The size of the transform, to which a signal is cut or filled with zeros. The default is its length.",
        minimum=1,
        maximum=2**31 - 1,
    )
    axis: int = Arg("int", "The axis of time.", -1)
    power: int = Arg("int", "1 gives magnitudes, and 2 their squares.", 2, minimum=1, maximum=2)

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["float32"])
        return Spec.from_extents(source.dtype, self._shapes(source.extents()), source.layout)

    def compute(self, batch: Batch, source: Ragged) -> Ragged:
        def transform(rows: slice) -> None:
            for row in range(rows.start, rows.stop):
                with np.errstate(over="ignore", invalid="ignore"):
                    out[row][...] = np.abs(np.fft.rfft(source[row], self.nfft, self.axis)) ** self.power

        out = batch.room_for(Extents.of(Spec(source.dtype, (), source.layout), self._shapes(source.shapes)))
        batch.claim(_WORKING_BYTES * int(out.counts.max()))
        batch.in_parallel(transform, out.counts, VALUES_A_RUN)
        return out

    def _shapes(self, source: np.ndarray) -> np.ndarray:
        (axis,) = numbered_axes([self.axis], source.shape[1], "axis")
        shapes = source.copy()
        sizes = np.full(len(source), self.nfft) if self.nfft else source[:, axis]
        refuse_rows(sizes == 0, lambda row: "the signal is empty, and so has no spectrum. Give 'nfft'.")
        shapes[:, axis] = np.floor(sizes / 2) + 1
        return shapes
