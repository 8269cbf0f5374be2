"""Files as Pillow reads them."""

import io

import numpy as np
from PIL import ExifTags, Image

from feedline_server.ops.decoders.formats.source import OWN_CHANNELS, Source

# Named, because Pillow would also hand some formats to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "GIF", "AVIF")
_GRAY_MODES = ("1", "L", "LA", "La", "I;16")
_UNDO_ORIENTATION = {6: 8, 8: 6}


class PillowSource(Source):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        self.image: Image.Image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        self.width, self.height = self.image.size
        mode, bands = self.image.mode, self.image.getbands()
        if output_type == "raw":
            self.channels = len(bands)
        else:
            has_alpha = self.image.has_transparency_data if mode == "P" else bands[-1] in ("A", "a")
            self.channels = (1 if mode in _GRAY_MODES else 3) + has_alpha

    def read(self) -> np.ndarray:
        image = self.image
        image.load()
        if self.output_type == "raw":
            return np.atleast_3d(np.asarray(image) & np.uint8(1) if image.mode == "1" else np.asarray(image))
        if image.mode == "P" and image.has_transparency_data:
            image = image.convert("RGBA")
        mode = ("L", "LA", "RGB", "RGBA")[self.channels - 1] if self.output_type in OWN_CHANNELS else "RGB"
        return np.atleast_3d(np.asarray(image.convert(mode)))

    def orientation(self, adjust: bool) -> int:
        if self.image.format == "TIFF":  # which Pillow turns upright itself
            return 1 if adjust else _UNDO_ORIENTATION.get(turn := self._exif_orientation(), turn)
        return self._exif_orientation() if adjust else 1

    def _exif_orientation(self) -> int:
        # To look for EXIF behind a PNG's pixels, Pillow decodes them.
        skip_pixels = self.image.format == "PNG" and b"eXIf" not in self.encoded
        try:
            exif = Image.Image.getexif(self.image) if skip_pixels else self.image.getexif()
            value = exif.get(ExifTags.Base.Orientation)
        except Exception:  # damaged metadata leaves the picture as it is stored
            return 1
        return value if isinstance(value, int) and 1 <= value <= 8 else 1
