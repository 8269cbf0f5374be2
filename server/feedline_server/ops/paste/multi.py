"""multi_paste"""

from collections.abc import Callable, Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec, refuse_oversize
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import shown
from feedline_server.ops.common.owned import OwnedKernel
from feedline_server.ops.paste.collage import Collage, collage_on_cpu, collage_on_gpu
from feedline_server.ops.paste.planes import as_planes, height_axis, image_layout

# Planning passes through a few dozen 64-bit numbers.
_BYTES_A_PIECE = 512


def _pixels(doc: str) -> PerSample:
    return Arg("int", doc, many=True, per_sample=True, minimum=0)


def _fractions(doc: str) -> PerSample:
    return Arg("float", doc, many=True, per_sample=True, minimum=0, maximum=1)


@operator("multi_paste")
class MultiPaste(CompositeOperator):
    """Paste regions of several images on a canvas of zeros, for a mosaic or CutMix. A later one covers an earlier one.

    There is a region for each of `in_ids` or, without those, for each input. The anchors and shapes have a row of y
    and x for each region, and regions must lie inside their image and the canvas. `in_ids` looks across the batch, so
    a result then depends on the batch size and the ranks.
    """

    images = Input("Images or videos of one type. Every frame gets the same regions.", most=64)
    result = Output("The canvases.")

    in_ids = _pixels("For each region, the row of the batch that it comes from. There is then one input.")
    in_anchors = _pixels("Where each region starts in its image. The default is 0.")
    in_anchors_rel = _fractions("Those, as fractions of the image. They round down.")
    shapes = _pixels("Each region's height and width. By default it runs to the end of its image.")
    shapes_rel = _fractions("Those, as fractions of the image. They round up.")
    out_anchors = _pixels("Where each region starts on the canvas. The default is 0.")
    out_anchors_rel = _fractions("Those, as fractions of the canvas. They round down.")
    output_size = _pixels("The canvas's height and width. The default is those of the sample in the first input.")
    dtype: np.dtype | None = Arg("dtype", "The type to convert to, as `cast` does.")

    def check(self) -> None:
        for name in ("in_anchors", "shapes", "out_anchors"):
            self.refuse_together(name, f"{name}_rel")
        if self.in_ids.given and len(self.node.inputs) > 1:
            raise ArgumentError(
                f"'in_ids' picks rows of one input, but there are {len(self.node.inputs)}. Drop either."
            )

    def infer(self, *inputs: Spec) -> Spec:
        first = inputs[0]
        layout = image_layout(first.layout, first.ndim)
        for other in inputs[1:]:
            if (other.dtype, image_layout(other.layout, other.ndim)) != (first.dtype, layout):
                raise ArgumentError(
                    f"the inputs must have one type and layout, not {first.dtype} {layout} and "
                    f"{other.dtype} {image_layout(other.layout, other.ndim)}."
                )
        shapes, axis = first.extents(), height_axis(layout, first.ndim)
        shapes[:, axis : axis + 2] = self._sides(None, shapes[:, axis : axis + 2])
        return Spec.from_extents(first.dtype if self.dtype is None else self.dtype, shapes, layout)

    def lower(self, parts: Lowering, *inputs: str) -> None:
        laid = parts.add(_PasteRows if self.in_ids.given else _PasteRegions, *inputs, owner=self)
        as_type(parts, laid, parts.specs[self.node.outputs[0]].dtype)

    def arrange(self, batch: Batch, inputs: Sequence[Extents]) -> Plan:
        own = inputs[0].shapes
        axis, rows = height_axis(inputs[0].layout, own.shape[1]), None
        if self.in_ids.given:
            rows, present = self._rows(batch)
            sources = own[rows]
        else:
            sources = np.stack([item.shapes for item in inputs], axis=1)
            present = np.ones((len(own), len(inputs)), bool)
        shapes = sources[:, 0].astype(np.float64)
        shapes[:, axis : axis + 2] = self._sides(batch, own[:, axis : axis + 2])
        refuse_oversize(shapes, inputs[0].dtype)
        refuse_rows(
            np.delete(sources != sources[:, :1], [axis, axis + 1], axis=2) & present[..., None],
            lambda row: (
                "the images on one canvas may differ only in height and width, but have the shapes "
                f"{', '.join(map(shown, np.unique(sources[row, present[row]], axis=0)[:8]))}."
            ),
        )
        planes, height, width, depth = as_planes(shapes.astype(np.int64), axis).T
        images, depth = sources[..., axis : axis + 2], depth[:, None]
        start, size, corner = self._regions(batch, present, images, shapes[:, None, axis : axis + 2])
        line = images[..., 1] * depth
        in_source = [start[..., 0] * line + start[..., 1] * depth, images[..., 0] * line, line]
        on_canvas = [corner[..., 0], corner[..., 1] * depth, size[..., 0], size[..., 1] * depth]
        canvases = np.stack([planes, height, width * depth[:, 0]], axis=1)
        return Plan(shapes, Collage(canvases, np.stack(in_source + on_canvas, axis=2), rows))

    def _sides(self, batch: Batch | None, own: np.ndarray) -> np.ndarray:
        if not self.output_size.given:
            return own
        sides = np.trunc(self.output_size.values(batch))
        if batch is None and self.output_size.ref and self.output_size.length is None:
            return sides
        if sides.shape[1] not in (2, 3):  # DALI lets the channels follow
            raise ArgumentError(f"'output_size' has {sides.shape[1]} values. Give a height and a width.")
        return sides[:, :2]

    def _rows(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each piece's row, and whether there is such a piece. An absent one has its sample's own row."""
        longest = int(batch.values[self.in_ids.ref].counts.max()) if self.in_ids.ref else len(self.in_ids.constant)
        batch.claim(len(batch) * longest * _BYTES_A_PIECE)
        ids = self.in_ids.ragged(batch)
        present = np.arange(max(longest, 1)) < ids.counts[:, None]
        rows = np.arange(len(batch))[:, None] + np.zeros(present.shape)
        rows[present] = ids.data
        refuse_rows(
            rows >= len(batch),
            lambda row: f"'in_ids' names the row {rows[row].max():.0f}, but this batch has only {len(batch)} samples.",
        )
        return rows.astype(np.int64), present

    def _regions(self, batch: Batch, present: np.ndarray, images: np.ndarray, canvas: np.ndarray) -> list[np.ndarray]:
        """The starts in the images, the sizes and the starts on the canvas: sample, piece, y or x."""

        def pairs(name: str, whole: np.ndarray, rounded: Callable[..., np.ndarray], default: np.ndarray) -> np.ndarray:
            pixels, fractions = getattr(self, name), getattr(self, f"{name}_rel")
            if fractions.given:
                # In single precision, as DALI has them.
                return rounded(as_single(_table(batch, fractions, present)) * as_single(whole)).astype(np.float64)
            return np.trunc(_table(batch, pixels, present)) if pixels.given else default

        origin = np.zeros(images.shape)
        start, corner = pairs("in_anchors", images, np.floor, origin), pairs("out_anchors", canvas, np.floor, origin)
        size = pairs("shapes", images, np.ceil, np.maximum(images - start, 0)) * present[..., None]
        _require_inside(start, size, images, "its image")
        _require_inside(corner, size, np.broadcast_to(canvas, size.shape), "the canvas")
        return [part.astype(np.int64) for part in (start, size, corner)]


def _table(batch: Batch, argument: PerSample, present: np.ndarray) -> np.ndarray:
    lengths = batch.values[argument.ref].counts if argument.ref else np.full(len(batch), len(argument.constant))
    regions = present.sum(axis=1)
    refuse_rows(
        lengths != 2 * regions,
        lambda row: f"'{argument.name}' has {lengths[row]} values, but needs two for each of {regions[row]} regions.",
    )
    table = np.zeros((*present.shape, 2))
    table[present] = argument.ragged(batch).data.reshape(-1, 2)
    return table


def _require_inside(start: np.ndarray, size: np.ndarray, whole: np.ndarray, what: str) -> None:
    outside = (start + size > whole).any(axis=2)

    def explain(row: int) -> str:
        piece = row, outside[row].argmax()
        span = f"from {shown(start[piece])} to {shown(start[piece] + size[piece])}"
        return f"region {piece[1]}, {span}, leaves {what}, whose height and width are {shown(whole[piece])}."

    refuse_rows(outside, explain)


class _PasteRegions(OwnedKernel):
    owner: MultiPaste

    follows_shapes = True
    cpu = staticmethod(collage_on_cpu)
    gpu = staticmethod(collage_on_gpu)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        return self.owner.arrange(batch, inputs)


class _PasteRows(_PasteRegions):
    reads_other_rows = True
