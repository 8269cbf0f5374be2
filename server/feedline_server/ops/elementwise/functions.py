"""Every function of elements: its types, and its formula.

A formula is in the part of Python that is also C++, so one text serves Numba and CUDA. Its operands have been
converted to the working type `{T}`. What it calls is defined in on_cpu.py and in expression.cu.
"""

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.ops.common.axes import INTEGERS, require_type

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)


class Rule(enum.Enum):
    """How the types of a function follow from its operands' common type."""

    NUMBERS = enum.auto()  # that type, which may not be bool
    ANY = enum.auto()  # that type
    BITS = enum.auto()  # that type, which may not be a float
    REAL = enum.auto()  # that type if it is a float, else float32
    TEST = enum.auto()  # works in that type, and gives bool
    CHOICE = enum.auto()  # a condition, then two values of any one type


@dataclass(frozen=True)
class Function:
    rule: Rule
    formulas: Mapping[str, str]  # by the kinds of working type that each serves, as NumPy's letters
    syntax: str | None = None  # None for one that only lowered operators use
    doc: str = ""
    operands: tuple[str, ...] = ("left", "right")

    def formula(self, working: np.dtype) -> str:
        return next(text for kinds, text in self.formulas.items() if working.kind in kinds)

    def types(self, operands: Sequence[np.dtype]) -> tuple[np.dtype, np.dtype]:
        """The working type and the result's."""
        if self.rule is Rule.CHOICE:
            return operands[1], operands[1]
        for dtype in operands:
            floats = () if self.rule is Rule.BITS else ("float32", "float64")
            require_type(dtype, ("bool", *INTEGERS, *floats), "an operand")
        common = functools.reduce(promote, operands)
        if common == _BOOL and self.rule in (Rule.NUMBERS, Rule.REAL):
            raise ArgumentError("every operand is bool. Use * & | ^ or ~ on those, or convert one with fn.cast.")
        working = _FLOAT32 if self.rule is Rule.REAL and common.kind != "f" else common
        return working, _BOOL if self.rule is Rule.TEST else working


def promote(one: np.dtype, other: np.dtype) -> np.dtype:
    """DALI's rule. Unlike NumPy's, it never widens a float, and never turns integers into one."""
    if floats := [dtype for dtype in (one, other) if dtype.kind == "f"]:
        return max(floats, key=lambda dtype: dtype.itemsize)
    common = np.promote_types(one, other)
    return np.dtype(np.int64) if common.kind == "f" else common


def _wrapping(sign: str, doc: str, rule: Rule = Rule.NUMBERS) -> Function:
    # Only unsigned overflow is defined. The compilers narrow the arithmetic again.
    formulas = {"f": f"{{0}} {sign} {{1}}", "iub": f"uint64({{0}}) {sign} uint64({{1}})"}
    return Function(rule, formulas, f"a {sign} b", doc)


def _infix(sign: str, doc: str, rule: Rule) -> Function:
    return Function(rule, {"fiub": f"{{0}} {sign} {{1}}"}, f"a {sign} b", doc)


def _real(name: str, doc: str, formula: str = "") -> Function:
    return Function(Rule.REAL, {"f": formula or f"{name}({{0}})"}, f"math.{name}(input)", doc, ("input",))


_ONE = ("input",)
_SHIFT = "(uint64({1}) & uint64(63))"
_AT_LEAST_LO = "select({0} < {1}, {1}, {0})"

