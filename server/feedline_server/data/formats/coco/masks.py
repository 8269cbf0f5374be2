"""Reads the segmentation of a COCO annotation: polygons, or a run-length mask that may be compressed."""

from array import array
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.coco.json_file import Fields, refusal, singles, whole
from feedline_server.data.formats.coco.run_lengths import decode

# pycocotools counts in 32 bits, and takes memory for each step along an outline without checking that it got any.
_MOST_PIXELS = 2**28
_FARTHEST_OUTSIDE = 2**16


def polygons_of(annotation: Fields) -> "list[array[float]]":
    """Each is x, y, x, y and so on. A run-length mask has none."""
    written = annotation.get("segmentation")
    if not written or isinstance(written, dict):
        return []
    if not isinstance(written, list):
        raise refusal(annotation, "segmentation", "a list of polygons or a run-length mask")
    polygons = []
    # Some tools leave out the outer list when there is one polygon.
    for number, part in enumerate(written if isinstance(written[0], list | array) else [written]):
        polygon = singles(part)
        if polygon is None or len(polygon) % 2:
            shown = brief(part.tolist() if isinstance(part, array) else part)
            raise DataError(f"polygon {number} must be finite numbers, an x and a y for each vertex, not {shown}.")
        polygons.append(polygon)
    if len(polygons) > 2 and all(len(polygon) == 2 for polygon in polygons):
        raise DataError("'segmentation' is a list of points. Write each polygon as one list: [[x, y, x, y, ...]].")
    return polygons


def masks_of(annotation: Fields, height: int, width: int) -> list[bytes]:
    """Compressed run-length masks, whose union is the object."""
    if height * width > _MOST_PIXELS:
        raise DataError(f"its image has {width:,}x{height:,} pixels, and the limit for a mask is {_MOST_PIXELS:,}.")
    written = annotation.get("segmentation")
    if written and isinstance(written, dict):
        return [_run_lengths(written, height, width)]
    # Fewer than three vertices enclose nothing, and pycocotools would take two for a box.
    polygons = [polygon.tolist() for polygon in polygons_of(annotation) if len(polygon) > 4]
    for polygon in polygons:
        if min(polygon) < -_FARTHEST_OUTSIDE or max(polygon) > max(height, width) + _FARTHEST_OUTSIDE:
            raise DataError(f"a polygon reaches {max(polygon, key=abs):g}, far outside its {width}x{height} image.")
    return [mask["counts"] for mask in _compress(polygons, height, width)] if polygons else []


def _run_lengths(mask: Fields, height: int, width: int) -> bytes:
    size, counts = mask.get("size"), mask.get("counts")
    if size is not None and not (isinstance(size, list) and [*map(whole, size)] == [height, width]):
        raise refusal(mask, "size", f"the image's height and width, {[height, width]}")
    if isinstance(counts, str):
        text = counts.encode(errors="replace")
        # Numba would compile the loop a second time for read-only bytes.
        if len(decode(np.frombuffer(bytearray(text), np.uint8), height * width)):
            return text
    elif isinstance(counts, list | array):
        runs = [run for run in map(whole, counts) if run is not None and run >= 0]
        if len(runs) == len(counts) and sum(runs) == height * width:
            return _compress({"size": [height, width], "counts": runs}, height, width)["counts"]
    raise DataError(
        f"the mask's 'counts' must be the lengths of runs that cover the {height * width:,} pixels of its image, "
        "as a list or in COCO's compressed form."
    )


def _compress(shapes: Any, height: int, width: int) -> Any:
    # Which pixels a polygon covers is defined by this library alone.
    try:
        import pycocotools.mask
    except ImportError:
        raise DataError("'pixelwise_masks' needs pycocotools on the workers: pip install 'feedline[coco]'.") from None
    return pycocotools.mask.frPyObjects(shapes, height, width)
