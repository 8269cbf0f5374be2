"""`fn.custom_operator`"""

from collections.abc import Mapping
from typing import Any

from feedline._graph.nodes import DataNode, Operand
from feedline._graph.user_code import add_code_node
from feedline.custom import Operator


def custom_operator(
    *inputs: Operand,
    operator: type[Operator] | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> DataNode:
    """Apply an operator of your own, which has a CPU and a GPU form. docs/guides/custom-code.md has an example.

    Args:
        inputs: One or more.
        operator: A subclass of `feedline.custom.Operator`, or its import path "package.module:Name".
        kwargs: Its arguments, as JSON values. Those in its `per_sample` may also be nodes.
        options: `seed`, `name` and `device`.
    """
    return add_code_node("custom_operator", "operator", operator, inputs, kwargs, options)
