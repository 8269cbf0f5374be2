"""Evaluates an expression on a GPU, in one launch for the batch."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, table_of
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.elementwise.expression import Access, Broadcast, Expression, type_name
from feedline_server.ops.groups import group_width, launch_by_groups

_FILE = Path(__file__).with_name("expression.cu")


def evaluate_on_gpu(stream: Stream, plan: Broadcast, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    sources = np.stack([item.addresses for item in inputs], axis=1)
    samples = table_of(
        target=out.addresses, count=out.counts, sources=sources, extents=plan.extents, strides=plan.strides
    )
    streamed = [
        item.dtype for item, access in zip(inputs, plan.expression.access, strict=True) if access is Access.ALIKE
    ]
    kernel = Kernel(_FILE, "evaluate", (("Sample", samples.dtype), ("Out", out.dtype)), _body(plan.expression))
    launch_by_groups(stream, kernel, group_width([*streamed, out.dtype]), out.counts, [stream.upload(samples)])


@functools.lru_cache(1024)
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
