"""A whole expression as plain data, from which the CPU's loop and the GPU's kernel are written.

It holds types and the names of functions, and no numbers. Constants are operands like any other, so their values
never reach source code, and one compiled expression serves them all.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline_server.ops.common.pieces import RowParams
from feedline_server.ops.elementwise.functions import FUNCTIONS, Rule

# The function of a term that converts as `cast` does, which each device spells in its own way.
CONVERT = "convert"


class Access(enum.IntEnum):
    """How an operand's elements line up with the result's."""

    ALIKE = 0
    SINGLE = 1  # one for each sample
    STRIDED = 2


@dataclass(frozen=True)
class Term:
    function: str
    operands: tuple[int, ...]  # of the expression's values: its inputs, then its terms
    working: np.dtype
    dtype: np.dtype


@dataclass(frozen=True)
class Expression:
    inputs: tuple[np.dtype, ...]
    access: tuple[Access, ...]
    terms: tuple[Term, ...]  # the last is the result

    def statements(self, convert: Callable[[str, np.dtype, np.dtype], str]) -> list[str]:
        """`vN = ...` for each term, given the inputs as v0, v1 and so on."""
        dtypes = [*self.inputs, *(term.dtype for term in self.terms)]
        lines = []
        for number, term in enumerate(self.terms, len(self.inputs)):
            names, own = [f"v{operand}" for operand in term.operands], [dtypes[operand] for operand in term.operands]
            text = convert(names[0], own[0], term.dtype) if term.function == CONVERT else _applied(term, names, own)
            lines.append(f"v{number} = {type_name(term.dtype)}({text})")
        return lines


@dataclass(frozen=True)
class Broadcast(RowParams):
    """An expression, planned for a batch. Neighbouring axes that every operand treats alike have been merged."""

    expression: Expression
    extents: np.ndarray  # sample, axis
    strides: np.ndarray  # sample, operand, axis; in elements


def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype.kind == "b" else dtype.name


def _applied(term: Term, names: list[str], dtypes: list[np.dtype]) -> str:
    function, working = FUNCTIONS[term.function], type_name(term.working)
    formula = function.formula(term.working)
    if function.rule is Rule.CHOICE:
        return formula.format(*names)
    if function.rule is Rule.TEST and term.working.kind == "i" and np.dtype(np.uint64) in dtypes:
        # No type holds both. A negative number compares with the other as 0 does with 1.
        signed = dtypes[0] == np.uint64
        if_negative = formula.format(int(signed), int(not signed))
        return f"select({names[signed]} < 0, {if_negative}, {formula.format(*(f'uint64({name})' for name in names))})"
    return formula.format(*(f"{working}({name})" for name in names), T=working)
