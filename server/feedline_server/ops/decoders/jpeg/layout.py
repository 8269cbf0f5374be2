"""Finds each file's window in the stored picture, and shares out the files among the kernels' blocks and memory.

A scan is cut into spans, one for each thread, and the spans of one block are a tile. A window is cut into patches.
The CPU's decoder uses the windows alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.graph.ragged import Extents
from feedline_server.native.primitives import brief, inner
from feedline_server.ops.decoders.jpeg.header import JPEG
from feedline_server.ops.decoders.pictures import Pictures

# A tile and its Huffman tables just fit the 48 KiB of shared memory that every GPU gives a block.
SPAN_BYTES, SPANS_A_TILE = 124, 256
PATCH_HEIGHT, PATCH_WIDTH = 64, 128

# What the kernels read of one file. Fields of two are for the stored picture's rows and columns.
IMAGE = np.dtype(
    [
        *JPEG.descr,
        ("file", np.int64),  # its address, once it is on the device
        ("size", np.int64),
        ("mcu_blocks", np.int64),
        ("mcus_a_row", np.int64),
        ("blocks", np.int64),
        ("restarts", np.int64),  # the markers due within the scan
        ("corner", np.int64, 2),  # of the window
        ("extents", np.int64, 2),
        ("first_mcu", np.int64, 2),  # of those that the window needs
        ("kept_mcus", np.int64, 2),
        ("target", np.int64),  # where in the output the corner goes, in elements
        ("strides", np.int64, 2),
        ("channels", np.int64),
        ("first_block", np.int64),  # these count from the start of the batch
        ("first_tile", np.int64),
        ("first_patch", np.int64),
        ("tiles", np.int64),
        ("patches", np.int64),
        ("patches_a_row", np.int64),
    ]
)


@dataclass(frozen=True)
class Layout:
    rows: np.ndarray  # the samples that the kernels decode
    images: np.ndarray  # of IMAGE
    blocks: int  # whose coefficients are stored
    tiles: int
    patches: int


def lay_out(pictures: Pictures, files: Extents, result: Extents, rows: np.ndarray) -> Layout:
    images = np.empty(len(rows), IMAGE)
    # As bytes, since NumPy copies a struct field by field.
    images[:, None].view(np.uint8)[:, : JPEG.itemsize] = pictures.jpegs[:, None].view(np.uint8)[rows]
    images["size"], images["target"] = files.counts[rows], result.starts[rows]
    images["corner"], images["extents"] = pictures.corners[rows], result.shapes[rows, :2]
    images["channels"] = result.shapes[rows, 2]
    return Layout(rows, images, *_share_out(images))


@brief
def _share_out(images: np.ndarray) -> tuple[int, int, int]:
    blocks = tiles = patches = 0
    for image in images:
        _turn_to_stored(image)
        _find_mcus(image)
        image.first_block, image.first_tile, image.first_patch = blocks, tiles, patches
        image.tiles = -(-(image["size"] - image.scan) // (SPAN_BYTES * SPANS_A_TILE))
        image.patches_a_row = -(-(image.corner[1] % 8 + image.extents[1]) // PATCH_WIDTH)
        image.patches = image.patches_a_row * -(-(image.corner[0] % 8 + image.extents[0]) // PATCH_HEIGHT)
        blocks += image.kept_mcus[0] * image.kept_mcus[1] * image.mcu_blocks
        tiles += image.tiles
        patches += image.patches
    return blocks, tiles, patches


@inner
def _turn_to_stored(image: Any) -> None:
    """Move the window from the upright picture to the stored one, and set strides that undo this."""
    orientation, corner, extents, strides = image.orientation, image.corner, image.extents, image.strides
    upright = (image.width, image.height) if orientation > 4 else (image.height, image.width)
    flipped = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    strides[0], strides[1] = extents[1] * image.channels, image.channels
    for axis in range(2):
        if flipped[axis]:
            corner[axis] = upright[axis] - corner[axis] - extents[axis]
            image.target += (extents[axis] - 1) * strides[axis]
            strides[axis] = -strides[axis]
    if orientation > 4:
        for pair in (corner, extents, strides):
            pair[0], pair[1] = pair[1], pair[0]


@inner
def _find_mcus(image: Any) -> None:
    image.mcu_blocks = 0
    for c in range(image.components):
        image.mcu_blocks += image.across[c] * image.down[c]
    sides, factors = (image.height, image.width), (image.down[0], image.across[0])
    for axis in range(2):
        margin = factors[axis] > 1  # smooth upsampling looks one pixel further
        first = max(image.corner[axis] - margin, 0)
        last = min(image.corner[axis] + image.extents[axis] + margin, sides[axis]) - 1
        image.first_mcu[axis] = first // (8 * factors[axis])
        image.kept_mcus[axis] = last // (8 * factors[axis]) - image.first_mcu[axis] + 1
    image.mcus_a_row = -(-image.width // (8 * image.across[0]))
    mcus = image.mcus_a_row * -(-image.height // (8 * image.down[0]))
    image.blocks = mcus * image.mcu_blocks
    image.restarts = (mcus - 1) // image.restart_interval if image.restart_interval else 0
