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

    As in DALI, each mask gives one polygon: its last, if it has several.
    """

    mask_ids = Input("int32 `[K]`: the masks to keep, each once.", host_needs=Needs.DATA)
    polygons = Input("int32 `[N, 3]`: a mask, its first vertex and the one after its last.", host_needs=Needs.DATA)
    vertices = Input("Any type, with a row of coordinates for each vertex.", host_needs=Needs.DATA)
    kept_polygons = Output("`[K, 3]`, which count in the kept vertices.")
    kept_vertices = Output("Their vertices.")

    reindex_masks: bool = Arg("bool", "Number the masks by their places in `mask_ids`.", False)

    def infer(self, mask_ids: Spec, polygons: Spec, vertices: Spec) -> tuple[Spec, Spec]:
        for name, spec, ndim in (("mask_ids", mask_ids, 1), ("polygons", polygons, 2), ("vertices", vertices, 2)):
            if spec.ndim != ndim:
                raise ArgumentError(f"'{name}' has the shape {shown(spec.extents()[0])}, but needs {ndim} axes.")
        require_type(mask_ids.dtype, ["int32"], "'mask_ids'")
        require_type(polygons.dtype, ["int32"], "'polygons'")
        return Spec(polygons.dtype, (mask_ids.shape[0], 3)), Spec(vertices.dtype, (None, vertices.shape[1]))

    def compute(self, batch: Batch, mask_ids: Ragged, polygons: Ragged, vertices: Ragged) -> tuple[Ragged, Ragged]:
        width_of(polygons, [3], "polygons")
        batch.claim(64 * int(mask_ids.offsets[-1]) + 4 * int(polygons.offsets[-1]))
        ids, edges, shapes = mask_ids.spread().data, mask_ids.offsets, vertices.shapes.copy()
        # Sorted by sample and then by mask, so that a polygon's mask is found by bisection.
        order = np.argsort((np.repeat(np.arange(len(batch)), mask_ids.counts) << 32) + ids, kind="stable")
        chosen, firsts = np.empty((len(ids), 3), np.int32), np.full(len(ids), -1)
        table = polygons.spread().data.reshape(-1, 3), polygons.offsets // 3
        fault, row, mask = _choose(ids, edges, order, ids[order], *table, self.reindex_masks, shapes, chosen, firsts)
        if fault != _SOUND:
            raise SampleError(row, _FAULTS[fault].format(mask))
        refuse_rows(shapes[:, 0] >= 2**31, lambda row: f"the masks have {shapes[row, 0]:,} vertices, beyond int32.")
        result = batch.room_for(Extents.of(Spec(vertices.dtype, ()), shapes))
        _copy(result.addresses, vertices.addresses, shapes[:, 1] * vertices.dtype.itemsize, edges, chosen, firsts)
        return Ragged.from_flat(chosen.ravel(), np.hstack([mask_ids.shapes, polygons.shapes[:, 1:]])), result


@native
def _choose(
    ids: np.ndarray,
    edges: np.ndarray,
    order: np.ndarray,
    ascending: np.ndarray,
    polygons: np.ndarray,
    polygon_edges: np.ndarray,
    reindex: bool,
    shapes: np.ndarray,
    chosen: np.ndarray,
    firsts: np.ndarray,
) -> tuple[int, int, int]:
    """Fill in the new polygons and their first old vertices, and change the vertices' `shapes` to the new ones.

    Returns the first fault, with its row and its mask.
    """
    for row in range(len(shapes)):
        begin, end = edges[row], edges[row + 1]
        for place in range(begin + 1, end):
            if ascending[place] == ascending[place - 1]:
                return _TWICE, row, ascending[place]
        for polygon in range(polygon_edges[row], polygon_edges[row + 1]):
            mask, first, after = polygons[polygon, 0], polygons[polygon, 1], polygons[polygon, 2]
            low, high = begin, end
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if ascending[middle] < mask else (low, middle)
            if low < end and ascending[low] == mask:
                if not 0 <= first <= after <= shapes[row, 0]:
                    return _OUTSIDE, row, mask
                firsts[order[low]], chosen[order[low], 2] = first, after - first
        total = 0
        for place in range(begin, end):
            if firsts[place] < 0:
                return _ABSENT, row, ids[place]
            chosen[place, 0], chosen[place, 1] = place - begin if reindex else ids[place], total
            total += chosen[place, 2]
            chosen[place, 2] = total
        shapes[row, 0] = total
    return _SOUND, 0, 0


@native
def _copy(
    targets: np.ndarray,
    sources: np.ndarray,
    widths: np.ndarray,
    edges: np.ndarray,
    chosen: np.ndarray,
    firsts: np.ndarray,
) -> None:
    for row in range(len(targets)):
        for place in range(edges[row], edges[row + 1]):
            start, end, width = chosen[place, 1], chosen[place, 2], widths[row]
            copy_bytes(targets[row] + start * width, sources[row] + firsts[place] * width, (end - start) * width)
