"""JPEG 2000, as a JP2 file or a bare codestream. Section numbers are those of ITU-T T.800."""

import struct

import imagecodecs
import numpy as np

from feedline_server.ops.decoders.formats.boxes import find_boxes
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS, Source, damaged, from_inks, no_colours, white_of

CODESTREAM_START = b"\xff\x4f\xff\x51"
# The far and near corners of the picture, and the number of components. Three bytes follow for each of those (A.5.1).
_SIZES = struct.Struct(">8x4I16xH")
_SIGNED, _EIGHT_BITS = 0x80, 7
# How a colour box starts (I.5.3.3).
_NAMED_SPACE, _CMYK = b"\1", (12).to_bytes(4)


class Jpeg2000(Source):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        file = memoryview(encoded)
        stream = file if encoded.startswith(CODESTREAM_START) else next(find_boxes(file, b"jp2c"), None)
        if stream is None:
            raise damaged("it has no codestream")
        right, bottom, left, top, self._bands = _SIZES.unpack_from(stream)
        self.height, self.width = bottom - top, right - left
        depths = set(stream[_SIZES.size : _SIZES.size + 3 * self._bands : 3])
        self.white = white_of((max(depths) & ~_SIGNED) + 1, max(depths) >= _SIGNED)

        colour = next(find_boxes(file, b"jp2h/colr"), b"")
        has_palette = any(find_boxes(file, b"jp2h/pclr"))
        self._has_inks = colour[:1] == _NAMED_SPACE and colour[3:7] == _CMYK and output_type != "raw"
        self.channels = self._bands - self._has_inks
        self.suits_pillow = output_type != "raw" if has_palette else depths == {_EIGHT_BITS} and self._bands <= 4
        # From a whole file, imagecodecs would apply a palette or a colour profile to the numbers.
        self._coded = file if colour[:1] == _NAMED_SPACE and not has_palette else stream

    def read(self) -> np.ndarray:
        if self.output_type not in OWN_CHANNELS and self.channels > 4:
            raise no_colours(f"{self._bands} bands")
        numbers = np.atleast_3d(imagecodecs.jpeg2k_decode(bytes(self._coded), numthreads=1))
        return from_inks(numbers, self.white) if self._has_inks else numbers
