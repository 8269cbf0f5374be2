"""transforms.*"""

import functools

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.common.axes import require_type, shown
from feedline_server.ops.common.frames import Frames, shape_of_one
from feedline_server.ops.transforms.matrices import affine, composed, diagonal, pinned, rotations

_MOST_DIMENSIONS = 6


def _vector(doc: str, default: list[float] | None = None, required: bool = False) -> PerSample:
    return Arg("float", doc, default, many=True, per_sample=True, required=required)


class _Product(HostOperator):
    """The matrices of its inputs, and after them perhaps one of its own."""

    matrix = Output("float32, with n rows and n + 1 columns for n dimensions. Sequences have one for each frame.")

    reverse_order: bool = Arg("bool", "Apply the transforms in the opposite order.", False)

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        """`dimensions` are those of the input, if there is one."""
        return []

    def infer(self, *inputs: Spec) -> Spec:
        self._inputs = [PerSample.of_input(f"input {place}", name) for place, name in enumerate(self.node.inputs)]
        for given, spec in zip(self._inputs, inputs, strict=True):
            require_type(spec.dtype, ["float32"], given.name)
            given.supplied_by(spec)
            if len(shape_of_one(given)) != 2:
                raise ArgumentError(
                    f"{given.name} has the shape {shown(spec.extents()[0])}, and must be a matrix, or one for each "
                    "frame that fn.per_frame has marked."
                )
        self._varying = [*self._inputs, *(getattr(self, name) for name in self.node.refs)]
        frames = Frames(None, self._varying)
        is_shown = all(None not in shape_of_one(given) for given in self._varying)
        shape = self._product(frames).shape[1:] if is_shown else (None, None)
        return Spec(np.dtype(np.float32), (None,) * frames.differ + shape, "F" * frames.differ + "**")

    def compute(self, batch: Batch, *inputs: Ragged) -> Ragged:
        frames = Frames(batch, self._varying)
        matrices = as_single(self._product(frames))
        shapes = np.column_stack([frames.counts, np.tile(matrices.shape[1:], (len(batch), 1))])
        return Ragged.from_flat(matrices.reshape(-1), shapes[:, not frames.differ :], "F" * frames.differ + "**")

    def _product(self, frames: Frames) -> np.ndarray:
        steps = [_matrices(frames, given) for given in self._inputs]
        with np.errstate(over="ignore", invalid="ignore"):
            steps += self.own(frames, steps[0].shape[1] if steps else None)
            if len(sizes := {step.shape[1] for step in steps}) > 1:
                raise ArgumentError(f"transforms of {min(sizes)} and of {max(sizes)} dimensions cannot be combined.")
            return functools.reduce(composed, steps[::-1] if self.reverse_order else steps)


def _matrices(frames: Frames, given: PerSample) -> np.ndarray:
    shape = shape_of_one(given) if frames.batch is None else frames.batch.values[str(given.ref)].shapes[0, -2:]
    rows = _checked(shape[0] or 0)
    return frames.matrices(given, rows, rows + 1)


def _checked(dimensions: int) -> int:
    if not 1 <= dimensions <= _MOST_DIMENSIONS:
        raise ArgumentError(f"a transform has 1 to {_MOST_DIMENSIONS} dimensions, not {dimensions}.")
    return dimensions


@operator("transforms.combine")
class Combine(_Product):
    """Make one affine matrix that applies these in turn, starting with the first."""

    matrices = Input("Two or more matrices of one size.", host_needs=Needs.DATA, most=99)

    def check(self) -> None:
        if len(self.node.inputs) < 2:
            raise ArgumentError("needs at least two matrices to combine.")


class _Transform(_Product):
    earlier = Input("A matrix that is applied before this one.", optional=True, host_needs=Needs.DATA)


class _Centred(_Transform):
    center = _vector("The point that stays in place. The default is the origin.")

    def about_the_centre(self, frames: Frames, linear: np.ndarray) -> list[np.ndarray]:
        centre = np.zeros(linear.shape[:2])
        if self.center.given:
            centre += frames.vectors(self.center, 1, linear.shape[1])
        return [pinned(linear, centre, centre)]


