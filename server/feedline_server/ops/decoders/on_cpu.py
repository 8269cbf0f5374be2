"""Decodes a run of samples on the calling thread: by the quick ways where they are sure of the result."""

import numpy as np

from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.colours import PIXELS_AT_ONCE, recolour
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS
from feedline_server.ops.decoders.jpeg.cpu.window import decode_jpegs
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, refuse_damaged
from feedline_server.ops.decoders.library import decode_window
from feedline_server.ops.decoders.pictures import PLAIN_PNG, Pictures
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
    if len(pngs := np.flatnonzero(pictures.headers[:, PLAIN_PNG])):
        done[decode_pngs(files, pngs, pictures.corners, pixels)] = True
    if pixels is not out and done.any():
        _recolour_all(pixels.data, pictures.output_type, out.data)
    for row in np.flatnonzero(~done).tolist():
        decode_window(pictures, files, row, out[row])


def _recolour_all(source: np.ndarray, output_type: str, target: np.ndarray) -> None:
    """Takes no notice of where samples end. A file's own channels change only in type, a value at a time."""
    pixels = source.reshape(-1, 1 if output_type in OWN_CHANNELS else 3)
    results = target.reshape(len(pixels), -1)
    for start in range(0, len(pixels), PIXELS_AT_ONCE):
        part = slice(start, start + PIXELS_AT_ONCE)
        results[part] = recolour(pixels[part], output_type, target.dtype)
