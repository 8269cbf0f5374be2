"""`op([images, masks])`: one call that makes a node for each item of its lists, all with the same random draws."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from feedline._core.schema import OperatorSchema
from feedline._graph.constants import ScalarConstant
from feedline.errors import ArgumentError


def input_sets(inputs: Sequence[Any], node_types: tuple[type, ...]) -> list[list[Any]]:
    """The inputs of each node. An input that is no list of nodes goes to all of them."""

    def is_several(value: Any) -> bool:
        return (
            isinstance(value, list)
            and any(isinstance(item, node_types) for item in value)
            and all(isinstance(item, (*node_types, ScalarConstant)) for item in value)
        )

    lengths = [len(value) for value in inputs if is_several(value)]
    if len(set(lengths)) > 1:
        raise ArgumentError(
            f"its lists of inputs have the lengths {lengths}. Make them equally long, and pass an input "
            "that is for all without a list."
        )
    count = max(lengths, default=1)
    columns = [value if is_several(value) else [value] * count for value in inputs]
    return [[column[place] for column in columns] for place in range(count)]


def by_output(results: Sequence[Any]) -> Any:
    """What the call returns, given each node's result: for each output, a list with an item for each node."""
    if len(results) == 1:
        return results[0]
    return list(map(list, zip(*results, strict=True))) if isinstance(results[0], list) else list(results)


def share_draws(
    nodes: Sequence[dict[str, Any]], origins: Sequence[Hashable], schemas: dict[str, OperatorSchema]
) -> None:
    """Give random nodes of the JSON form a `draw_group` if they have the same origin, other than None."""
    sizes = Counter(origins)
    groups: dict[Hashable, str] = {}
    for node, origin in zip(nodes, origins, strict=True):
        if origin is None or sizes[origin] == 1 or node.get("args", {}).keys() & {"seed", "draw_group"}:
            continue
        if any(arg.name == "draw_group" for arg in schemas[node["op"]].args):
            node.setdefault("args", {})["draw_group"] = groups.setdefault(origin, f"input sets {len(groups)}")
