"""Queues the decoder's kernels for a batch. Each .cu file says what its kernel does."""

import functools

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, copied
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.decoders.jpeg.layout import IMAGE, PATCH_HEIGHT, PATCH_WIDTH, SPAN_BYTES, SPANS_A_TILE, Layout
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, DAMAGED, IRREGULAR, UNSETTLED

_SPAN_RECORD, _TILE_RECORD, _BLOCK_BYTES = 32, 52, 128
_COLOURS = {"RGB": 0, "BGR": 1, "YCBCR": 2, "RAW": 3}
_SHARED: dict[str, int | np.dtype] = {
    "Image": IMAGE,
    "COMPLETE": COMPLETE,
    "DAMAGED": DAMAGED,
    "IRREGULAR": IRREGULAR,
    "UNSETTLED": UNSETTLED,
    "SPAN_BYTES": SPAN_BYTES,
    "SPANS_A_TILE": SPANS_A_TILE,
    "SPAN_RECORD": _SPAN_RECORD,
    "TILE_RECORD": _TILE_RECORD,
    "PATCH_HEIGHT": PATCH_HEIGHT,
    "PATCH_WIDTH": PATCH_WIDTH,
}


@functools.cache
def kernels_for(output_type: str, dtype: np.dtype) -> tuple[Kernel, ...]:
    def kernel(name: str, **constants: int | np.dtype) -> Kernel:
        return Kernel.of(f"decoders/jpeg/gpu/{name}.cu", name, **(_SHARED | constants))

    colours = _COLOURS.get(output_type.upper(), _COLOURS["RGB"])
    write_pixels = kernel("write_pixels", Out=dtype, COLOURS=colours, **_COLOURS)
    return kernel("settle_tiles"), kernel("link_tiles"), kernel("store_coefficients"), write_pixels


def scratch_bytes(layout: Layout) -> int:
    return layout.blocks * _BLOCK_BYTES + layout.tiles * (SPANS_A_TILE * _SPAN_RECORD + _TILE_RECORD)


def queue_decoding(
    stream: Stream, layout: Layout, output_type: str, files: DeviceRagged, out: DeviceRagged, results: np.ndarray
) -> None:
    """`results` will get a verdict, as uint32, for each image of the layout."""
    settle_tiles, link_tiles, store_coefficients, write_pixels = kernels_for(output_type, out.dtype)
    table = copied(layout.images)
    table["file"] = files.addresses[layout.rows]
    images = stream.upload(table)
    numbers = np.arange(len(table), dtype=np.int32)
    tile_owners = stream.upload(np.concatenate([numbers.repeat(table["tiles"]), numbers.repeat(table["patches"])]))
    patch_owners = tile_owners + layout.tiles * numbers.itemsize
    tiles = stream.allocate(layout.tiles * _TILE_RECORD)
    spans = stream.allocate(layout.tiles * SPANS_A_TILE * _SPAN_RECORD)
    zeroed = layout.blocks * _BLOCK_BYTES + results.nbytes
    coefficients = stream.allocate(zeroed)
    verdicts = coefficients + layout.blocks * _BLOCK_BYTES

    stream.clear(coefficients, zeroed)
    for is_first_launch in (1, 0):
        arguments = [images, tile_owners, tiles, spans, is_first_launch]
        stream.launch(settle_tiles, (layout.tiles,), SPANS_A_TILE, arguments)
    stream.launch(link_tiles, (len(table),), SPANS_A_TILE, [images, tiles, spans, verdicts])
    arguments = [images, tile_owners, tiles, spans, coefficients, verdicts]
    stream.launch(store_coefficients, (layout.tiles,), SPANS_A_TILE, arguments)
    arguments = [images, patch_owners, coefficients, out.pointer, verdicts]
    stream.launch(write_pixels, (layout.patches,), PATCH_WIDTH, arguments)
    stream.copy(results, verdicts, results.nbytes)
