"""segmentation.select_masks"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import copy_bytes, native
from feedline_server.ops.common.axes import require_type, shown
from feedline_server.ops.detection.checks import width_of

_SOUND, _TWICE, _ABSENT, _OUTSIDE = range(4)
_FAULTS = {
    _TWICE: "'mask_ids' has the mask {} twice. Give each once.",
    _ABSENT: "'mask_ids' has the mask {}, but no polygon belongs to it.",
    _OUTSIDE: "a polygon of the mask {} ends before it starts, or lies outside the vertices.",
}


@operator("segmentation.select_masks")
class SelectMasks(HostOperator):
    """Keep the polygons of some masks, as `readers.coco` gives them, in the order of `mask_ids`.

    A mask that has several polygons keeps them all, where DALI keeps only its last.
    """

    mask_ids = Input("int32 `[K]`: the masks to keep, each once.", host_needs=Needs.DATA)
    polygons = Input("int32 `[N, 3]`: a mask, its first vertex and the one after its last.", host_needs=Needs.DATA)
    vertices = Input("Any type, with a row of coordinates for each vertex.", host_needs=Needs.DATA)
    kept_polygons = Output("Rows as in `polygons`, which count in the kept vertices.")
    kept_vertices = Output("Their vertices.")

    reindex_masks: bool = Arg("bool", "Number the masks by their places in `mask_ids`.", False)

    def infer(self, mask_ids: Spec, polygons: Spec, vertices: Spec) -> tuple[Spec, Spec]:
        for name, spec, ndim in (("mask_ids", mask_ids, 1), ("polygons", polygons, 2), ("vertices", vertices, 2)):
            if spec.ndim != ndim:
                raise ArgumentError(f"'{name}' has the shape {shown(spec.extents()[0])}, but needs {ndim} axes.")
        require_type(mask_ids.dtype, ["int32"], "'mask_ids'")
        require_type(polygons.dtype, ["int32"], "'polygons'")
        return Spec(polygons.dtype, (None, 3)), Spec(vertices.dtype, (None, vertices.shape[1]))

    def compute(self, batch: Batch, mask_ids: Ragged, polygons: Ragged, vertices: Ragged) -> tuple[Ragged, Ragged]:
        width_of(polygons, [3], "polygons")
        batch.claim(64 * int(mask_ids.offsets[-1]) + 24 * int(polygons.offsets[-1]))
        ids, edges, shapes = mask_ids.spread().data, mask_ids.offsets, vertices.shapes.copy()
        # Sorted by sample and then by mask, so that a polygon's mask is found by bisection.
        order = np.argsort((np.repeat(np.arange(len(batch)), mask_ids.counts) << 32) + ids, kind="stable")
        table, table_edges = polygons.spread().data.reshape(-1, 3), polygons.offsets // 3
        places, counts = np.full(len(table), len(ids)), polygons.shapes.copy()
        fault, row, mask = _match(ids[order], order, edges, table, table_edges, places, counts, shapes)
        if fault != _SOUND:
            raise SampleError(row, _FAULTS[fault].format(mask))
        refuse_rows(shapes[:, 0] >= 2**31, lambda row: f"the masks have {shapes[row, 0]:,} vertices, beyond int32.")
        kept = np.argsort(places, kind="stable")[: counts[:, 0].sum()]
        chosen, result = table[kept], batch.room_for(Extents.of(Spec(vertices.dtype, ()), shapes))
        if self.reindex_masks:
            chosen[:, 0] = places[kept] - np.repeat(edges[:-1], counts[:, 0])
        _copy(result.addresses, vertices.addresses, shapes[:, 1] * vertices.dtype.itemsize, counts, chosen)
        return Ragged.from_flat(chosen.ravel(), counts), result


@native
def _match(
    ascending: np.ndarray,
    order: np.ndarray,
    edges: np.ndarray,
    polygons: np.ndarray,
    polygon_edges: np.ndarray,
    places: np.ndarray,
    polygon_shapes: np.ndarray,
    vertex_shapes: np.ndarray,
) -> tuple[int, int, int]:
    """Give each kept polygon the place of its mask among the batch's, and change the shapes to the new ones.

    Returns the first fault, with its row and its mask.
    """
    is_found = np.zeros(len(ascending), np.bool_)
    for row in range(len(vertex_shapes)):
        begin, end, count, total = edges[row], edges[row + 1], 0, 0
        for at in range(begin + 1, end):
            if ascending[at] == ascending[at - 1]:
                return _TWICE, row, ascending[at]
        for polygon in range(polygon_edges[row], polygon_edges[row + 1]):
            mask, first, after = polygons[polygon, 0], polygons[polygon, 1], polygons[polygon, 2]
            low, high = begin, end
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if ascending[middle] < mask else (low, middle)
            if low < end and ascending[low] == mask:
                if not 0 <= first <= after <= vertex_shapes[row, 0]:
                    return _OUTSIDE, row, mask
                places[polygon], is_found[low] = order[low], True
                count, total = count + 1, total + after - first
        for at in range(begin, end):
            if not is_found[at]:
                return _ABSENT, row, ascending[at]
        polygon_shapes[row, 0], vertex_shapes[row, 0] = count, total
    return _SOUND, 0, 0


@native
def _copy(targets: np.ndarray, sources: np.ndarray, widths: np.ndarray, shapes: np.ndarray, kept: np.ndarray) -> None:
    """The `kept` polygons then count in the new vertices."""
    polygon = 0
    for row in range(len(targets)):
        done, width = 0, widths[row]
        for _ in range(shapes[row, 0]):
            first, count = kept[polygon, 1], kept[polygon, 2] - kept[polygon, 1]
            copy_bytes(targets[row] + done * width, sources[row] + first * width, count * width)
            kept[polygon, 1], kept[polygon, 2] = done, done + count
            polygon, done = polygon + 1, done + count
