"""AVIF, of 8, 10 or 12 bits. Of an animation it gives the first frame."""

import imagecodecs
import numpy as np

from feedline_server.ops.decoders.formats.boxes import find_boxes
from feedline_server.ops.decoders.formats.pillow import PillowSource
from feedline_server.ops.decoders.formats.source import MAX_VALUES, damaged, unsupported, white_of

# Where the codec's settings are, for frames and for still pictures, and flags in their third byte.
_SETTINGS = b"moov/trak/mdia/minf/stbl/stsd/av01/av1C", b"meta/iprp/ipco/av1C"
_HIGH_DEPTH, _TWELVE_BITS, _MONOCHROME = 0x40, 0x20, 0x10


class Avif(PillowSource):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        # Alpha, thumbnails and gain maps have settings too. None is deeper or more colourful than its picture.
        flags = [box[2] for path in _SETTINGS for box in find_boxes(memoryview(encoded), path)]
        self._bits = max(8 if not each & _HIGH_DEPTH else 12 if each & _TWELVE_BITS else 10 for each in flags)
        self.white = white_of(self._bits, False)
        is_gray = all(each & _MONOCHROME for each in flags)
        self.channels = (1 if is_gray else 3) + ("A" in self.image.getbands())
        if is_gray and self._bits == 8:
            self.output_type = "any_data"  # Pillow opens gray with alpha as RGBA

    def read(self) -> np.ndarray:
        if self._bits == 8:
            return super().read()
        # Asked for one frame, imagecodecs 2026.3.6 writes all of them, beyond the room that it made.
        frames = getattr(self.image, "n_frames", 1)
        if frames * self.height * self.width * self.channels > MAX_VALUES:
            raise unsupported(f"an AVIF animation of {self._bits} bits with more than {MAX_VALUES:,} values")
        decoded = imagecodecs.avif_decode(self.encoded, numthreads=1)
        numbers = np.atleast_3d(decoded[0] if frames > 1 else decoded)
        if numbers.dtype == np.uint8:
            raise damaged(f"its header says {self._bits} bits, and its picture has 8")
        return numbers
