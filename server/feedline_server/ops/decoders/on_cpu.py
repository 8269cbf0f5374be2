"""Decodes a run of samples: natively where that is sure of the result, else by the libraries."""

import numpy as np

from feedline.errors import DataError
from feedline_server.graph.context import SampleError
from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.colours import PIXELS_AT_ONCE, recolour, require_held, require_scalable
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS
from feedline_server.ops.decoders.jpeg.cpu.window import decode_jpegs
from feedline_server.ops.decoders.jpeg.header import OTHER
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, refuse_damaged
from feedline_server.ops.decoders.pictures import Pictures
from feedline_server.ops.decoders.png import decode_pngs


def decode_on_cpu(pictures: Pictures, files: Ragged, out: Ragged) -> None:
    pixels = out
    if out.dtype != np.uint8 or pictures.output_type not in ("rgb", *OWN_CHANNELS):
        shapes = out.shapes.copy()
        if pictures.output_type == "gray":
            shapes[:, 2] = 3
        pixels = Extents.of(Spec(np.dtype(np.uint8), (), out.layout), shapes).on_host()
    verdicts = decode_jpegs(pictures, files, pixels)
    if not pictures.as_pillow:
        refuse_damaged(verdicts, np.arange(len(files)))
    done = verdicts == COMPLETE
    if len(others := np.flatnonzero(pictures.jpegs["kind"] == OTHER)):
        done[others] = decode_pngs(files, others, pictures.corners, pixels)
    if pixels is not out and done.any():
        _recolour_all(pixels.data, pictures.output_type, out.data)

    def decode_the_rest() -> None:
        for row in np.flatnonzero(~done).tolist():
            decode_window(pictures, files, row, out[row])

    if not done.all():
        run_watched(decode_the_rest)


def _recolour_all(source: np.ndarray, output_type: str, target: np.ndarray) -> None:
    """Takes no notice of where samples end. A file's own channels change only in type, a value at a time."""
    pixels = source.reshape(-1, 1 if output_type in OWN_CHANNELS else 3)
    results = target.reshape(len(pixels), -1)
    for start in range(0, len(pixels), PIXELS_AT_ONCE):
        part = slice(start, start + PIXELS_AT_ONCE)
        results[part] = recolour(pixels[part], output_type, target.dtype)


def decode_window(pictures: Pictures, files: Ragged, row: int, target: np.ndarray) -> None:
    """The last resort, for any file: the libraries decode all of it, and NumPy cuts out the window."""
    file, header = files[row], pictures.header(row)
    try:
        with limited(row, file, header.height * header.width * header.channels):
            decoded = codecs.decode(file, header, pictures.output_type, pictures.as_pillow)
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
