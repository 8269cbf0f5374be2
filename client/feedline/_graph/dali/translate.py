"""Turns a pipeline that DALI serialized into Feedline's JSON form.

Operators and arguments have the same names on both sides, so the catalogue drives it: an operator that Feedline gains
loads without a change here. All that cannot be translated is gathered, and refused in one message.
"""

import functools
from typing import Any

from feedline._core.json_formats import UNFILTERED_FORMAT
from feedline._core.schema import ArgSchema, OperatorSchema, Ref, brief
from feedline._graph.catalogue import catalogue, role_of, spelled
from feedline._graph.dali import wire
from feedline._graph.dali.names import current_arguments, current_name, dali_operators, is_refused
from feedline._graph.dali.rewrites import REWRITES, DaliStep
from feedline._graph.input_sets import share_draws
from feedline.errors import ArgumentError, LimitError

# The schemas behind Python's syntax, and others that have no function of their own.
_HIDDEN_SCHEMAS = {
    "_ArithmeticGenericOp": "math",
    "_Shape": "shapes",
    "_SubscriptDimCheck": "subscript",
    "_TensorSubscript": "subscript",
    "_TFRecordReader": "readers.tfrecord",
    "readers___TFRecord": "readers.tfrecord",
    "_conditional__Merge": "conditional.merge",
    "_conditional__Not_": "conditional.not",
    "_conditional__Split": "conditional.split",
    "_conditional__ValidateLogical": "conditional.operand",
}
# What DALI notes of any operator for its messages and its executor.
_NOTES = {
    *("_display_name", "_module", "_origin_stack_line", "_origin_stack_name", "_pipeline_internal", "preserve_name"),
    *("checkpointing", "default_cuda_stream_priority", "inplace", "max_batch_size", "num_threads"),
}
# No real graph comes near these. They bound the work and the message for a damaged one.
_MOST_OPERATORS = 10_000
_MOST_UNSUPPORTED = 500
_MOST_PLACES = 3


class _Unsupported:
    """What stands in the way of a pipeline, each thing once, with the places that use it."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, step: DaliStep, what: str) -> None:
        if len(self._places) < _MOST_UNSUPPORTED:
            title = spelled(step.op) if step.op in catalogue() or step.op in dali_operators() else step.op
            self._places.setdefault((title, what), {})[step.source] = None

    def refuse(self) -> None:
        lines = []
        for (title, what), places in self._places.items():
            shown = [*list(places)[:_MOST_PLACES], *["..."] * (len(places) > _MOST_PLACES)]
            lines.append(f"\n  {title} ({', '.join(shown)}): {what}")
        if lines:
            raise ArgumentError(
                f"this DALI pipeline uses what Feedline lacks:{''.join(lines)}\n"
                "Replace these or leave them out. docs/reference/dali-operators.md lists what Feedline has."
            )


def translate(data: bytes) -> dict[str, Any]:
    pipeline, unsupported = wire.parse(data), _Unsupported()
    if (size := max(len(pipeline.op), len(pipeline.pipe_outputs))) > _MOST_OPERATORS:
        raise LimitError(f"the pipeline has {size:,} operators or outputs, and the limit is {_MOST_OPERATORS:,}.")
    steps = _with_numbers_split([step for op in pipeline.op for step in _translated(_read(op), unsupported)])
    producers = {value: step for step in steps for value in step.outputs}
    outputs = []
    for position, output in enumerate(pipeline.pipe_outputs):
        value = wire.text(output.name)
        if last := _last_step(position, output, _look_up(producers, value)):
            steps += _translated(last, unsupported)
            (value,) = last.outputs
        outputs.append(value)
    unsupported.refuse()
    names = _value_names(steps)
    nodes = [_node(step, names) for step in steps]
    share_draws(nodes, [step.origin for step in steps], catalogue())
    depths = {"cpu_size": pipeline.prefetch_queue_depth_cpu or 2, "gpu_size": pipeline.prefetch_queue_depth_gpu or 2}
    return {
        "format": UNFILTERED_FORMAT,  # whose defaults are all DALI's
        "batch_size": pipeline.batch_size,
        **({"seed": pipeline.seed} if pipeline.HasField("seed") and pipeline.seed >= 0 else {}),
        "prefetch_queue_depth": depths,
        "outputs": [names[value] for value in outputs],
        "nodes": nodes,
    }


@functools.cache
def _operator_of_schema() -> dict[str, str]:
    return {item.schema: current_name(name) for name, item in dali_operators().items()} | _HIDDEN_SCHEMAS


def _read(op: Any) -> DaliStep:
    schema, instance = wire.text(op.name), wire.text(op.inst_name)
    given = [(name, wire.value_of(arg)) for arg in op.args if (name := wire.text(arg.name)) not in _NOTES]
    given += [(wire.text(edge.arg_name), Ref(wire.text(edge.name))) for edge in op.input if edge.is_argument_input]
    if len(args := dict(given)) != len(given):
        raise wire.damaged(f"{brief(instance or schema)} has an argument twice")
    source = _users_line(args.pop("_origin_stack_filename", None), args.pop("_origin_stack_lineno", None))
    device = args.pop("device", "cpu")
    return DaliStep(
        _operator_of_schema().get(schema, brief(schema)),
        [wire.text(edge.name) for edge in op.input if not edge.is_argument_input],
        args,
        [wire.text(edge.name) for edge in op.output] or [instance],
        (source or instance or schema)[:200],
        # DALI's own names start with two underscores. An external source is fed by its name, whoever chose it.
        instance if schema == "ExternalSource" or not instance.startswith("__") else None,
        None if device == "cpu" else device,
        op.logical_id if op.HasField("logical_id") and op.logical_id >= 0 else None,
    )


def _users_line(files: Any, lines: Any) -> str | None:
    """The innermost frame of a stack that is not in DALI itself."""
    if not (isinstance(files, list) and isinstance(lines, list)):
        return None
    frames = [(str(file), line) for file, line in zip(files, lines, strict=False) if "/nvidia/dali/" not in str(file)]
    return next((f"{file.rpartition('/')[2]}:{line}" for file, line in reversed(frames)), None)


def _translated(step: DaliStep, unsupported: _Unsupported) -> list[DaliStep]:
    """The step with its arguments in their JSON spelling, after any that it needs."""
    try:
        if step.op in REWRITES:
            REWRITES[step.op](step)
        if (schema := catalogue().get(step.op)) is None:
            unsupported.add(step, "the operator is missing.")
            return [step]
        step.args = _arguments(step, schema, unsupported)
        schema.check_input_count(len(step.inputs))
    except ArgumentError as error:
        unsupported.add(step, str(error))
    return [*(part for helper in step.helpers for part in _translated(helper, unsupported)), step]


def _arguments(step: DaliStep, schema: OperatorSchema, unsupported: _Unsupported) -> dict[str, Any]:
    declared, checked = {arg.name: arg for arg in schema.args}, {}
    for name, value in current_arguments(schema, step.args).items():
        if (arg := declared.get(name)) is None:
            unsupported.add(step, f"the argument {brief(name)} is missing.")
            continue
        try:
            value = arg.check(_as_written(arg, value))
        except ArgumentError as error:
            unsupported.add(step, str(error))
            continue
        if value is not None and value != arg.default:
            checked[name] = value
            if is_refused(arg):
                unsupported.add(step, f"the argument '{name}' is missing. {arg.doc}")
    return checked


def _as_written(arg: ArgSchema, value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and not arg.many and arg.kind != "feature":
        (value,) = value
    return None if arg.kind == "dtype" and value == -1 else value


def _with_numbers_split(steps: list[DaliStep]) -> list[DaliStep]:
    """All that a node in a branch reads must be in that branch, but DALI keeps an expression's numbers inside it."""
    branches: dict[str, tuple[Ref, int] | None] = {}  # the innermost one: its predicate, and which output of a split
    result = []
    for step in steps:
        refs = [value.name for value in step.args.values() if isinstance(value, Ref)]
        branch = next(filter(None, map(branches.get, refs + step.inputs)), None)
        if branch and role_of(step.op) == "arithmetic":
            for place, value in enumerate(step.inputs):
                if not branches.get(value):
                    sides = [f"{step.outputs[0]}\0{place} {side}" for side in ("true", "false")]
                    result.append(DaliStep("conditional.split", [value], {"predicate": branch[0]}, sides, step.source))
                    step.inputs[place] = sides[branch[1]]
        own = [branch] * len(step.outputs)
        if isinstance(predicate := step.args.get("predicate"), Ref):
            own = [(predicate, 0), (predicate, 1)] if step.op == "conditional.split" else [branches.get(predicate.name)]
        branches.update(zip(step.outputs, own, strict=False))
        result.append(step)
    return result


