"""The graph that `fn.*` calls build, and its JSON form."""

import contextlib
import contextvars
import importlib
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from feedline._core.enums import DALIDataType
from feedline._core.framework_tensors import without_tensors
from feedline._core.schema import DEVICES, ArgSchema, Ref, brief, check_value, suggestion
from feedline._graph.catalogue import catalogue, spelled
from feedline._graph.constants import ScalarConstant, is_promotable, is_scalar, promoted, require_fit
from feedline._graph.dali.names import LACKING, current_arguments, current_name, dali_operators, with_numbers
from feedline._graph.indexing import parse_key
from feedline._graph.input_sets import by_output, input_sets, share_draws
from feedline.errors import ArgumentError

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SEVERAL_NODES = (
    "Unpack them, or join them with fn.stack. A built-in fn operator also takes a flat list of nodes as an input, "
    "and treats each alike."
)
_creation_order = itertools.count()
# The branches that are being defined, from the outermost inwards.
open_branches: contextvars.ContextVar[tuple["Branch", ...]] = contextvars.ContextVar("open_branches", default=())
# Gains the readers that are made while a pipeline is the current one.
made_readers: contextvars.ContextVar[list["Call"] | None] = contextvars.ContextVar("made_readers", default=None)
_CHOOSING = ("filters", "split", "indices", "limit", "group_by")


@dataclass(eq=False)
class Call:
    """One use of an operator."""

    op: str
    inputs: list["DataNode"]
    args: dict[str, Any]  # constants in their JSON spelling, or DataNodes
    outputs: list[str]
    device: str | None
    name: str | None
    source: str
    feed: Any = None  # for an external source, where its data comes from
    branches: tuple["Branch", ...] = ()  # those that it lies in
    code: Any = None  # the user's function or operator, if it was given as an object
    origin: object = None  # shared by the uses that one call with lists of inputs has made
    order: int = field(default_factory=lambda: next(_creation_order))
    is_fed_samples: bool = False  # an external source with batch=False, for a front end that feeds it

    def reads(self) -> list["DataNode"]:
        return [*self.inputs, *(value for value in self.args.values() if isinstance(value, DataNode))]


class Condition:
    """What divides the samples of the open branches in two."""

    def __init__(self, predicate: "DataNode", equals: int | None = None) -> None:
        self.outer = open_branches.get()
        self.source = caller_location()
        self.args: dict[str, Any] = {"predicate": _in_open_branch(predicate)}
        self.args |= {} if equals is None else {"equals": equals}
        self._splits: dict[tuple[Call, int], Call] = {}

    def branches(self, holds: bool) -> tuple["Branch", ...]:
        return (*self.outer, (self, holds))

    def split(self, node: "DataNode", holds: bool) -> "DataNode":
        if (key := (node._call, node._index)) not in self._splits:
            self._splits[key] = Call("conditional.split", [node], self.args, ["true", "false"], None, None, self.source)
        return DataNode(self._splits[key], int(not holds), node.device, self.branches(holds))

    def merge(self, true: "DataNode", false: "DataNode", name: str) -> "DataNode":
        for node, holds in ((true, True), (false, False)):
            _require_visible(node, self.branches(holds))
        source = f"{name} after {self.source}" if name else self.source
        call = Call("conditional.merge", [true, false], self.args, ["merged"], None, None, source, None, self.outer)
        return DataNode(call, 0, "gpu" if "gpu" in (true.device, false.device) else "cpu")


Branch = tuple[Condition, bool]


def _in_open_branch(node: "DataNode") -> "DataNode":
    _require_visible(node, branches := open_branches.get())
    return node if node._branches == branches else branches[-1][0].split(node, branches[-1][1])


def _require_visible(node: "DataNode", branches: tuple[Branch, ...]) -> None:
    if node._branches != branches[: len(node._branches)]:
        raise ArgumentError(
            f"{node!r} exists only for the samples of a branch of the 'if' at {node._branches[-1][0].source}. "
            "To use it outside, assign it to a variable that the other branch sets too."
        )


def _operation(function: str, reflected: bool = False) -> Callable[..., "DataNode"]:
    return lambda *operands: calculate(function, *(operands[::-1] if reflected else operands))


def _both_ways(function: str) -> tuple[Callable[..., "DataNode"], ...]:
    return _operation(function), _operation(function, reflected=True)


