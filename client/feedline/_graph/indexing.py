"""Turns what stands between the brackets of `node[...]` into the operators `subscript` and `expand_dims`."""

import numbers
from dataclasses import dataclass
from typing import Any

from feedline._core.framework_tensors import without_tensors
from feedline._core.schema import brief
from feedline._graph.constants import ScalarConstant
from feedline.errors import ArgumentError


@dataclass(frozen=True)
class _NewAxis:
    """As an index, adds an axis of extent 1. `newaxis("C")` also names it in the layout."""

    name: str = ""

    def __call__(self, name: str | None = None) -> "_NewAxis":
        if name is not None and not (isinstance(name, str) and len(name) == 1):
            raise ArgumentError(f"the name of a new axis is one character, not {brief(name)}.")
        return _NewAxis(name or "")


newaxis = _NewAxis()


def parse_key(key: Any, node_type: type) -> tuple[str, list[Any], dict[str, Any]]:
    """The text of the subscript, the nodes that it refers to, and the arguments of `expand_dims` if it is needed."""
    nodes: list[Any] = []

    def spell(part: Any) -> str:
        if isinstance(part, node_type):
            nodes.append(part)
            return f"${len(nodes)}"
        (number,) = without_tensors([part.value if isinstance(part, ScalarConstant) else part])
        if part is Ellipsis:
            raise ArgumentError("'...' cannot be an index. Write a ':' for each axis that it stands for.")
        if not isinstance(number, numbers.Integral | None):
            raise ArgumentError(f"an index must be an integer, a slice or an operator's result, not {brief(part)}.")
        return "" if number is None else str(int(number))

    items, added, kept = [], {}, 0
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, _NewAxis):
            added[kept] = item.name
        elif isinstance(item, slice):
            items.append(":".join(map(spell, (item.start, item.stop, item.step))).removesuffix(":"))
        else:
            items.append(spell(item) or ":")
        kept += isinstance(item, _NewAxis | slice | None)
    names = "".join(added.values())
    if names and len(names) != len(added):
        raise ArgumentError("name either all of the new axes or none.")
    return ", ".join(items), nodes, {"axes": list(added), "new_axis_names": names} if added else {}
