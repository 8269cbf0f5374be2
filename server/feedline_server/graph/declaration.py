"""How an operator is declared. Its Python function, checks, REST listing and reference all come from this.

Operators hold no state that a result depends on, and one instance serves many threads. The engine owns
buffers, threads and streams. docs/internals/kernels.md walks through adding one.
"""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from feedline._core.schema import ArgSchema, InputSchema, OperatorSchema, OutputSchema, Role
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single
from feedline_server.graph.document import Node
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, Stored

REGISTRY: dict[str, type["Operator"]] = {}


class Needs(enum.Enum):
    """What the host stage must have of an input."""

    SHAPES = enum.auto()
    DATA = enum.auto()  # the input is then computed on the CPU, even on a GPU worker


@dataclass(frozen=True)
class Input:
    doc: str
    optional: bool = False
    host_needs: Needs = Needs.SHAPES
    most: int = 1  # how often the last input may be given


@dataclass(frozen=True)
class Output:
    doc: str
    only_if: str | None = None
    for_each: str | None = None


def Arg(kind: str, doc: str, default: Any = None, name: str = "", **rules: Any) -> Any:
    """Declare an argument; `rules` are fields of ArgSchema.

    On an instance the attribute holds the value: a PerSample if `per_sample`, and a NumPy dtype for the
    kind "dtype". `name` is for an argument that cannot be called as its attribute is, because a method is.
    """
    return ArgSchema(name, kind, doc, default, **rules)


def Ignored(kind: str, default: Any = None, many: bool = False) -> Any:
    """Declare an argument that only tunes DALI. Never use it for one that can change a result."""
    return ArgSchema("", kind, "Accepted for DALI's sake; has no effect.", default, many=many, ignored=True)


class Operator:
    """One that is not registered serves only in a Lowering, and has the arguments given there as attributes."""

    schema: ClassVar[OperatorSchema] = OperatorSchema("", "", [], [], [])
    declared_inputs: ClassVar[Sequence[Input]] = ()
    attributes: ClassVar[Mapping[str, str]] = {}  # of each argument, by its name
    role: ClassVar[Role | None] = None

    # Unless it reads values on the host, its plan follows from its inputs' shapes alone, and so may be used again.
    follows_shapes: ClassVar[bool] = False
    # Its defaults or checks depend on what the pipeline does with its outputs, so it is given `consumers`.
    needs_consumers: ClassVar[bool] = False
    consumers: Sequence[Sequence["Operator | None"]]  # of each output; None stands for the pipeline's outputs

    bytes_per_sample_hint = Ignored("int", [0], many=True)
    preserve = Ignored("bool", False)

    def __init__(self, node: Node) -> None:
        self.node = node
        vars(self).update({self.attributes.get(name, name): value for name, value in node.args.items()})
        for arg in self.schema.args:
            setattr(self, self.attributes[arg.name], _bind(arg, node.args.get(arg.name, arg.default)))

    def check(self) -> None:
        """Raise ArgumentError if the arguments contradict each other."""

    # Here and below, `**_` lets a subclass name its inputs: mypy then takes any parameters in place of these.
    def infer(self, *inputs: Any, **_: Any) -> Spec | tuple[Spec, ...]:
        """Describe the outputs from the inputs' Specs, or raise ArgumentError if those can never work."""
        raise NotImplementedError

    def split(self) -> Sequence["Operator"]:
        """The operators that give this one's outputs, if a kernel gives only the first."""
        return [self]

    def describe_outputs(self, specs: Mapping[str, Spec]) -> tuple[Spec, ...]:
        """`infer`, after showing each per-sample argument what supplies it."""
        for argument, value in self.node.refs.items():
            getattr(self, argument).supplied_by(specs[value])
        results = as_tuple(self.infer(*(specs[value] for value in self.node.inputs)))
        # A result that was modelled on a constant input does not hold that constant's numbers.
        return tuple(replace(spec, value=None) for spec in results) if self.node.inputs else results

    def host_reads(self) -> list[str]:
        """The values whose data this operator reads in the host stage."""
        declared = (item for item in self.declared_inputs for _ in range(item.most))
        pairs = zip(self.node.inputs, declared, strict=False)
        return [*(name for name, item in pairs if item.host_needs is Needs.DATA), *self.node.refs.values()]

    def refuse_together(self, *groups: str) -> None:
        """Raise if arguments of more than one group were given. A group is names separated by spaces."""
        given = [found[0] for group in groups if (found := [n for n in group.split() if n in self.node.args])]
        if len(given) > 1:
            raise ArgumentError(f"'{given[0]}' and '{given[1]}' exclude each other. Give one of them.")


