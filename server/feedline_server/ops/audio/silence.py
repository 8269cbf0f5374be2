"""nonsilent_region"""

from typing import Any

import numpy as np
from numba import float32, int64

from feedline_server.graph.context import Batch, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.audio.signals import VALUES_A_RUN, mono_lengths
from feedline_server.ops.common.axes import INTEGERS, require_type

_LONGEST = 2**31 - 1
_INFINITY = 0x7FF << 52


@operator("nonsilent_region")
class NonsilentRegion(HostOperator):
    """Find what is left of a signal without the silence at its ends, to be cut out by `slice(..., axes=[0])`.

    That is from the start of the first loud window to the end of the last. A window's power is its mean square.
    The result decides shapes, so on a GPU worker too the signal is computed on the CPU.
    """

    role = "measure"

    data = Input("Signals of one channel.", host_needs=Needs.DATA)
    begin = Output("Where the region starts, as an int32 scalar.")
    length = Output("Its length, as an int32 scalar. It is 0 if no window is loud.")

    cutoff_db: float = Arg("float", "A window is loud from this power on, in dB of the reference.", -60.0)
    reference_power: float = Arg("float", "The power of 0 dB. 0 stands for the loudest window's.", 0.0, minimum=0)
    window_length: int = Arg("int", "The values in a window.", 2048, minimum=1, maximum=_LONGEST)

    # DALI's running sum drifts. Nothing is ever subtracted from the sums here.
    reset_interval = Ignored("int", 8192)

    def infer(self, source: Spec) -> tuple[Spec, Spec]:
        require_type(source.dtype, ["float32", *INTEGERS])
        mono_lengths(source.extents())
        return (Spec(np.dtype(np.int32), ()),) * 2

    def compute(self, batch: Batch, source: Ragged) -> tuple[Ragged, Ragged]:
        lengths = mono_lengths(source.shapes)
        refuse_rows(lengths > _LONGEST, lambda row: f"the signal has {lengths[row]} values, which int32 cannot count.")
        batch.claim(8 * min(self.window_length, int(lengths.max())) + 4 * source.size * (source.dtype != np.float32))
        signals = source.data.astype(np.float32, copy=False)
        addresses, regions = signals.ctypes.data + 4 * source.starts, np.zeros((len(batch), 2), np.int32)
        share = 10.0 ** min(self.cutoff_db / 10, 300)
        options = self.window_length, share, float(as_single(self.reference_power))
        parts = addresses, lengths, regions
        batch.in_parallel(lambda rows: _find_regions(*(part[rows] for part in parts), *options), lengths, VALUES_A_RUN)
        return Ragged.from_dense(regions[:, 0]), Ragged.from_dense(regions[:, 1])


@inner
def _window_sums(address: int, length: int, width: int, start: int, sums: Any) -> int:
    """The sums of squares of the windows that end in the `width` places from `start`. Returns how many there are.

    Each is a tail of the block before and a head of this one.
    """
    signal, count = pointer(address + 4 * start, float32), min(width, length - start)
    totals, tail, head = pointer(sums.ctypes.data, sums), 0.0, 0.0
    for back in range(width):
        totals[width - 1 - back] = tail
        if start:
            tail += np.float64(signal[-1 - back]) ** 2
    for i in range(count):
        head += np.float64(signal[i]) ** 2
        totals[i] += head
    return count


@inner
def _loudest(sums: Any, count: int) -> int:
    """The bits of the greatest sum that is not NaN. Those order as the sums do, and their loop is vectorised."""
    bits, peak = pointer(sums.ctypes.data, int64), 0
    for i in range(count):
        peak = max(peak, bits[i] if bits[i] <= _INFINITY else 0)
    return peak


@native
def _find_regions(
    addresses: np.ndarray, lengths: np.ndarray, regions: np.ndarray, window: int, share: float, reference: float
) -> None:
    for row in range(len(lengths)):
        address, length = addresses[row], lengths[row]
        if not length:
            continue
        width = min(window, length)
        sums, blocks = np.empty(width), -(-length // width)
        bits = 0
        for block in range(0 if reference else blocks):
            bits = max(bits, _loudest(sums, _window_sums(address, length, width, block * width, sums)))
        peak = reference * width if reference else np.int64(bits).view(np.float64)
        least, first, last = peak * share, -1, -1
        for block in range(blocks):
            for i in range(_window_sums(address, length, width, block * width, sums)):
                if sums[i] >= least:
                    first = block * width + i
                    break
            if first >= 0:
                break
        if first < 0:
            continue
        for block in range(blocks - 1, -1, -1):
            for i in range(_window_sums(address, length, width, block * width, sums)):
                if sums[i] >= least:
                    last = block * width + i
            if last >= 0:
                break
        regions[row, 0] = begin = max(first - width + 1, 0)
        regions[row, 1] = last + 1 - begin
