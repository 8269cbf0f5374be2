"""cast, cast_like and scalar_labels"""

from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.elementwise.base import Elementwise
from feedline_server.ops.elementwise.expression import CONVERT, Term
from feedline_server.ops.views import Reshape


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


@operator("scalar_labels")
class ScalarLabels(CompositeOperator):
    """Beyond DALI: make each sample's one label an int64 scalar, so that a batch of them has the shape [B].

    That is what PyTorch's losses take. A reader's labels have the shape [B, 1], which broadcasts against [B].
    """

    labels = Input("One integer for each sample.")
    scalars = Output("int64 without axes.")

    def infer(self, labels: Spec) -> Spec:
        require_type(labels.dtype, INTEGERS)
        if labels.dtype == np.uint8 and None in labels.shape:
            raise ArgumentError(
                "the input is a run of bytes, not a label. For a tar's `cls`, give the reader 'numbers'."
            )
        if any(extent not in (1, None) for extent in labels.shape):
            raise ArgumentError(
                f"the input has the shape {list(labels.shape)}, and must hold one label. Choose one, as in labels[0]."
            )
        return Spec(np.dtype(np.int64), ())

    def lower(self, parts: Lowering, labels: str) -> None:
        as_type(parts, parts.add(Reshape, labels, shape=[], layout=""), "int64")


def as_type(parts: Lowering, value: str, dtype: np.dtype | str) -> str:
    return value if parts.specs[value].dtype == dtype else parts.add(Cast, value, dtype=dtype)
