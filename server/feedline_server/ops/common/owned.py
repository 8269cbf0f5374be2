"""The base of a kernel that a composite operator is lowered to, and that plans from that operator's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import Ref
from feedline_server.graph.declaration import KernelOperator
from feedline_server.graph.document import Node
from feedline_server.graph.ragged import Spec


class OwnedKernel(KernelOperator):
    """Its result has the shape and layout of its owner's."""

    owner: Any
    dtype: np.dtype | None = None  # of the result, if not that of the first input

    def __init__(self, node: Node) -> None:
        # As arguments, so that the graph shows what it reads.
        reads = {f"read {place}": Ref(value) for place, value in enumerate(node.args["owner"].host_reads())}
        super().__init__(replace(node, args=node.args | reads))

    def describe_outputs(self, specs: Mapping[str, Spec]) -> tuple[Spec, ...]:
        return (replace(specs[self.owner.node.outputs[0]], dtype=self.dtype or specs[self.node.inputs[0]].dtype),)
