"""The text of docs/reference/dali-operators.md: DALI's operators, held against the declarations."""

import importlib
import inspect
from collections.abc import Mapping

from feedline._core.schema import OperatorSchema
from feedline._graph.dali.names import DaliOperator, dali_operators, is_refused


def lacking(theirs: DaliOperator, ours: OperatorSchema, module: str | None) -> list[str]:
    """`module` holds its function, if that is written by hand and so may take more than is declared."""
    declared = {arg.name: arg for arg in ours.args if not is_refused(arg)}
    by_hand = inspect.signature(getattr(importlib.import_module(module), ours.name)).parameters if module else ()
    missing = [f"`{name}`" for name in theirs.arguments if name not in declared and name not in by_hand]
    fixed = [name for name in theirs.per_sample if name in declared and not declared[name].per_sample]
    return missing + [f"`{name}` for each sample" for name in fixed]


def dali_page(schemas: Mapping[str, OperatorSchema], hand_written: Mapping[str, str], notice: str) -> str:
    def supported(name: str) -> str:
        return f"[yes](operators.md#{name.replace('.', '')})" if name in schemas else "no"

    present = [item for item in dali_operators().values() if not item.stands_for]
    lines = [
        "# DALI's operators",
        "",
        f"<!-- {notice} -->",
        "",
        f"Feedline has {sum(item.name in schemas for item in present)} of the {len(present)} operators of DALI 2.4.0, "
        "and its [arithmetic, `math` and indexing](arithmetic.md).",
        "An argument that an operator lacks is refused by name. [The reference](operators.md) gives the values that",
        "each argument takes, and [the guide to porting](../guides/porting.md) says where results differ.",
        "",
        "| Operator | Supported | Arguments that it lacks |",
        "|---|---|---|",
    ]
    for item in present:
        lacks = lacking(item, schemas[item.name], hand_written.get(item.name)) if item.name in schemas else []
        lines.append(f"| `fn.{item.name}` | {supported(item.name)} | {', '.join(lacks)} |")
    lines += ["", "## Deprecated names", "", "| Name | Stands for | Supported |", "|---|---|---|"]
    for item in dali_operators().values():
        if item.stands_for:
            lines.append(f"| `fn.{item.name}` | `fn.{item.stands_for}` | {supported(item.stands_for)} |")
    return "\n".join(lines) + "\n"
