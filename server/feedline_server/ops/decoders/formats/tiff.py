"""TIFF and BigTIFF. The pages of a file are further bands, but for its previews and masks.

As gray or colour, a document gives its first page, as an animation gives its first frame.
"""

import io
import math

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from feedline.errors import DataError
from feedline_server.ops.decoders.formats.source import (
    MAX_VALUES,
    OWN_CHANNELS,
    Source,
    damaged,
    from_inks,
    no_colours,
    unsupported,
    white_of,
)

# How many of a pixel's samples make its colour.
_COLOUR_SAMPLES: dict[int, int] = {
    **dict.fromkeys((PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE), 1),
    **dict.fromkeys((PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB), 3),
    PHOTOMETRIC.SEPARATED: 4,
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEGS = (COMPRESSION.OJPEG, COMPRESSION.JPEG)
_PILLOWS_COMPRESSIONS = (
    *(COMPRESSION.NONE, COMPRESSION.PACKBITS, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
    *(COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6, COMPRESSION.THUNDERSCAN, *_JPEGS),
)
_ORIENTATION = 274
# Pages up to this width are taken for the rows of an array with its channels last. Sentinel-2 has 13 bands.
_MOST_CHANNELS_LAST = 16


class Tiff(Source):
    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        self._file = tifffile.TiffFile(io.BytesIO(encoded))
        self._pages = _full_pages(self._file, encoded)
        self._first = first = self._pages[0]
        if first.dtype is None or first.dtype.kind == "c" or not isinstance(first.bitspersample, int):
            raise unsupported(f"TIFF with samples of format {int(first.sampleformat)} and {first.bitspersample} bits")
        self._kind = first.dtype.kind
        self._model = first.photometric
        self._layers = len(self._pages) * first.imagedepth
        self.height, self.width = first.imagelength, first.imagewidth
        self.white = 1 if self._kind == "f" else white_of(first.bitspersample, self._kind == "i")
        self.narrows_to_high_byte = self.white == 65535 and self._model in (PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)
        # Other numbers have no white to count from.
        self._is_converted = output_type != "raw" and self._kind in "ub"
        self._has_palette = self._is_converted and self._model == PHOTOMETRIC.PALETTE
        self._has_inks = self._is_converted and self._model == PHOTOMETRIC.SEPARATED and first.samplesperpixel >= 4
        self.channels = self._layers * (first.samplesperpixel + 2 * self._has_palette - self._has_inks)
        if self._has_palette:
            self.white = 255
        self._are_alike = len({(p.shaped, p.dtype, p.bitspersample, p.photometric) for p in self._pages}) == 1
        self._pages_are_rows = self._are_alike and _pages_are_rows(self._file, self._pages)
        if self._pages_are_rows:
            self.height, self.width, self.channels = self._layers, first.imagelength, first.imagewidth
        self.suits_pillow = self._is_ordinary()

    def _is_ordinary(self) -> bool:
        """Whether it is one ordinary picture. Pillow reads those more quickly, and knows more colour spaces."""
        page = self._first
        if self.output_type == "raw" or self._layers > 1 or self._kind not in "ub":
            return False
        if self._model in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) and page.samplesperpixel == 3:
            return page.bitspersample == 8
        if page.compression not in _PILLOWS_COMPRESSIONS or (self._file.is_bigtiff and self._file.byteorder == ">"):
            return False
        if page.samplesperpixel == 1:
            return page.bitspersample in (1, 2, 4, 8) and self._model in _COLOUR_SAMPLES
        has_alpha = self._model == PHOTOMETRIC.RGB and len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHAS
        is_colour = page.samplesperpixel - has_alpha == _COLOUR_SAMPLES.get(self._model)
        return page.bitspersample == 8 and page.planarconfig == PLANARCONFIG.CONTIG and is_colour

    def orientation(self, adjust: bool) -> int:
        value = self._first.tags.valueof(_ORIENTATION)
        return int(value) if adjust and value in range(1, 9) else 1

    def read(self) -> np.ndarray:
        wants_bands = self.output_type in OWN_CHANNELS
        pages = self._pages if wants_bands or not self._is_document() else self._pages[:1]
        if len(pages) > 1 and not self._are_alike:
            raise DataError(f"the TIFF has {len(pages)} pages that differ in size or type. Save each as its own file.")
        colours = None if wants_bands else self._colours(len(pages) * self._first.imagedepth)
        layers = [self._converted(layer) for page in pages for layer in self._read_page(page)]
        if self._pages_are_rows:
            return np.stack(layers)[..., 0]
        return (layers[0] if len(layers) == 1 else np.dstack(layers))[..., :colours]

    def _is_document(self) -> bool:
        """Whether the first page is a picture by itself: neither one band of several, nor a preview."""
        first = self._first
        is_gray = _COLOUR_SAMPLES.get(self._model) == 1 and not self._has_palette
        is_band = self._pages_are_rows or (self._are_alike and is_gray and first.bitspersample > 1)
        return not is_band and not any(_is_smaller(first, page) for page in self._pages)

    def _colours(self, layers: int) -> int:
        """How many of the first channels are the picture."""
        page = self._first
        if layers > 1 and not self._pages_are_rows:
            raise no_colours(f"{layers} pages")
        is_decoded_as_rgb = self._model == PHOTOMETRIC.YCBCR and page.compression in _JPEGS
        if self._has_palette or self._has_inks or self._model == PHOTOMETRIC.RGB or is_decoded_as_rgb:
            return 3
        if self._model not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
            raise no_colours(f"the photometric interpretation {int(self._model)} at {page.bitspersample} bits")
        samples = self.channels if self._pages_are_rows else page.samplesperpixel
        bands = samples - any(kind in _ALPHAS for kind in page.extrasamples[-1:])
        if bands not in (1, 3):
            raise no_colours(f"{bands} bands")
        return bands

    def _read_page(self, page: tifffile.TiffPage) -> np.ndarray:
        """Depth, height, width and samples."""
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise unsupported(f"TIFF with the compression {int(page.compression)}")
        if math.prod(page.chunks) > MAX_VALUES:
            raise unsupported(f"TIFF with tiles of more than {MAX_VALUES:,} values")
        # tifffile would fill in what is missing.
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if len(page.dataoffsets) < math.prod(page.chunked) or (not page.is_final and max(ends) > len(self.encoded)):
            raise damaged("some of its strips or tiles are missing")
        numbers = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), 0, -2)
        return numbers.reshape(*numbers.shape[:3], -1).astype(np.uint8 if self._kind == "b" else page.dtype, copy=False)

    def _converted(self, numbers: np.ndarray) -> np.ndarray:
        """With 0 for black, no palette or inks, and colours that are not multiplied by alpha."""
        if not self._is_converted:
            return numbers
        page = self._first
        if self._has_palette:
            colours = (np.asarray(page.colormap).T >> 8).astype(np.uint8)[numbers[..., 0]]
            return np.dstack([colours, numbers[..., 1:]])
        if self._has_inks:
            return from_inks(numbers, self.white)
        colours = numbers[..., : _COLOUR_SAMPLES.get(self._model, 0)]
        if self._model == PHOTOMETRIC.MINISWHITE:
            np.subtract(self.white, colours, out=colours)
        elif page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
            alpha = numbers[..., colours.shape[2], None]
            colours[...] = np.minimum(colours * float(self.white) / np.maximum(alpha, 1), self.white)
        return numbers