FUNCTIONS = {
    "add": _wrapping("+", "The sum."),
    "sub": _wrapping("-", "The difference."),
    "mul": _wrapping("*", "The product.", Rule.ANY),
    "fdiv": _infix("/", "The quotient, as a float.", Rule.REAL),
    "div": Function(
        Rule.NUMBERS,
        {"f": "{0} / {1}", "i": "signed_quotient(int64({0}), int64({1}))", "u": "quotient(uint64({0}), uint64({1}))"},
        "a // b",
        "The quotient: of integers rounded toward zero, and of floats not rounded.",
    ),
    "mod": Function(
        Rule.NUMBERS,
        {"f": "fmod({0}, {1})", "i": "signed_rest(int64({0}), int64({1}))", "u": "rest(uint64({0}), uint64({1}))"},
        "a % b",
        "The remainder, with the sign of `a`.",
    ),
    "minus": Function(Rule.NUMBERS, {"f": "-{0}", "iu": "uint64(0) - uint64({0})"}, "-a", "The negative.", _ONE),
    "bitand": _infix("&", "Bitwise and.", Rule.BITS),
    "bitor": _infix("|", "Bitwise or.", Rule.BITS),
    "bitxor": _infix("^", "Bitwise exclusive or.", Rule.BITS),
    "bitnot": Function(Rule.BITS, {"iu": "~{0}", "b": "{0} == boolean(0)"}, "~a", "Bitwise not.", _ONE),
    "lshift": Function(
        Rule.BITS,
        {"iub": f"select(uint64({{1}}) < uint64(64), uint64({{0}}) << {_SHIFT}, uint64(0))"},
        "a << b",
        "A shift to the left.",
    ),
    "rshift": Function(
        Rule.BITS,
        {
            "i": "int64({0}) >> select(uint64({1}) < uint64(64), int64({1}), int64(63))",
            "ub": f"select(uint64({{1}}) < uint64(64), uint64({{0}}) >> {_SHIFT}, uint64(0))",
        },
        "a >> b",
        "A shift to the right, which keeps the sign.",
    ),
    "eq": _infix("==", "Whether they are equal.", Rule.TEST),
    "neq": _infix("!=", "Whether they differ.", Rule.TEST),
    "lt": _infix("<", "Whether `a` is less.", Rule.TEST),
    "leq": _infix("<=", "Whether `a` is less or equal.", Rule.TEST),
    "gt": _infix(">", "Whether `a` is greater.", Rule.TEST),
    "geq": _infix(">=", "Whether `a` is greater or equal.", Rule.TEST),
    "abs": Function(
        Rule.NUMBERS,
        {"f": "fabs({0})", "i": "select({0} < 0, uint64(0) - uint64({0}), uint64({0}))", "u": "{0}"},
        "math.abs(input)",
        "The absolute value, in the input's type.",
        _ONE,
    ),
    "min": Function(Rule.NUMBERS, {"fiu": "select({0} < {1}, {0}, {1})"}, "math.min(left, right)", "The smaller."),
    "max": Function(Rule.NUMBERS, {"fiu": "select({0} > {1}, {0}, {1})"}, "math.max(left, right)", "The larger."),
    "clamp": Function(
        Rule.NUMBERS,
        {"fiu": f"select({_AT_LEAST_LO} > {{2}}, {{2}}, {_AT_LEAST_LO})"},
        "math.clamp(value, lo, hi)",
        "`value`, brought into the range from `lo` to `hi`.",
        ("value", "lo", "hi"),
    ),
    "pow": Function(
        Rule.NUMBERS,
        {
            "f": "real_power({0}, {1})",
            "i": "signed_power(int64({0}), int64({1}))",
            "u": "power(uint64({0}), uint64({1}))",
        },
        "math.pow(base, exponent)",
        "The power, as `a ** b`. Of integers it is an integer, rounded toward zero.",
        ("base", "exponent"),
    ),
    "fpow": Function(
        Rule.REAL,
        {"f": "real_power({0}, {1})"},
        "math.fpow(base, exponent)",
        "The power, as a float.",
        ("base", "exponent"),
    ),
    "atan2": Function(
        Rule.REAL, {"f": "atan2({0}, {1})"}, "math.atan2(x, y)", "The arc tangent of x / y, by quadrant.", ("x", "y")
    ),
    "fabs": _real("fabs", "The absolute value, as a float."),
    "floor": _real("floor", "The next whole number down, as a float."),
    "ceil": _real("ceil", "The next whole number up, as a float."),
    "sqrt": _real("sqrt", "The square root."),
    "rsqrt": _real("rsqrt", "One over the square root.", "{T}(1) / sqrt({0})"),
    "cbrt": _real("cbrt", "The cube root."),
    "exp": _real("exp", "The exponential."),
    "log": _real("log", "The natural logarithm."),
    "log2": _real("log2", "The logarithm to base 2."),
    "log10": _real("log10", "The logarithm to base 10."),
    **{
        name: _real(name, doc)
        for stem, word in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent"))
        for name, doc in (
            (stem, f"The {word} of an angle in radians."),
            (f"a{stem}", f"The arc {word}, in radians."),
            (f"{stem}h", f"The hyperbolic {word}."),
            (f"a{stem}h", f"The inverse hyperbolic {word}."),
        )
    },
    "trunc": Function(Rule.REAL, {"f": "trunc({0})"}),
    "select": Function(Rule.CHOICE, {"fiub": "select({0}, {1}, {2})"}),
}
