"""color_space_conversion"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.ops.colour.matrix import ColourMatrix
from feedline_server.ops.common.pieces import PieceCutter

# ITU-R BT.601. Each acts on a pixel with a 1 appended, and keeps that 1.
_FROM_RGB = {
    "rgb": np.eye(4),
    "bgr": np.eye(4)[[2, 1, 0, 3]],
    "gray": np.array([[0.299, 0.587, 0.114, 0], [0, 0, 0, 1]]),
    "ycbcr": np.array(
        [[65.481, 128.553, 24.966, 16], [-37.797, -74.203, 112, 128], [112, -93.786, -18.214, 128], [0, 0, 0, 1]]
    )
    / [255, 255, 255, 1],
}
_TO_RGB = {name: np.eye(2)[[0, 0, 0, 1]] if name == "gray" else np.linalg.inv(to) for name, to in _FROM_RGB.items()}


@operator("color_space_conversion")
class ColorSpaceConversion(ColourMatrix):
    """Convert between RGB, BGR, YCbCr and gray. YCbCr is that of ITU-R BT.601, with Y from 16 to 235."""

    images = Input("uint8 images, sequences or volumes with channels last: one for gray, and otherwise three.")
    result = Output("The converted images.")

    image_type: str = Arg("image_type", "The colour space of the input.", required=True)
    output_type: str = Arg("image_type", "The colour space of the result.", required=True)

    input_types = ("uint8",)

    def check(self) -> None:
        for name in ("image_type", "output_type"):
            if (space := getattr(self, name)) not in _FROM_RGB:
                raise ArgumentError(f"'{name}' is {space!r}, which is no colour space. Give RGB, BGR, YCbCr or GRAY.")
        self.channels = (1 if self.image_type == "gray" else 3, 1 if self.output_type == "gray" else 3)

    def matrices(self, cutter: PieceCutter, source: np.dtype, target: np.dtype) -> np.ndarray:
        return (_FROM_RGB[self.output_type] @ _TO_RGB[self.image_type])[:-1]
