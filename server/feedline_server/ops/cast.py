"""cast and cast_like"""

from dataclasses import replace

import numpy as np

from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.elementwise.base import Elementwise
from feedline_server.ops.elementwise.expression import CONVERT, Term


@operator("cast")
class Cast(Elementwise):
    """Convert to another element type.

    Conversion to an integer rounds to nearest, halves away from zero, and saturates.
    """

    data = Input("Any tensors.")
    converted = Output("The same shapes and layout, in the new type.")

    dtype: np.dtype = Arg("dtype", "The type to convert to.", required=True)

    def term(self, operands: tuple[int, ...], dtypes: list[np.dtype]) -> Term:
        return Term(CONVERT, operands, self.dtype, self.dtype)


@operator("cast_like")
class CastLike(CompositeOperator):
    """Convert to the element type of another input, as `cast` does."""

    data = Input("Any tensors.")
    like = Input("Gives the type.")
    converted = Output("The shapes and layout of `data`, in the new type.")

    def infer(self, source: Spec, like: Spec) -> Spec:
        return replace(source, dtype=like.dtype)

    def lower(self, parts: Lowering, source: str, like: str) -> None:
        parts.add(Cast, source, dtype=parts.specs[like].dtype)


def as_type(parts: Lowering, value: str, dtype: np.dtype | str) -> str:
    return value if parts.specs[value].dtype == dtype else parts.add(Cast, value, dtype=dtype)
