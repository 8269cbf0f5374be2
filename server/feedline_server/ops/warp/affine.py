"""warp_affine and rotate"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import PerSample
from feedline_server.graph.declaration import Arg, Input, Needs, operator
from feedline_server.ops.common.borders import CLAMP, CONSTANT
from feedline_server.ops.common.convert import convert
from feedline_server.ops.common.frames import Frames
from feedline_server.ops.transforms.matrices import affine, applied, inverted, pinned, rotations
from feedline_server.ops.warp.base import IMAGES, SIZE, TYPES, ByMatrix, Interpolation, WarpOperator, given_size


class _Affine(WarpOperator):
    size: PerSample = SIZE
    interp_type = Interpolation("linear")
    fill_value: np.ndarray | None = Arg(
        "float", "What lies outside the input. Without it, the nearest pixel of the edge does.", finite=False
    )
    dtype: np.dtype | None = Arg("dtype", "The type of the result. The default is the input's.", choices=TYPES)

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        if self.fill_value is None:
            return CLAMP, np.zeros(1, np.float32)
        fill = convert(self.fill_value.reshape(1), self.dtype or dtype)
        # DALI blends it as a pixel of the input.
        return CONSTANT, (convert(fill, dtype) if self.interp_type == "linear" else fill).astype(np.float32)


@operator("warp_affine")
class WarpAffine(_Affine, ByMatrix):
    """Apply an affine matrix to images or volumes: `result(x, y) = data(matrix @ [x, y, 1])`.

    The origin is the corner of the first pixel. `transforms.*` make such matrices, which may differ between frames
    if `per_frame` marks them.
    """

    data = Input(IMAGES)
    mtx = Input("The matrix, in place of the argument.", optional=True, host_needs=Needs.DATA)

    matrix: PerSample = Arg("float", "2x3, or 3x4 for volumes; or its rows end to end.", [], many=True, per_sample=True)

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rank = lengths.shape[1]
        matrices = frames.matrices(self.matrix, rank, rank + 1)
        if not self.inverse_map:
            linear = inverted(frames, matrices[:, :, :rank])
            matrices = affine(linear, -applied(linear, matrices[:, :, rank]))
        return given_size(self.size, frames, lengths), matrices


@operator("rotate")
class Rotate(_Affine):
    """Rotate images or volumes about their centres.

    By default the result is just large enough to hold all of the input. The angle and the axis may differ between
    frames, if `per_frame` marks them.
    """

    data = Input(IMAGES)

    angle: PerSample = Arg(
        "float", "In degrees. An image turns counter-clockwise.", required=True, per_sample=True, tensor=True
    )
    axis: PerSample = Arg(
        "float",
        "For volumes: its direction, as x, y and z. The right-hand rule gives the sense.",
        many=True,
        per_sample=True,
    )
    keep_size: bool = Arg("bool", "The result has the input's size, unless `size` is given.", False)

    def varying(self) -> list[PerSample]:
        return [self.angle, self.axis]

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if lengths.shape[1] == 2:
            # With y pointing down, this turns the result's points clockwise.
            back = rotations(frames, self.angle, None)
        elif self.axis.given:
            back = rotations(frames, self.angle, self.axis).swapaxes(1, 2)
        else:
            raise ArgumentError("a volume needs an 'axis' to turn about. Frames need the layout FHWC.")
        sides = lengths[frames.samples, ::-1]
        if self.keep_size or "size" in self.node.args:
            extents = given_size(self.size, frames, lengths)
        else:
            extents = _canvas(frames, np.abs(back.swapaxes(1, 2)), sides)[:, ::-1]
        return extents, pinned(back, extents[frames.samples, ::-1] / 2, sides / 2)


def _canvas(frames: Frames, shares: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The sides that hold all of a sample's frames. `shares` say how much each old side adds to each new one.

    A side is odd if the one that adds most to it is, in most frames, so that the middle of the picture stays sharp.
    """
    # The margin breaks a tie in favour of the same axis.
    main = (shares + 1e-12 * np.eye(sides.shape[1])).argmax(axis=2)
    canvas, odd = np.zeros((2, len(frames.counts), sides.shape[1]))
    with np.errstate(invalid="ignore"):
        np.maximum.at(canvas, frames.samples, np.ceil(applied(shares, sides) - 0.01))
        np.add.at(odd, frames.samples, np.take_along_axis(sides, main, axis=1) % 2)
        return canvas + (canvas + (2 * odd > frames.counts[:, None])) % 2
