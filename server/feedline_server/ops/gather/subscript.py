"""subscript: what `node[...]` does."""

import re

import numpy as np

from feedline._core.schema import brief
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Needs, Plan, operator
from feedline_server.graph.ragged import MAX_AXES, Extents, Spec
from feedline_server.ops.common.axes import dense_strides
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window

_PART = re.compile(r"(-?[0-9]{1,30}|\$[0-9]{1,2})?")


@operator("subscript", syntax="node[...]")
class Subscript(Gather):
    """Index each sample as Python does. Python spells it `node[...]`.

    An index, or any part of a slice, may be an operator's result. As in DALI, `None` acts as `:`, `feedline.newaxis`
    adds an axis, and `...` is not supported.
    """

    data = Input("Any tensors.")
    numbers = Input("Integer scalars that `index` uses.", optional=True, host_needs=Needs.DATA, most=3 * MAX_AXES)

    index: str = Arg("str", 'What is between the brackets, with `$N` for input N: "0, $1:, ::-1".', required=True)

    def check(self) -> None:
        self._numbers = [PerSample.of_input("an index", value, many=False) for value in self.node.inputs[1:]]
        self.items = [[part.strip() for part in item.split(":")] for item in self.index.split(",")]
        for item in self.items:
            if item == [""] or len(item) > 3 or not all(map(_PART.fullmatch, item)):
                raise ArgumentError(f"{brief(':'.join(item))} in 'index' is neither an integer nor a slice.")
            for part in item:
                if part.startswith("$") and not 1 <= int(part[1:]) <= len(self._numbers):
                    raise ArgumentError(f"'index' uses {part}, but {len(self._numbers)} inputs follow the data.")

    def infer(self, *inputs: Spec) -> Spec:
        source = inputs[0]
        if len(self.items) > source.ndim:
            raise ArgumentError(f"there are {len(self.items)} indices, but the samples have {source.ndim} axes.")
        for numbers, spec in zip(self._numbers, inputs[1:], strict=True):
            if spec.dtype.kind not in "iu" or spec.ndim:
                raise ArgumentError(
                    f"an index must be an integer scalar, not {spec.dtype} of shape {list(spec.shape)}."
                )
            numbers.supplied_by(spec)
        kept = self._kept(source.ndim)
        layout = "".join(name for name, stays in zip(source.layout, kept, strict=False) if stays)
        return Spec.from_extents(source.dtype, self._ranges(None, source.extents())[2][:, kept], layout)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        shapes = inputs[0].shapes
        starts, steps, counts = self._ranges(batch, shapes.astype(np.float64))
        # Where nothing or one element is taken, the start or the step may be any number.
        starts, steps = (np.where(counts > n, part, 0).astype(np.int64) for n, part in enumerate((starts, steps)))
        strides, kept = dense_strides(shapes), self._kept(shapes.shape[1])
        window = Window.strided(counts[:, kept], (strides * steps)[:, kept], (strides * starts).sum(axis=1))
        return Plan(counts[:, kept], window)

    def _kept(self, ndim: int) -> list[bool]:
        return [axis >= len(self.items) or len(self.items[axis]) > 1 for axis in range(ndim)]

    def _ranges(self, batch: Batch | None, lengths: np.ndarray) -> np.ndarray:
        """The starts, the steps and the counts."""
        ranges = np.stack([np.zeros_like(lengths), np.ones_like(lengths), lengths])
        for axis, item in enumerate(self.items):
            parts = [self._number(batch, part, len(lengths)) for part in item]
            if len(parts) > 1:
                ranges[:, :, axis] = _slice(axis, lengths[:, axis], *parts)
            else:
                ranges[0, :, axis], ranges[2, :, axis] = _position(axis, lengths[:, axis], parts[0]), 1
        return ranges

    def _number(self, batch: Batch | None, part: str, rows: int) -> np.ndarray | None:
        if part.startswith("$"):
            return self._numbers[int(part[1:]) - 1].values(batch)
        return np.full(rows, float(part)) if part else None


def outside_axis(index: float, axis: int, length: float) -> str:
    return f"the index {index:.0f} is outside axis {axis}, whose extent is {length:.0f}."


def _position(axis: int, length: np.ndarray, index: np.ndarray | None) -> np.ndarray:
    assert index is not None
    refuse_rows((index < -length) | (index >= length), lambda row: outside_axis(index[row], axis, length[row]))
    return np.where(index < 0, index + length, index)


def _slice(
    axis: int, length: np.ndarray, start: np.ndarray | None, stop: np.ndarray | None, step: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    step = np.ones_like(length) if step is None else step
    refuse_rows(step == 0, lambda row: f"the step along axis {axis} is 0.")
    backward = step < 0
    first, beyond = np.where(backward, length - 1, 0), np.where(backward, -1, length)

    def placed(end: np.ndarray) -> np.ndarray:
        return np.clip(np.where(end < 0, end + length, end), np.minimum(first, beyond), length - backward)

    start, stop = first if start is None else placed(start), beyond if stop is None else placed(stop)
    return start, step, np.maximum(np.ceil((stop - start) / step), 0)