class DataNode:
    """An operator's result: it stands for one tensor for each sample, computed when the pipeline runs.

    Python's arithmetic, comparisons and indexing apply to each sample, and give new nodes.
    """

    # NumPy then leaves `array * node` to the node, and does not multiply item by item.
    __array_ufunc__ = None

    def __init__(self, call: Call, index: int, device: str, branches: tuple[Branch, ...] | None = None) -> None:
        self._call = call
        self._index = index
        self._branches = call.branches if branches is None else branches
        self.device = device

    def gpu(self) -> "DataNode":
        """Hint that what follows should run on a GPU."""
        return DataNode(self._call, self._index, "gpu", self._branches)

    def cpu(self) -> "DataNode":
        """Hint that what follows should run on the CPU."""
        return DataNode(self._call, self._index, "cpu", self._branches)

    def shape(self, *, dtype: Any = None, device: str | None = None) -> "DataNode":
        """Each sample's shape, as a list of int64 or of `dtype`."""
        return add_node("shapes", [self], {"dtype": dtype, "device": device or "cpu"})

    def property(self, key: str, *, device: str | None = None) -> "DataNode":
        """Each sample's "source_info" or "layout", as the bytes of a text."""
        return add_node("get_property", [self], {"key": key, "device": device or "cpu"})

    def source_info(self, *, device: str | None = None) -> "DataNode":
        """The file or record that each sample comes from, as the bytes of a text."""
        return self.property("source_info", device=device)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("fdiv")
    __floordiv__, __rfloordiv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitand")
    __or__, __ror__ = _both_ways("bitor")
    __xor__, __rxor__ = _both_ways("bitxor")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __lt__, __le__, __gt__, __ge__ = map(_operation, ("lt", "leq", "gt", "geq"))
    __neg__, __invert__, __abs__ = map(_operation, ("minus", "bitnot", "abs"))
    __hash__ = object.__hash__

    def __pos__(self) -> "DataNode":
        return self

    def __eq__(self, other: object) -> Any:
        return calculate("eq", self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return calculate("neq", self, other) if _is_operand(other) else NotImplemented

    def __getitem__(self, key: Any) -> "DataNode":
        with at_the_callers_line("subscript"):
            index, nodes, added = parse_key(key, DataNode)
        result = add_node("subscript", [self, *nodes], {"index": index}) if index else self
        return add_node("expand_dims", [result], added) if added else result

    def __iter__(self) -> NoReturn:
        # Without this, Python would index the node with 0, 1, 2 and so on for ever.
        raise _NotIterable(f"{self!r} is one result, so it cannot be unpacked or looped over. Index it instead.")

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            f"{self!r} has no value while the graph is being defined, so it cannot be a condition. For 'if', 'and', "
            "'or' and 'not' on each sample, pass enable_conditionals=True to pipeline_def; Python must be able to "
            "find the function's source."
        )

    def __repr__(self) -> str:
        return f"<output {self._index} of {spelled(self._call.op)} ({self._call.source})>"


# Whatever may stand for a node.
Operand = DataNode | ScalarConstant | float | Sequence[float] | np.ndarray | np.generic


def call_operator(op: str, parameters: Mapping[str, Any]) -> Any:
    """The body of every generated `fn` function, given its parameters by name."""
    args = dict(parameters)
    declared = catalogue()[op].inputs
    if declared and declared[0].most > 1:
        inputs = list(args.pop(declared[0].name))
    else:
        inputs = [*(args.pop(item.name) for item in declared), *args.pop("extra_inputs")]
        while inputs and inputs[-1] is None:
            inputs.pop()
    args |= args.pop("unknown")
    with at_the_callers_line(spelled(op)):
        first, *others = input_sets(inputs, (DataNode, Unmerged))
    origin, unnamed = object(), args | {"name": None}
    results = [
        add_node(op, first, args, origin=origin),
        *(add_node(op, each, unnamed, origin=origin) for each in others),
    ]
    return by_output(results)


class _NotIterable(ArgumentError, TypeError):
    """Also a TypeError, by which libraries tell that an object is not a sequence."""


