"""What every format tells the decoder about a file."""

import numpy as np

from feedline.errors import DataError

# The output types that have the file's channels, however many.
OWN_CHANNELS = ("any_data", "raw")
MAX_PIXELS = 1 << 27
MAX_VALUES = 4 * MAX_PIXELS


class Source:
    """A file whose header has been read. Its methods raise whatever their library raises."""

    height: int  # of what `read` gives
    width: int
    channels: int  # under RAW if that is the output type, and otherwise under ANY_DATA
    white = 255  # the number that stands for full intensity
    # Pillow gives the high byte of 16-bit colour, where rounding may give one more.
    narrows_to_high_byte = False
    suits_pillow = False  # it is one ordinary picture, which Pillow should read instead

    def __init__(self, encoded: bytes, output_type: str) -> None:
        self.encoded = encoded
        self.output_type = output_type

    def read(self) -> np.ndarray:
        """The numbers, HWC. Unless the output type has the file's channels, gray or RGB comes first."""
        raise NotImplementedError

    def orientation(self, adjust: bool) -> int:
        """The EXIF number to apply to what `read` gives."""
        return 1


def white_of(bits: int, signed: bool) -> int:
    return (1 << bits - signed) - 1


def from_inks(numbers: np.ndarray, white: int) -> np.ndarray:
    """CMYK as RGB, by Pillow's formula. Further channels stay."""
    colours = (white - numbers[..., :3]) * ((white - numbers[..., 3:4]) / np.float32(white))
    return np.dstack([colours.round().astype(numbers.dtype), numbers[..., 4:]])


def damaged(cause: object = "its compressed data is corrupt or ends early") -> DataError:
    return DataError(f"the image cannot be decoded: {str(cause).rstrip('.')}. Replace or remove the file.")


def unsupported(feature: object) -> DataError:
    return DataError(f"Feedline cannot read this kind of image: {str(feature).rstrip('.')}. Save it in another form.")


def no_colours(bands: str) -> DataError:
    return DataError(
        f"the image has {bands}, and does not say how to show that as gray or RGB. "
        "Pass output_type=types.ANY_DATA or types.RAW to get every band, and slice out those you want."
    )
