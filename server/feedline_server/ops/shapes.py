"""shapes"""

import numpy as np

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Input, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.convert import convert


@operator("shapes")
class Shapes(HostOperator):
    """Give each sample's shape, as `node.shape()` does. It needs none of the data, so a GPU sends nothing back."""

    role = "measure"

    data = Input("Any tensors.")
    shape = Output("A list of extents.")

    dtype: np.dtype = Arg(
        "dtype",
        "The type of the extents.",
        "int64",
        choices=["int32", "uint32", "int64", "uint64", "float32", "float64"],
    )

    def infer(self, source: Spec) -> Spec:
        return Spec(self.dtype, (source.ndim,))

    def compute(self, batch: Batch, source: Extents) -> Ragged:
        return Ragged.from_dense(convert(source.shapes.copy(), self.dtype))
