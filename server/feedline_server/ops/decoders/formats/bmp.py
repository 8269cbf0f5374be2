"""BMP."""

import numpy as np

from feedline_server.ops.decoders.formats.pillow import PillowSource

_INFO, _OLDEST_INFO_BYTES = 14, 12
_BITS_OF_MODES = {"1": 1, "L": 8}


class Bmp(PillowSource):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        info_bytes = int.from_bytes(encoded[_INFO : _INFO + 4], "little")
        bits = encoded[_INFO + (10 if info_bytes == _OLDEST_INFO_BYTES else 14)]
        self._grays = None
        # Pillow takes a palette of grays for a sign of the depth, and so misreads 8-bit masks in black and white.
        # With a tint in the first colour it reads the indices.
        if _BITS_OF_MODES.get(self.image.mode, bits) != bits:
            self._grays = np.array([0, *[255] * 255] if self.image.mode == "1" else range(256), np.uint8)
            palette = _INFO + info_bytes
            self.image = PillowSource(encoded[:palette] + b"\1" + encoded[palette + 1 :], output_type).image

    def read(self) -> np.ndarray:
        if self._grays is None or self.output_type == "raw":
            return super().read()
        return self._grays[np.asarray(self.image)][..., None]
