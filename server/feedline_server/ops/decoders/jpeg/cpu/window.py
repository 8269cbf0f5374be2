"""Takes a run of files through the stages: the blocks that a window touches become planes, and those become pixels."""

from typing import Any

import numpy as np
from numba import uint64

from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import inner, native
from feedline_server.ops.decoders.jpeg.cpu import colour, huffman, scan
from feedline_server.ops.decoders.jpeg.cpu.entry_points import EntryPoints
from feedline_server.ops.decoders.jpeg.cpu.transform import transform
from feedline_server.ops.decoders.jpeg.header import BASELINE
from feedline_server.ops.decoders.jpeg.layout import lay_out
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, IRREGULAR
from feedline_server.ops.decoders.pictures import Pictures

# The leaps' tables take as long to fill as they save on passing over about this many bytes.
_LEAST_BYTES_TO_LEAP = 1 << 13
_GRAY_CHROMA = 128
_MOST_SCALE = (1 << 15) - 1  # already too large for any coefficient but 0


def decode_jpegs(pictures: Pictures, files: Ragged, out: Ragged) -> np.ndarray:
    """Fill `out`, which is uint8 with RGB or a gray file's one channel. Returns each row's verdict, or 0."""
    verdicts = np.zeros(len(files), np.int64)
    if len(rows := np.flatnonzero(pictures.jpegs["kind"] == BASELINE)):
        images = lay_out(pictures, files, out, rows).images
        points = EntryPoints(pictures.memo, images, files, rows)
        _decode_all(images, rows, files.data, files.starts, points.visits, points.entries, out.data, verdicts)
        points.keep(verdicts[rows])
    return verdicts


@native
def _decode_all(
    images: np.ndarray,
    rows: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    visits: np.ndarray,
    entries: np.ndarray,
    target: np.ndarray,
    verdicts: np.ndarray,
) -> None:
    for number in range(len(rows)):
        image, row = images[number], rows[number]
        # Three planes, each with room for luma's size, and then a row for each at full width.
        stride = image.kept_mcus[1] * 8 * image.across[0] + colour.SLACK
        size = image.kept_mcus[0] * 8 * image.down[0] * stride
        planes = np.empty(3 * (size + stride), np.uint8)
        file = data[starts[row] : starts[row] + image["size"]]
        verdicts[row] = _fill_planes(file, image, visits[number], entries, planes, size, stride)
        if verdicts[row] == COMPLETE:
            _write_pixels(image, planes, size, stride, target)