@operator("transforms.translation")
class Translation(_Transform):
    """Make an affine matrix that moves points, for `warp_affine` or `coord_transform`."""

    offset = _vector("What is added to x, y and so on.", required=True)

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        offset = frames.values(self.offset)
        _checked(offset.shape[1])
        return [affine(diagonal(np.ones_like(offset)), offset)]


@operator("transforms.scale")
class Scale(_Centred):
    """Make an affine matrix that scales, for `warp_affine` or `coord_transform`."""

    scale = _vector("The factors for x, y and so on, or one for all.", required=True)
    ndim: int | None = Arg(
        "int", "The dimensions, if there is one factor and no input.", minimum=1, maximum=_MOST_DIMENSIONS
    )

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        count = _checked(self.ndim or dimensions or frames.values(self.scale).shape[1])
        factors = np.broadcast_to(frames.vectors(self.scale, 1, count), (len(frames), count))
        return self.about_the_centre(frames, diagonal(factors))


@operator("transforms.rotation")
class Rotation(_Centred):
    """Make an affine matrix that rotates, for `warp_affine` or `coord_transform`."""

    angle: PerSample = Arg(
        "float", "In degrees. In 2D it turns x towards y.", required=True, per_sample=True, tensor=True
    )
    axis = _vector("For 3D: the direction of the axis, as x, y and z. The right-hand rule gives the sense.")

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        return self.about_the_centre(frames, rotations(frames, self.angle, self.axis if self.axis.given else None))


@operator("transforms.shear")
class Shear(_Centred):
    """Make an affine matrix that shears, for `warp_affine` or `coord_transform`."""

    shear = _vector("In 2D, what x gains for each unit of y, and y for x. In 3D, likewise xy, xz, yx, yz, zx and zy.")
    angles: PerSample = Arg(
        "float", "Degrees whose tangents stand for `shear`.", many=True, per_sample=True, minimum=-90, maximum=90
    )

    def check(self) -> None:
        self.refuse_together("shear", "angles")
        if not (self.shear.given or self.angles.given):
            raise ArgumentError("no shear is given. Pass 'shear' or 'angles'.")

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        factors = frames.vectors(self.shear if self.shear.given else self.angles, 2, 6)
        size = 2 if factors.shape[1] == 2 else 3
        linear = np.ones((len(frames), size, size))
        linear[:, ~np.eye(size, dtype=bool)] = factors if self.shear.given else np.tan(np.radians(factors))
        return self.about_the_centre(frames, linear)


@operator("transforms.crop")
class Crop(_Transform):
    """Make an affine matrix that takes one box to another, so that coordinates follow a crop.

    Each corner has a number for x, y and so on, or one for all.
    """

    from_start = _vector("The first corner of the box before.", [0.0])
    from_end = _vector("Its opposite corner.", [1.0])
    to_start = _vector("Where `from_start` goes.", [0.0])
    to_end = _vector("Where `from_end` goes.", [1.0])
    absolute: bool = Arg("bool", "Swap a start and an end that are in descending order, so that nothing flips.", False)

    def own(self, frames: Frames, dimensions: int | None) -> list[np.ndarray]:
        given = self.from_start, self.from_end, self.to_start, self.to_end
        count = _checked(dimensions or max(frames.values(corner).shape[1] for corner in given))
        corners = np.array([np.broadcast_to(frames.vectors(one, 1, count), (len(frames), count)) for one in given])
        boxes = corners.reshape(2, 2, len(frames), count)
        (start, end), (new_start, new_end) = np.sort(boxes, axis=1) if self.absolute else boxes
        frames.refuse(start == end, lambda row: f"the box from {start[row].tolist()} to {end[row].tolist()} is empty.")
        return [pinned(diagonal((new_end - new_start) / (end - start)), start, new_start)]
