"""coord_transform"""

from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.convert import convert
from feedline_server.ops.common.frames import Frames, require_sequences, shape_of_one
from feedline_server.ops.transforms.matrices import diagonal

_TYPES = [*INTEGERS, "float32"]
_MOST_COMPONENTS = 64
# Bounds NumPy's temporaries.
_POINTS_AT_ONCE = 1 << 13


def _numbers(doc: str) -> PerSample:
    return Arg("float", doc, many=True, per_sample=True, tensor=True)


@operator("coord_transform")
class CoordTransform(HostOperator):
    """Compute `M @ point + T` for each point, in float32, on the host.

    A matrix may be given as its rows end to end, or as one number for a diagonal. The arguments may differ between
    frames, if `per_frame` marks them.
    """

    points = Input("Integers or float32. The last axis holds a point's components.", host_needs=Needs.DATA)
    result = Output("The points, with a component for each row of the matrix.")

    M = _numbers("The matrix, with a column for each component. The default is the identity.")
    T = _numbers("The translation: a number for each row of `M`, or one for all.")
    MT = _numbers("Both in one matrix, with `T` as its last column, as `transforms.*` give them.")
    dtype: np.dtype = Arg("dtype", "The type to convert the result to, as `cast` does.", "float32", choices=_TYPES)

    def check(self) -> None:
        self.refuse_together("MT", "M T")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, _TYPES)
        if source.ndim <= source.layout.startswith("F"):
            raise ArgumentError("the input has no axis for the components of its points. Add one with fn.expand_dims.")
        given = [self.M, self.T, self.MT]
        require_sequences(given, source.layout)
        components = source.shape[-1]
        if components is not None and all(None not in shape_of_one(argument) for argument in given):
            components = self._affine(Frames(None, given), components)[0].shape[1]
        elif self.M.given or self.MT.given:
            shape = shape_of_one(self.M if self.M.given else self.MT)
            components = shape[0] if len(shape) == 2 and shape[1] not in (1, None) else None
        return replace(source, dtype=self.dtype, shape=(*source.shape[:-1], components))

    def compute(self, batch: Batch, source: Ragged) -> Ragged:
        lengths, shapes = source.shapes[:, -1], source.shapes.copy()
        refuse_rows(
            lengths != lengths[0],
            lambda row: f"its points have {lengths[row]} components, and those of another sample {lengths[0]}.",
        )
        frames = Frames(batch, [self.M, self.T, self.MT], shapes[:, 0])
        linear, offsets = map(as_single, self._affine(frames, int(lengths[0])))
        shapes[:, -1] = linear.shape[1]
        result = batch.room_for(Extents.of(Spec(self.dtype, (), source.layout), shapes))
        points, targets = source.spread().data.reshape(-1, lengths[0]), result.data.reshape(-1, linear.shape[1])
        ends = np.cumsum((source.counts // lengths)[frames.samples] // frames.counts[frames.samples])
        for start in range(0, len(points), _POINTS_AT_ONCE):
            part = points[start : start + _POINTS_AT_ONCE].astype(np.float32)
            rows = np.searchsorted(ends, np.arange(start, start + len(part)), side="right")
            with np.errstate(over="ignore", invalid="ignore"):
                products = sum(linear[rows, :, column] * part[:, column, None] for column in range(lengths[0]))
                targets[start : start + len(part)] = convert(products + offsets[rows], self.dtype)
        return result

    def _affine(self, frames: Frames, components: int) -> tuple[np.ndarray, np.ndarray]:
        _require_few(components)
        matrix, columns = (self.MT, components + 1) if self.MT.given else (self.M, components)
        values = frames.values(matrix) if matrix.given else np.ones((len(frames), 1))
        if values.shape[1] == 1:
            values = diagonal(np.repeat(values, components, axis=1))
        elif values.shape[1] % columns:
            raise ArgumentError(
                f"'{matrix.name}' has {values.shape[1]} values, but points of {components} components need rows of "
                f"{columns}."
            )
        else:
            values = frames.matrices(matrix, _require_few(values.shape[1] // columns), columns)
        offsets = values[:, :, components:].sum(axis=2)
        if self.T.given:
            offsets += frames.vectors(self.T, 1, values.shape[1])
        return values[:, :, :components], offsets


def _require_few(components: int) -> int:
    if not 1 <= components <= _MOST_COMPONENTS:
        raise ArgumentError(f"a point has 1 to {_MOST_COMPONENTS} components, along the last axis, not {components}.")
    return components