class HostOperator(Operator):
    """Computes a whole batch in the host stage, on every kind of worker: readers and random numbers."""

    def compute(self, batch: Batch, *inputs: Any, **_: Any) -> Stored | tuple[Stored, ...]:
        raise NotImplementedError


class ViewOperator(Operator):
    """Has one output, which is the memory of its first input under another description. Nothing runs."""

    follows_shapes = True

    def shapes(self, batch: Batch, *inputs: Any, **_: Any) -> np.ndarray:
        """Each sample must keep its size in bytes."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plan:
    shapes: np.ndarray  # of the output, a row for each sample
    params: Any = None  # whatever the kernels need; if not None, it can be sliced by rows


class KernelOperator(Operator):
    """Has one output, planned in the host stage and filled in by a kernel."""

    # It reads the whole batch at once, and its result is one sample that all rows share.
    across_batch: ClassVar[bool] = False
    # A sample of its result may come from any row. So `cpu` gets whole inputs, and only `params` and `out` are a run's.
    reads_other_rows: ClassVar[bool] = False
    # It reads no more of its inputs than it writes, so their size says nothing of its work.
    copies_a_part: ClassVar[bool] = False

    def plan(self, batch: Batch, *inputs: Any, **_: Any) -> Plan:
        """Work out the batch's shapes and parameters with whole-batch NumPy."""
        raise NotImplementedError

    def params_for_run(self, params: Any, rows_of: Callable[[str], slice]) -> Any:
        """`rows_of` gives the rows that a value has in the run."""
        return None if params is None else params[rows_of(self.node.outputs[0])]

    def cpu(self, params: Any, inputs: Sequence[Ragged], out: Ragged, /) -> None:
        """Compute a run of samples, on a pool thread, in code that releases the GIL."""
        raise NotImplementedError

    def plan_for_gpu(self, batch: Batch, params: Any, inputs: Sequence[Any], result: Extents) -> tuple[Any, int]:
        """The part of the host stage that only `gpu` needs. Returns its params, and its scratch memory in bytes."""
        return params, 0

    def gpu(self, stream: Stream, params: Any, inputs: Sequence[DeviceRagged], out: DeviceRagged, /) -> None:
        """Queue the whole batch. Sizes belong in the arguments, never in the kernel's constants."""
        raise NotImplementedError

    def review(self, params: Any) -> bool:
        """Look at what the GPU's finished kernels reported. Return whether the batch must be queued once more."""
        return False


_Declared = TypeVar("_Declared", bound=type[Operator])


def operator(name: str, syntax: str | None = None) -> Callable[[_Declared], _Declared]:
    """Register a class as `fn.<name>`, or as what Python spells `syntax`."""

    def register(cls: _Declared) -> _Declared:
        members: dict[str, Any] = {}
        for base in cls.__mro__:
            members |= {key: value for key, value in vars(base).items() if key not in members}
        inputs = {key: item for key, item in members.items() if isinstance(item, Input)}
        outputs = {key: item for key, item in members.items() if isinstance(item, Output)}
        cls.attributes = {item.name or key: key for key, item in members.items() if isinstance(item, ArgSchema)}
        args = [replace(members[key], name=argument) for argument, key in cls.attributes.items()]
        cls.declared_inputs = list(inputs.values())
        cls.schema = OperatorSchema(
            name,
            inspect.getdoc(cls) or "",
            [InputSchema(key, item.doc, item.optional, item.most) for key, item in inputs.items()],
            [OutputSchema(key, item.doc, item.only_if, item.for_each) for key, item in outputs.items()],
            sorted(args, key=lambda arg: arg.ignored),
            syntax,
            cls.role,
        )
        REGISTRY[name] = cls
        return cls

    return register


def _bind(arg: ArgSchema, value: Any) -> Any:
    if arg.per_sample:
        return PerSample(arg, value)
    if not arg.finite and value is not None:
        return as_single(value)
    return np.dtype(value) if arg.kind == "dtype" and not arg.many and value is not None else value


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