class Unmerged:
    """What a variable holds after an `if` whose branches left it without one value. Using it is an error."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise ArgumentError(self.reason)

    def __repr__(self) -> str:
        return f"<no value: {self.reason}>"

    __bool__ = __call__ = __getitem__ = __iter__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = __str__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = gpu = cpu = refuse


class MissingName(ArgumentError, AttributeError):
    """Also an AttributeError, so that `hasattr(fn, name)` works."""


def missing_operator(group: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module of `fn`. It knows DALI's deprecated names, and refuses any other."""

    def find(name: str) -> Any:
        if name == "__path__" and group != "math":
            return []  # Python looks for submodules only of what has this
        op = f"{group}.{name}".lstrip(".")
        if (current := current_name(op)) != op and current in catalogue():
            module, _, function = f"feedline.fn.{current}".rpartition(".")
            return getattr(importlib.import_module(module), function)
        if any(known.startswith(f"{op}.") for known in dali_operators()):
            return importlib.import_module(f"feedline.fn.{op}")
        if op in dali_operators():
            advice = LACKING
        else:
            advice = f"Write {catalogue()[op].syntax}." if op in catalogue() else suggestion(op, catalogue())
        written = op if group == "math" else spelled(op)  # that module is no part of `fn`
        raise MissingName(f"{caller_location()}: unknown operator '{written}'. {advice}")

    return find


def add_node(op: str, inputs: Sequence[Any], given: Mapping[str, Any], feed: Any = None, origin: object = None) -> Any:
    """Check one call of an operator, and return its DataNode, or a list or a dictionary of them."""
    schema, source = catalogue()[op], caller_location()
    args = {key: without_tensors(value) for key, value in given.items()}
    device, name = args.pop("device", None), args.pop("name", None)
    with at_the_callers_line(spelled(op)):
        args = with_numbers(schema, current_arguments(schema, args))
        schema.check_input_count(len(inputs))
        for value in args.values():
            if isinstance(value, Unmerged):
                value.refuse()
        roles = (f"'{item.name}'" for item in schema.inputs for _ in range(item.most))
        nodes = [as_node(item, role) for item, role in zip(inputs, roles, strict=False)]
        args |= {arg.name: as_node(args[arg.name], f"'{arg.name}'") for arg in schema.args if _keeps_shape(arg, args)}
        if device is not None:
            check_value("device", device, "str", choices=list(DEVICES))
        if name is not None:
            check_value("name", name, "str")
        checked = schema.check_args({k: Ref(k) if isinstance(v, DataNode) else v for k, v in args.items()})
        if op == "batch_permutation" and not nodes:  # it draws among the rows of its branch
            nodes = [condition.args["predicate"] for condition, _ in open_branches.get()[-1:]]
        nodes = list(map(_in_open_branch, nodes))
        args |= {key: _in_open_branch(value) for key, value in args.items() if isinstance(value, DataNode)}
    if device is None and any(item.device == "gpu" for item in nodes):
        device = "gpu"
    outputs = [item.name for item in schema.outputs_for(checked, len(nodes))]
    checked = {key: args[key] if isinstance(value, Ref) else value for key, value in checked.items()}
    call = Call(op, nodes, checked, outputs, device, name, source, feed, origin=origin)
    if schema.role == "reader" and (made := made_readers.get()) is not None:
        made.append(call)
    # One that reads nothing, such as a draw, is the same in any branch.
    call.branches = open_branches.get() if call.reads() else ()
    results = [DataNode(call, index, "cpu" if device in (None, "cpu") else "gpu") for index in range(len(outputs))]
    if schema.keyed_by:
        return {item["name"]: result for item, result in zip(checked[schema.keyed_by], results, strict=True)}
    return results[0] if len(results) == 1 else results


def _keeps_shape(arg: ArgSchema, given: Mapping[str, Any]) -> bool:
    value = given.get(arg.name)
    return arg.tensor and (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0))


def as_node(value: Any, role: str) -> DataNode:
    """`value` itself, or a constant node that holds it."""
    if isinstance(value, DataNode):
        return value
    if isinstance(value, Unmerged):
        value.refuse()
    if not is_promotable(value):
        several = isinstance(value, list | tuple) and any(isinstance(item, DataNode) for item in value)
        hint = f" {_SEVERAL_NODES}" if several else ""
        raise ArgumentError(
            f"{role} must be the result of an operator, a number or an array, not {brief(value)}.{hint}"
        )
    return add_node("constant", [], promoted(value))


