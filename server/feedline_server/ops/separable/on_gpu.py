"""Separable filters on a GPU: a launch over the batch for each axis of each term, through float32 scratch memory."""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, table_of
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.native.floats import SINGLE
from feedline_server.ops.common import borders
from feedline_server.ops.common.groups import THREADS, by_groups
from feedline_server.ops.separable.plan import Separable

_WIDTH = 4


def scratch_bytes(plan: Separable) -> int:
    return _copies(plan) * int(_room(plan).sum())


def filter_on_gpu(stream: Stream, plan: Separable, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    if not len(pieces := plan.placed(inputs[0], out)):
        return
    room, counts, weights = _room(plan), _counts(plan), stream.upload(plan.weights)
    copies = [stream.allocate(int(room.sum())) + np.cumsum(room) - room for _ in range(_copies(plan))]
    for term in range(plan.terms):
        values, dtype = pieces["source"], inputs[0].dtype
        for turn, axis in enumerate(range(3 - plan.axes, 3)):
            is_final = axis == 2 and term == plan.terms - 1
            # The last copy holds the sum of the terms so far.
            target, result_type = (
                (pieces["target"], out.dtype) if is_final else (copies[-1 if axis == 2 else turn], SINGLE)
            )
            table = table_of(
                source=values,
                target=target,
                earlier=copies[-1] if axis == 2 and term else np.zeros_like(counts),
                scale=pieces["scales"][:, term] if axis == 2 else np.ones(len(counts)),
                count=counts,
                length=pieces["lengths"][:, axis],
                stride=pieces["lengths"][:, axis + 1 :].prod(axis=1) * pieces["channels"],
                radius=pieces["radii"][:, term, axis],
                weights=weights + 4 * pieces["starts"][:, term, axis],
            )
            types = {"Pass": table.dtype, "In": dtype, "Out": result_type}
            kernel = Kernel.of("separable/axis.cu", "filter_axis", **types, **borders.KERNEL_NAMES)
            stream.launch(*by_groups(kernel, _WIDTH, counts), THREADS, [stream.upload(table)])
            values, dtype = target, result_type


def _copies(plan: Separable) -> int:
    return plan.axes - 1 + (plan.terms > 1)


def _counts(plan: Separable) -> np.ndarray:
    return plan.table["planes"] * plan.table["lengths"].prod(axis=1) * plan.table["channels"]


def _room(plan: Separable) -> np.ndarray:
    """The bytes of each piece in one copy, where it starts aligned."""
    return -(-_counts(plan) // _WIDTH) * _WIDTH * 4
