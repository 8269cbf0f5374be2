"""The decoder of last resort, for any file: the libraries decode all of it, and NumPy cuts out the window."""

import numpy as np

from feedline.errors import DataError
from feedline_server.graph.context import SampleError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.colours import PIXELS_AT_ONCE, recolour
from feedline_server.ops.decoders.pictures import Pictures
from feedline_server.ops.decoders.ranges import require_held, require_scalable


def decode_window(pictures: Pictures, files: Ragged, row: int, target: np.ndarray) -> None:
    try:
        decoded = codecs.decode(files[row], pictures.header(row), pictures.output_type, pictures.as_pillow)
        numbers, white, narrows_to_high_byte = decoded
        if pictures.output_type == "raw":
            require_held(numbers, target.dtype)
        else:
            require_scalable(numbers, white, target.dtype)
    except DataError as error:
        raise SampleError(row, str(error)) from None
    (top, left), (height, width, _) = pictures.corners[row], target.shape
    window = numbers[top : top + height, left : left + width]
    if narrows_to_high_byte and target.dtype == np.uint8 and pictures.output_type != "raw":
        window, white = (window >> 8).astype(np.uint8), 255
    step = -(-PIXELS_AT_ONCE // width)
    for y in range(0, height, step):
        target[y : y + step] = recolour(window[y : y + step], pictures.output_type, target.dtype, white)
