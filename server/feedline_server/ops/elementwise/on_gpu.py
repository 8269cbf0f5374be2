"""Evaluates an expression on a GPU, in one launch for the batch."""

from collections.abc import Sequence

import numpy as np

from feedline._core.schema import ENUMS
from feedline_server.graph.kernel import Kernel, Launch, Stream, once_a_plan, table_of
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.common.groups import THREADS, by_groups, group_width
from feedline_server.ops.elementwise.expression import Access, Broadcast, Expression, type_name

_TYPES = {type_name(dtype): dtype for dtype in map(np.dtype, ENUMS["dtype"])}


def evaluate_on_gpu(stream: Stream, plan: Broadcast, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    launch = _lay_out(plan, out)
    samples = launch.table_with(target=out.addresses, sources=np.array([item.addresses for item in inputs]).T)
    stream.launch(launch.kernel, launch.grid, THREADS, [stream.upload(samples)])


@once_a_plan
def _lay_out(plan: Broadcast, out: DeviceRagged) -> Launch:
    expression, unset = plan.expression, np.zeros(plan.strides.shape[:2], np.int64)
    samples = table_of(target=unset[:, 0], count=out.counts, sources=unset, extents=plan.extents, strides=plan.strides)
    streamed = [dtype for dtype, way in zip(expression.inputs, expression.access, strict=True) if way is Access.ALIKE]
    types = {"Sample": samples.dtype, "Out": out.dtype, **_TYPES}
    kernel = Kernel.of("elementwise/expression.cu", "evaluate", _body(expression), **types)
    return Launch(*by_groups(kernel, group_width([*streamed, out.dtype]), out.counts), samples)


def _body(expression: Expression) -> str:
    count = len(expression.inputs)
    loads = [
        f"const auto x{number} = {access.name.lower()}<{type_name(dtype)}>(sample, {number}, group);"
        for number, (dtype, access) in enumerate(zip(expression.inputs, expression.access, strict=True))
    ]
    statements = [
        *(f"v{number} = x{number}[i]" for number in range(count)),
        *expression.statements(lambda value, source, target: f"convert<{type_name(target)}>({value})"),
    ]
    loop = [f"const auto {statement};" for statement in statements] + [f"result[i] = v{len(statements) - 1};"]
    return "\n".join([*loads, "#pragma unroll", "for (int i = 0; i < WIDTH; i++) {", *loop, "}"])
