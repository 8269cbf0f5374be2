"""Evaluates an expression on the CPU, in one pass over memory.

Only a flat loop is compiled for each expression, which takes a fraction of a second. A driver that is compiled once
feeds it, and first writes out each broadcast operand, a block at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.native.generated import Loops
from feedline_server.native.primitives import call_loop, native
from feedline_server.native.strided_copy import copy_box
from feedline_server.ops.elementwise.expression import Access, Broadcast, Expression, type_name
from feedline_server.ops.elementwise.scalars import NAMES

# Elements. A few operands of this many stay in the first two caches.
_BLOCK = 4096
_ALIKE, _STRIDED = int(Access.ALIKE), int(Access.STRIDED)


def evaluate_on_cpu(plan: Broadcast, inputs: Sequence[Ragged], out: Ragged) -> None:
    expression = plan.expression
    addresses = np.stack([item.addresses for item in (*inputs, out)], axis=1)
    sizes = np.array([item.dtype.itemsize for item in (*inputs, out)], np.int64)
    access = np.array([*expression.access, Access.ALIKE], np.int64)
    loop = _loops[expression]
    if Access.STRIDED in expression.access:
        _by_blocks(loop.address, addresses, sizes, access, plan.extents, plan.strides * sizes[:-1, None])
    else:
        _by_samples(loop.address, addresses, out.counts)


def _write_loop(expression: Expression) -> Any:
    before: list[str] = []
    inside: list[str] = []
    for number, (dtype, access) in enumerate(zip(expression.inputs, expression.access, strict=True)):
        before.append(f"p{number} = pointer(addresses[{number}], {_stored_as(dtype)})")
        load = f"v{number} = {type_name(dtype)}(p{number}[{'0' if access is Access.SINGLE else 'i'}])"
        (before if access is Access.SINGLE else inside).append(load)
    result = len(expression.inputs) + len(expression.terms) - 1
    lines = [
        "def loop(addresses, count):",
        *(f"    {line}" for line in before),
        f"    target = pointer(addresses[{len(expression.inputs)}], {_stored_as(expression.terms[-1].dtype)})",
        "    for i in range(count):",
        *(f"        {line}" for line in [*inside, *expression.statements(_conversion), f"target[i] = v{result}"]),
    ]
    scope = dict(NAMES)
    exec("\n".join(lines), scope)  # noqa: S102, for an Expression holds no text of a user's
    return scope["loop"]


_loops = Loops(_write_loop)


def _stored_as(dtype: np.dtype) -> str:
    return "uint8" if dtype.kind == "b" else dtype.name


def _conversion(value: str, source: np.dtype, target: np.dtype) -> str:
    """The rules of convert.py, as a formula."""
    if source == target:
        return value
    if source == np.float16:
        return _conversion(f"from_half({value})", np.dtype(np.float32), target)
    if target == np.float16:
        return f"double_to_half({value})" if source == np.float64 else f"to_half(float32({value}))"
    if target.kind == "f" or source.kind == "b":
        return value
    if target.kind == "b":
        return f"fabs({value}) >= 0.5" if source.kind == "f" else value
    limits = np.iinfo(target)
    if source.kind != "f":
        own = np.iinfo(source)
        low, high = (f"{source}({end})" for end in (max(limits.min, own.min), min(limits.max, own.max)))
        return f"select({value} < {low}, {low}, select({value} > {high}, {high}, {value}))"
    whole, low, high = f"round_half_away({value})", f"{target}({limits.min})", f"{target}({limits.max})"
    not_above = f"select({whole} > {source}({limits.min}.0), {target}({whole}), {low})"
    number = f"select({whole} >= {source}({limits.max}.0), {high}, {not_above})"
    return f"select({value} == {value}, {number}, {target}(0))"


@native
def _by_samples(loop: int, addresses: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(counts)):
        call_loop(loop, addresses[row], counts[row])


@native
def _by_blocks(
    loop: int, addresses: np.ndarray, sizes: np.ndarray, access: np.ndarray, extents: np.ndarray, steps: np.ndarray
) -> None:
    """A block is some positions of the axis `cut`, and all of the later axes."""
    operands, rank = len(sizes), extents.shape[1]
    buffers = np.empty((operands, _BLOCK), np.int64)
    feed, held = np.empty(operands, np.int64), np.empty((operands, 2), np.int64)
    dense = np.empty((operands, rank), np.int64)
    for row in range(len(extents)):
        box = extents[row].copy()
        cut, tail, total = rank - 1, 1, 1
        for axis in range(rank - 1, -1, -1):
            for operand in range(operands):
                dense[operand, axis] = total * sizes[operand]
            if total <= _BLOCK:
                cut, tail = axis, total
            total *= box[axis]
        done, length = 0, box[cut]
        held[:] = 0
        while done < total:
            box[cut] = min(_BLOCK // tail, length - done // tail % length)
            for operand in range(operands):
                feed[operand] = addresses[row, operand] + done * sizes[operand] * (access[operand] == _ALIKE)
                if access[operand] != _STRIDED:
                    continue
                source, rest = feed[operand], done // tail
                for axis in range(cut, -1, -1):
                    rest, index = divmod(rest, extents[row, axis])
                    source += index * steps[row, operand, axis]
                feed[operand] = buffers[operand].ctypes.data
                # A value for each channel, the usual case, is written out only once.
                if held[operand, 0] != source or held[operand, 1] < box[cut]:
                    held[operand, 0], held[operand, 1] = source, box[cut]
                    own = steps[row, operand, cut:]
                    copy_box(feed[operand], dense[operand, cut:], source, own, box[cut:], sizes[operand])
            call_loop(loop, feed, box[cut] * tail)
            done += box[cut] * tail
