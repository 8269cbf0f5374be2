"""math.*: Python's operators on graph nodes, and the functions of `feedline.math`."""

import numpy as np

from feedline_server.graph.declaration import Input, Output, operator
from feedline_server.graph.lowering import Lowering
from feedline_server.ops.constant import Const
from feedline_server.ops.elementwise.base import Elementwise
from feedline_server.ops.elementwise.expression import Term
from feedline_server.ops.elementwise.functions import FUNCTIONS


class Apply(Elementwise):
    role = "arithmetic"
    function: str  # a key of FUNCTIONS

    def term(self, operands: tuple[int, ...], dtypes: list[np.dtype]) -> Term:
        return Term(self.function, operands, *FUNCTIONS[self.function].types(dtypes))


def apply(parts: Lowering, function: str, *operands: str | float) -> str:
    """Append a function of values and numbers. A number becomes a constant of float32."""
    values = [one if isinstance(one, str) else parts.add(Const, numbers=np.array(one, np.float32)) for one in operands]
    return parts.add(Apply, *values, function=function)


for _name, _function in FUNCTIONS.items():
    if _function.syntax:
        _members = {"__doc__": _function.doc, "function": _name, "result": Output("The result for each element.")}
        _inputs = {operand: Input("Numbers.") for operand in _function.operands}
        operator(f"math.{_name}", _function.syntax)(type(_name, (Apply,), _members | _inputs))
