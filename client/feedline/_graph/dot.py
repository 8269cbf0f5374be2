"""A pipeline's JSON form in Graphviz's language."""

import json
from collections.abc import Mapping
from typing import Any

_COLOURS = {"gpu": "green", "mixed": "orange"}


def as_dot(document: Mapping[str, Any], show_tensors: bool, use_colors: bool) -> str:
    """With `show_tensors`, each edge is labelled with the value that it carries."""
    nodes = document["nodes"]
    makers = {value: number for number, node in enumerate(nodes) for value in node["outputs"]}

    def edge(value: str, target: object) -> str:
        return f"{makers[value]} -> {target}" + f" [label={_quoted(value)}]" * show_tensors

    lines = []
    for number, node in enumerate(nodes):
        label = f"{node['name']} ({node['op']})" if node.get("name") else node["op"]
        colour = f", color={_COLOURS.get(node.get('device'), 'blue')}" * use_colors
        lines.append(f"{number} [label={_quoted(label)}{colour}]")
        references = [arg["ref"] for arg in node.get("args", {}).values() if isinstance(arg, dict) and "ref" in arg]
        lines += [edge(value, number) for value in (*node.get("inputs", ()), *references)]
    for position, value in enumerate(document["outputs"]):
        lines += [f"output_{position} [shape=box]", edge(value, f"output_{position}")]
    return "digraph pipeline {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