@inner
def _fill_planes(
    file: np.ndarray, jpeg: Any, visit: Any, entries: np.ndarray, planes: np.ndarray, size: int, stride: int
) -> int:
    """Transform the MCUs that the window needs. On a first visit, read the whole scan and note its entry points."""
    rows, columns = -(-jpeg.height // (8 * jpeg.down[0])), jpeg.mcus_a_row
    top, left = jpeg.first_mcu[0], jpeg.first_mcu[1]
    bottom, right = top + jpeg.kept_mcus[0], left + jpeg.kept_mcus[1]
    stream, ends = np.empty(len(file) - jpeg.scan + scan.OVERRUN, np.uint8), np.empty(jpeg.restarts + 1, np.int64)
    verdict = scan.unstuff(file, jpeg.scan, stream, ends)
    has_end_marker = verdict != scan.UNMARKED
    if has_end_marker and verdict != COMPLETE:
        return verdict
    verdict = COMPLETE
    steps = np.empty((4, 1 << huffman.LOOKUP_BITS), np.uint16)
    leaps = np.empty((2, 1 << huffman.LOOKUP_BITS), np.uint16)
    spacing, is_known = visit.spacing, visit.is_known
    passed = (bottom - top) * (left % spacing) if is_known else rows * columns - (bottom - top) * (right - left)
    leaping = len(stream) * passed >= _LEAST_BYTES_TO_LEAP * rows * columns
    for place in range(4):
        huffman.fill_steps(steps, place, file, jpeg.huffman[place])
        if place % 2 and leaping:
            huffman.fill_leaps(leaps, steps, place)
        elif place % 2:
            for index in range(1 << huffman.LOOKUP_BITS):
                leaps[place >> 1, index] = huffman.NO_LEAP
    scales = np.empty(3 * 64, np.int16)
    for component in range(jpeg.components):
        table = jpeg.quantization[component]
        wide = file[table] >> 4
        for k in range(64):
            at = table + 1 + (k << wide)
            scales[64 * component + scan.ZIGZAG[k]] = min(256 * wide * file[at] + file[at + wide], _MOST_SCALE)
    blocks, state = np.zeros(64 * (jpeg.mcu_blocks * (right - left) + 1), np.int16), np.zeros(scan.STATE_SIZE, np.int64)
    # The part of the picture that is read, in MCUs.
    above, below, begin, end = (top, bottom, left - left % spacing, right) if is_known else (0, rows, 0, columns)
    for row in range(above, below):
        kept = (right - left) * (top <= row < bottom)
        for start in range(begin, end, spacing):
            entry = visit.first + row * -(-columns // spacing) + start // spacing
            if is_known:
                scan.enter(entries[entry], state, row * columns + start, jpeg.restart_interval, ends)
            elif visit.count:
                scan.note_entry(entries[entry], state)
            stop = min(start + spacing, end)
            found = scan.read_mcus(
                file, jpeg, stream, ends, steps, leaps, state, start, stop, left, left + kept, blocks
            )
            if found != COMPLETE:
                return found if has_end_marker else IRREGULAR  # the kernels may have no verdict on such a file
        at = 0
        for component in range(jpeg.components):
            across, down = jpeg.across[component], jpeg.down[component]
            for y in range((row - top) * down, (row - top + 1) * down):
                for x in range(across):
                    corner = component * size + 8 * (y * stride + x)
                    for mcu in range(kept):
                        block, to = at + 64 * jpeg.mcu_blocks * mcu, corner + 8 * across * mcu
                        if transform(blocks, block, scales, 64 * component, planes, to, stride):
                            verdict = IRREGULAR  # and yet go on, since damage may follow
                    at += 64
    return verdict if is_known or scan.is_finished(state, ends) else IRREGULAR


@inner
def _write_pixels(jpeg: Any, planes: np.ndarray, size: int, stride: int, target: np.ndarray) -> None:
    # From here on, places count from the planes' corner, and the picture goes on from there for `extent`.
    above, beside = jpeg.first_mcu[0] * 8 * jpeg.down[0], jpeg.first_mcu[1] * 8 * jpeg.across[0]
    extent = jpeg.height - above, min(jpeg.width - beside, stride - colour.SLACK)
    top, left, height, width = jpeg.corner[0] - above, jpeg.corner[1] - beside, jpeg.extents[0], jpeg.extents[1]
    to, row_step, step, channels = jpeg.target, jpeg.strides[0], jpeg.strides[1], jpeg.channels
    sums, pixels = np.empty(stride, np.int16), np.empty(3 * stride, np.uint8)
    rows = np.empty(3, np.int64)
    for component in range(jpeg.components, 3):
        rows[component] = 3 * size + component * stride
        for x in range(stride):
            planes[uint64(rows[component] + x)] = _GRAY_CHROMA
    for y in range(top, top + height):
        rows[0] = y * stride
        for component in range(1, jpeg.components):
            wide, tall = jpeg.across[0] // jpeg.across[component], jpeg.down[0] // jpeg.down[component]
            plane, own = component * size, 3 * size + component * stride
            near = plane + y // tall * stride
            rows[component] = own
            # libjpeg smooths only where samples double, and not across a picture that is just two of them wide.
            if wide * tall > 1 and tall <= 2 and (wide == 1 or (wide == 2 and jpeg.width > 4)):
                other = min(max(y + 2 * (y & 1) - 1, 0), extent[0] - 1) if tall == 2 else y
                far, count = plane + other // tall * stride, -(-extent[1] // wide)
                colour.upsample(planes, own, near, far, count, wide, tall, y & 1, sums)
            elif wide > 1:
                for x in range(left, left + width):
                    planes[uint64(own + x)] = planes[uint64(near + x // wide)]
            else:
                rows[component] = near
        line, start = planes, rows[0] + left
        if channels == 3:
            colour.to_rgb(pixels, planes, rows[0] + left, rows[1] + left, rows[2] + left, width)
            line, start = pixels, 0
        if step == channels:
            for i in range(width * channels):
                target[uint64(to + i)] = line[uint64(start + i)]
        else:
            for x in range(width):
                for c in range(channels):
                    target[uint64(to + x * step + c)] = line[uint64(start + x * channels + c)]
        to += row_step
