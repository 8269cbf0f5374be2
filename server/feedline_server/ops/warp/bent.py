"""experimental.warp_perspective, sphere, water and jitter"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single
from feedline_server.graph.declaration import Arg, Ignored, Input, Needs, operator
from feedline_server.ops.common.borders import CLAMP, CONSTANT, OPENCV_BORDERS
from feedline_server.ops.common.convert import convert, truncate
from feedline_server.ops.common.frames import Frames
from feedline_server.ops.image.base import MAX_EXTENT
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.transforms.matrices import affine, diagonal, inverted
from feedline_server.ops.warp.base import SIZE, ByMatrix, Interpolation, WarpOperator, given_size
from feedline_server.ops.warp.parts import JITTER, PERSPECTIVE, SPHERE, STRAIGHT, WATER

_IMAGES = "uint8, int16, uint16, int32 or float32 images. F may come first, and C before or after H and W."


def _refuse_volumes(lengths: np.ndarray) -> None:
    if lengths.shape[1] != 2:
        raise ArgumentError("takes images and videos, not volumes. Use warp_affine for those.")


@operator("experimental.warp_perspective")
class WarpPerspective(ByMatrix):
    """Apply a homography to images: `result(x, y) = data(u / w, v / w)`, where `[u, v, w] = matrix @ [x, y, 1]`.

    The matrix may differ between frames, if `per_frame` marks it.
    """

    data = Input(_IMAGES)
    matrix_input = Input("The matrix, in place of the argument.", optional=True, host_needs=Needs.DATA)

    matrix: PerSample = Arg("float", "3x3, or its rows end to end.", [], many=True, per_sample=True)
    size: PerSample = SIZE
    interp_type = Interpolation("linear")
    border_mode: str = Arg(
        "str",
        'What lies around `abcd`: "constant", "replicate" (`aa abcd dd`), "reflect" (`ba abcd dc`), "reflect_101" '
        '(`cb abcd cb`) or "wrap" (`cd abcd ab`).',
        "constant",
        choices=list(OPENCV_BORDERS),
    )
    fill_value: list[float] = Arg(
        "float", "The constant: one, or one for each channel. The default is 0.", [], many=True
    )
    pixel_origin: str = Arg(
        "str",
        "The point of the first pixel that is (0, 0). OpenCV uses the centre.",
        "corner",
        choices=["corner", "center"],
    )

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _refuse_volumes(lengths)
        matrices = frames.matrices(self.matrix, 3, 3)
        if not self.inverse_map:
            matrices = inverted(frames, matrices)
        if self.pixel_origin == "center":
            matrices = matrices.copy()
            matrices[:, :, 2] -= (matrices[:, :, 0] + matrices[:, :, 1]) / 2
            matrices[:, :2] += matrices[:, 2:] / 2
        return given_size(self.size, frames, lengths), matrices

    def bend(self, batch: Batch, parts: np.ndarray) -> None:
        parts["bend"] = PERSPECTIVE

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        return OPENCV_BORDERS[self.border_mode], convert(as_single(self.fill_value or [0]), dtype).astype(np.float32)


class _Distortion(WarpOperator):
    data = Input(_IMAGES)

    mask: PerSample = Arg("int", "If 0, the sample stays as it is.", 1, per_sample=True)
    interp_type = Interpolation("nn")
    fill_value: float = Arg("float", "What lies outside the input.", 0.0)

    def origin(self, lengths: np.ndarray) -> np.ndarray:
        """The point, as x and y, from which the bend measures."""
        raise NotImplementedError

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _refuse_volumes(lengths)
        is_bent = self.mask.values(frames.batch)[:, None] != 0
        return lengths, affine(diagonal(np.ones_like(lengths)), -self.origin(lengths) * is_bent)

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        return CONSTANT, truncate(as_single([self.fill_value]), dtype).astype(np.float32)


@operator("sphere")
class Sphere(_Distortion):
    """Magnify the middle of images: a pixel at the distance r from it is read from r * r / (half the longer side)."""

    def origin(self, lengths: np.ndarray) -> np.ndarray:
        return lengths[:, ::-1] / 2

    def bend(self, batch: Batch, parts: np.ndarray) -> None:
        lengths = parts["lengths"][:, 1:]
        parts["bend"] = np.where(self.mask.values(batch), SPHERE, STRAIGHT)
        parts["terms"][:, :2], parts["terms"][:, 2] = self.origin(lengths), np.maximum(lengths.max(axis=1) // 2, 1)


@operator("water")
class Water(_Distortion):
    """Ripple images: (x, y) is read from `(x + ampl_x sin(freq_x y + phase_x), y + ampl_y cos(freq_y x + phase_y))`."""

    ampl_x: float = Arg("float", "How far pixels move along x.", 10.0)
    ampl_y: float = Arg("float", "How far pixels move along y.", 10.0)
    freq_x: float = Arg("float", "Of the movement along x, in radians a pixel.", 0.049087)
    freq_y: float = Arg("float", "Of the movement along y, in radians a pixel.", 0.049087)
    phase_x: float = Arg("float", "Of the movement along x, in radians.", 0.0)
    phase_y: float = Arg("float", "Of the movement along y, in radians.", 0.0)

    def origin(self, lengths: np.ndarray) -> np.ndarray:
        # DALI starts from a pixel's corner here, not from its centre.
        return np.full_like(lengths, 0.5)

    def bend(self, batch: Batch, parts: np.ndarray) -> None:
        parts["bend"] = np.where(self.mask.values(batch), WATER, STRAIGHT)
        parts["terms"] = self.ampl_x, self.freq_x, self.phase_x, self.ampl_y, self.freq_y, self.phase_y


@operator("jitter")
class Jitter(RandomOperator, _Distortion):
    """Read each pixel from a place nearby, drawn for that pixel. Beyond an edge, the nearest pixel stands in.

    The channels and the frames of a sample move alike.
    """

    nDegree: int = Arg(
        "int",
        "How many whole steps there are to draw from along each axis: `-(nDegree // 2)` and those after it.",
        2,
        minimum=1,
        maximum=MAX_EXTENT,
    )
    # Every point is the centre of one of the image's pixels.
    interp_type = Ignored("interp", "nn")
    fill_value = Ignored("float", 0.0)

    def check(self) -> None:
        self.interp_type = "nn"

    def origin(self, lengths: np.ndarray) -> np.ndarray:
        return np.zeros_like(lengths)

    def bend(self, batch: Batch, parts: np.ndarray) -> None:
        parts["bend"] = np.where(self.mask.values(batch), JITTER, STRAIGHT)
        parts["terms"][:, :2], parts["key"] = (self.nDegree, -(self.nDegree // 2)), self.sample_keys(batch)

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        return CLAMP, np.zeros(1, np.float32)