def _full_pages(file: tifffile.TiffFile, encoded: bytes) -> list[tifffile.TiffPage]:
    first, *others = (page.aspage() for page in file.pages)
    link = file.pages.next_page_offset or 0
    if any(encoded[link : link + file.tiff.offsetsize]):
        raise damaged("it names a page that is not there")
    may_be_a_stack = not others and (file.is_imagej or file.is_shaped) and len(encoded) >= 2 * first.nbytes
    if may_be_a_stack and file.series[0].is_truncated:
        raise unsupported("a TIFF stack in which only the first image has a page")
    # Slides and cameras leave their smaller copies unmarked.
    return [first, *(page for page in others if not (page.is_reduced or page.is_mask or _is_smaller(page, first)))]


def _pages_are_rows(file: tifffile.TiffFile, pages: list[tifffile.TiffPage]) -> bool:
    """Unless it is told otherwise, tifffile writes an array with 2, or 5 or more, channels last as a page a row."""
    first = pages[0]
    height, width, channels = len(pages), first.imagelength, first.imagewidth
    if not file.is_shaped or first.samplesperpixel > 1 or channels >= min(height, width):
        return False
    is_plain = first.photometric == PHOTOMETRIC.MINISBLACK and file.series[0].shape == (height, width, channels)
    if channels > _MOST_CHANNELS_LAST or not is_plain:
        raise DataError(
            f"the TIFF has {height} pages of {channels}x{width} pixels, which is what tifffile makes of an array with "
            f"{channels} channels last. Write it with planarconfig='contig', "
            "or with planarconfig='separate' if the bands come first."
        )
    return True


def _is_smaller(page: tifffile.TiffPage, other: tifffile.TiffPage) -> bool:
    """By a step of a pyramid or more, which the pages of a scanned document are not."""
    return 1.5 * page.imagewidth <= other.imagewidth and 1.5 * page.imagelength <= other.imagelength