def Constant(
    value: Any,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    layout: str | None = None,
    device: str | None = None,
    **options: Any,
) -> Any:
    """A value that is the same for every sample. It is stored once, and uploaded to a GPU once.

    A bare number gives a ScalarConstant, and anything else a graph node.

    Args:
        value: A number, a flat list or an array. Without `dtype`, 64-bit arrays narrow to 32 bits.
        dtype: The type to convert to, by the rules of `fn.cast`. There are no float64 constants.
        shape: One number fills it. A list or an array must have as many values as it holds.
        layout: The names of the axes, such as "HWC".
        device: A hint: "cpu" or "gpu".
        options: `name`, and DALI's tuning arguments.
    """
    with at_the_callers_line("types.Constant"):
        if is_scalar(value) and not (layout or device or options) and _is_trivial(shape):
            return ScalarConstant(value, dtype)
        arguments = promoted(value, dtype, shape)
    return add_node("constant", [], {**arguments, "layout": layout, "device": device, **options})


def _is_trivial(shape: Any) -> bool:
    return shape is None or (isinstance(shape, list | tuple) and list(shape) in ([], [1]))


def _is_operand(value: object) -> bool:
    return isinstance(value, DataNode) or is_promotable(value)


def calculate(function: str, *operands: Any) -> DataNode:
    """Apply one of the operators `math.*`."""
    with at_the_callers_line(f"math.{function}"):
        inputs = [_as_operand(operand) for operand in operands]
    return add_node(f"math.{function}", inputs, {})


def _as_operand(value: Any) -> Any:
    if not isinstance(value, ScalarConstant):
        return value
    if type(value.value) is int:  # as an output it would saturate, but here that would go unseen
        require_fit(value.value, value.value, value.dtype.name.lower())
    if value.dtype == DALIDataType.FLOAT64:  # no constant is float64, but an operand may be
        return add_node("cast", [value.float32()], {"dtype": value.dtype})
    return value


@contextlib.contextmanager
def at_the_callers_line(what: str) -> Iterator[None]:
    """Put `what`, and the line that uses it, in front of an ArgumentError raised inside."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{what} ({caller_location()}): {error}") from None


def caller_location() -> str:
    """The file and line of the nearest frame outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, contextlib.__file__)):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "unknown line"


class Graph:
    """The calls that `outputs` depend on, in the order they were written."""

    def __init__(self, outputs: Iterable[DataNode]) -> None:
        self.outputs = list(outputs)
        for node in self.outputs:
            _require_visible(node, ())
        found: set[Call] = set()
        pending = list(self.outputs)
        while pending:
            if (call := pending.pop()._call) not in found:
                found.add(call)
                pending += call.reads()
        self.calls = {call: number for number, call in enumerate(sorted(found, key=lambda call: call.order))}

    def value_name(self, call: Call, index: int = 0) -> str:
        return f"{call.outputs[index]}_{self.calls[call]}"

    def lost_choices(self, readers: Sequence[Call]) -> Iterator[str]:
        """Warnings about those that are left out, though the others were perhaps meant to follow their choice."""
        kept = {name for call in readers if call in self.calls for name in call.args}
        for call in readers:
            for name in (name for name in _CHOOSING if name in call.args and name not in kept):
                yield (
                    f"{spelled(call.op)} ({call.source}): no output depends on it, so its '{name}' has no effect. For "
                    "the other readers to follow it, return one of its results."
                )

    def to_json(self) -> dict[str, Any]:
        nodes = list(map(self._node, self.calls))
        share_draws(nodes, [call.origin for call in self.calls], catalogue())
        return {"outputs": [self._name(node) for node in self.outputs], "nodes": nodes}

    def _name(self, node: DataNode) -> str:
        return self.value_name(node._call, node._index)

    def _node(self, call: Call) -> dict[str, Any]:
        node = {
            "op": call.op,
            "name": call.name,
            "device": call.device,
            "inputs": [self._name(item) for item in call.inputs],
            "args": {k: {"ref": self._name(v)} if isinstance(v, DataNode) else v for k, v in call.args.items()},
            "outputs": [self.value_name(call, index) for index in range(len(call.outputs))],
            "source": call.source,
        }
        return {key: value for key, value in node.items() if value}
