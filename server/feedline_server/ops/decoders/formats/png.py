"""PNG of any depth. The plain files have a quicker way, in decoders/png.py."""

import imagecodecs
import numpy as np

from feedline_server.ops.decoders.formats.pillow import PillowSource
from feedline_server.ops.decoders.formats.source import white_of

_DEPTH, _COLOUR_TYPE = 24, 25
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type


class Png(PillowSource):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        self._bits = encoded[_DEPTH]
        if self._bits == 16:
            self.channels, self.white = _CHANNELS[encoded[_COLOUR_TYPE]], white_of(16, False)
            self.narrows_to_high_byte = self.channels > 1

    def read(self) -> np.ndarray:
        if self._bits == 16:
            # Without the alpha that libpng makes of a transparent colour, as with 8 bits.
            return np.atleast_3d(imagecodecs.png_decode(self.encoded))[..., : self.channels]
        if self.output_type == "raw" and self.image.mode == "L":  # Pillow stretches 2 and 4 bits to 8
            return super().read() >> 8 - self._bits
        return super().read()
