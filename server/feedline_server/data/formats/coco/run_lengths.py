"""COCO's compressed run-length masks.

A mask is the lengths of alternate runs of 0 and 1 down the image's columns, starting with 0. Each is a signed number in
groups of five bits, the lowest first; a character is 48 plus a group, plus 32 if more follow. From the fourth on, the
number is the difference from the length two before it.
"""

import numpy as np

from feedline_server.native.compiling import cached_jit

_compiled = cached_jit(nogil=True)


@_compiled
def decode(text: np.ndarray, pixels: int) -> np.ndarray:
    """The lengths of the runs; none if the text is damaged or they do not add up to `pixels`."""
    runs = np.empty(len(text), np.int64)
    count = number = bits = 0
    for group in text.astype(np.int64) - 48:
        if not 0 <= group < 64 or bits > 35:
            return runs[:0]
        number, bits = number | (group & 31) << bits, bits + 5
        if group < 32:
            length = number - ((group >> 4) << bits) + (runs[count - 2] if count > 2 else 0)
            if not 0 <= length <= pixels:
                return runs[:0]
            runs[count] = length
            count, pixels, number, bits = count + 1, pixels - length, 0, 0
    return runs[: 0 if pixels or bits else count]


@_compiled
def paint(
    out: np.ndarray,
    sizes: np.ndarray,
    layers: np.ndarray,
    layer_offsets: np.ndarray,
    text: np.ndarray,
    text_offsets: np.ndarray,
) -> None:
    """Fill `out` with one row-major image after another: zeros, and then each layer's label where its mask is 1.

    `layers` is flat pairs of a label and the end of its mask in the image's part of `text`.
    """
    out[:] = 0
    corner = 0
    for image in range(len(sizes)):
        height, width = sizes[image, 0], sizes[image, 1]
        own, start = text[text_offsets[image] : text_offsets[image + 1]], 0
        for layer in range(layer_offsets[image], layer_offsets[image + 1], 2):
            label, end = layers[layer], layers[layer + 1]
            runs, position = decode(own[start:end], height * width), 0
            for run in range(1, len(runs), 2):
                position += runs[run - 1]
                x, y = position // height, position % height
                for _ in range(runs[run]):
                    out[corner + y * width + x] = label
                    x, y = (x + 1, 0) if y + 1 == height else (x, y + 1)
                position += runs[run]
            start = end
        corner += height * width
