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

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.dtype, (inputs[0].ndim,))

    def compute(self, batch: Batch, *inputs: Extents) -> Ragged:
        return Ragged.from_dense(convert(inputs[0].shapes.copy(), self.dtype))