def _last_step(position: int, output: Any, producer: DaliStep) -> DaliStep | None:
    """One that records an output's final `.gpu()` or `.cpu()`, and checks what was declared of it."""
    declared = {key: getattr(output, key) for key in ("dtype", "ndim") if output.HasField(key)}
    declared = {key: number for key, number in declared.items() if number != -1}
    declared |= {"layout": wire.text(output.layout)} if output.layout else {}
    on_gpu = output.device == b"gpu"
    if not declared and on_gpu == (producer.device is not None):
        return None
    op, args = ("check_output", {"position": position, **declared}) if declared else ("copy", {})
    value, device = wire.text(output.name), "gpu" if on_gpu else None
    return DaliStep(op, [value], args, [f"\0output {position}"], producer.source, device=device)


def _value_names(steps: list[DaliStep]) -> dict[str, str]:
    """Names as the Python front end gives them. DALI's can differ between two definitions of one graph."""
    names: dict[str, str] = {}
    for number, step in enumerate(steps):
        declared = catalogue()[step.op].outputs_for(step.args, len(step.inputs))
        if len(declared) != len(step.outputs):
            raise wire.damaged(f"{spelled(step.op)} ({step.source}) has {len(step.outputs)} outputs")
        for value, output in zip(step.outputs, declared, strict=True):
            if value in names:
                raise wire.damaged(f"two operators produce {brief(value)}")
            names[value] = f"{output.name}_{number}"
    return names


def _node(step: DaliStep, names: dict[str, str]) -> dict[str, Any]:
    node = {
        "op": step.op,
        "name": step.name,
        "device": step.device,
        "inputs": [_look_up(names, value) for value in step.inputs],
        "args": {k: {"ref": _look_up(names, v.name)} if isinstance(v, Ref) else v for k, v in step.args.items()},
        "outputs": [names[value] for value in step.outputs],
        "source": step.source,
    }
    return {key: value for key, value in node.items() if value}


def _look_up(by_value: dict[str, Any], value: str) -> Any:
    if value not in by_value:
        raise wire.damaged(f"no operator produces {brief(value)}")
    return by_value[value]
