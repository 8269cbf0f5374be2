"""to_decibels"""

import math

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.elementwise.arithmetic import apply
from feedline_server.ops.reductions.base import Reduce
from feedline_server.ops.reductions.folding import MAX

# The powers of ten that float32 holds.
_LEAST_EXPONENT, _GREATEST_EXPONENT = -45, 38


@operator("to_decibels")
class ToDecibels(CompositeOperator):
    """Give `multiplier * log10(x / reference)`, but no less than `cutoff_db`."""

    data = Input("Powers or magnitudes, as float32.")
    result = Output("The same shapes and layout.")

    multiplier: float = Arg("float", "10 suits powers, and 20 magnitudes.", 10.0)
    reference: float = Arg(
        "float", "The value that gives 0 dB. 0 stands for each sample's greatest, or for 1 if that is 0.", 0.0
    )
    cutoff_db: float = Arg("float", "The least result.", -200.0)

    def check(self) -> None:
        if self.multiplier == 0:
            raise ArgumentError("'multiplier' must not be 0. Give 10 for powers, or 20 for magnitudes.")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["float32"])
        return source

    def lower(self, parts: Lowering, source: str) -> None:
        reference: str | float = self.reference
        if not reference:
            axes = list(range(parts.specs[source].ndim))
            peak = parts.add(Reduce, source, kind=MAX, axes=axes, keep_dims=False, dtype=np.dtype(np.float32))
            reference = apply(parts, "select", apply(parts, "eq", peak, 0), 1, peak)
        least = 10.0 ** min(max(self.cutoff_db / self.multiplier, _LEAST_EXPONENT), _GREATEST_EXPONENT)
        ratio = apply(parts, "max", apply(parts, "fdiv", source, reference), least)
        # The C library's log2 is faster than its log10.
        apply(parts, "mul", apply(parts, "log2", ratio), self.multiplier * math.log10(2))
