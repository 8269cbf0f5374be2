"""What a pipeline's `output_dtype`, `output_ndim` and `output_layout` declare."""

from collections.abc import Sequence
from typing import Any

from feedline._core.schema import ArgSchema
from feedline._graph.nodes import DataNode, add_node
from feedline.errors import ArgumentError

_SCHEMAS = {
    "dtype": ArgSchema("output_dtype", "dtype", ""),
    "ndim": ArgSchema("output_ndim", "int", "", minimum=0),
    "layout": ArgSchema("output_layout", "str", ""),
}


class DeclaredOutputs:
    """Each is one value for all outputs, or a list with a value or None for each."""

    def __init__(self, dtype: Any, ndim: Any, layout: Any) -> None:
        self._given = {"dtype": dtype, "ndim": ndim, "layout": layout}

    def each(self, key: str, count: int) -> list[Any]:
        given = self._given[key]
        items = given if isinstance(given, list | tuple) else [given] * count
        if len(items) != count:
            raise ArgumentError(f"output_{key} has {len(items)} items for {count} outputs.")
        return list(map(_SCHEMAS[key].check, items))

    def checked(self, outputs: Sequence[DataNode]) -> list[DataNode]:
        """The outputs, each behind a check of what was declared of it."""
        checks: list[dict[str, Any]] = [{} for _ in outputs]
        for key in self._given:
            for check, item in zip(checks, self.each(key, len(outputs)), strict=True):
                if item is not None:
                    check[key] = item
        return [
            add_node("check_output", [node], {"position": position, **check}) if check else node
            for position, (node, check) in enumerate(zip(outputs, checks, strict=True))
        ]
