"""paste"""

from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, PerSample, as_single
from feedline_server.graph.declaration import Arg, Ignored, Input, Output, Plan, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window, fill_axis
from feedline_server.ops.image.base import refuse_huge
from feedline_server.ops.paste.planes import height_axis, image_layout


def _place(doc: str) -> PerSample:
    return Arg("float", doc, 0.5, per_sample=True, minimum=0, maximum=1)


@operator("paste")
class Paste(Gather):
    """Put each image on a larger canvas of one colour. `bbox_paste` moves its boxes along.

    The canvas's extents and the image's offset drop their fractions.
    """

    data = Input("Images, videos or volumes, of any type.")
    result = Output("The canvases.")

    ratio: PerSample = Arg("float", "The canvas's extents over the image's.", required=True, per_sample=True, minimum=1)
    fill_value: list[int] = Arg("int", "The canvas's colour: one value, or one a channel.", required=True, many=True)
    paste_x = _place("The image's place, from 0 at the left to 1 at the right.")
    paste_y = _place("The image's place, from 0 at the top to 1 at the bottom.")
    min_canvas_size: PerSample = Arg("float", "The canvas's least height and width.", 0.0, per_sample=True, minimum=0)
    n_channels = Ignored("int", 3)

    def infer(self, source: Spec) -> Spec:
        layout = image_layout(source.layout, source.ndim)
        fill_axis(len(self.fill_value), source.extents(), layout)
        return Spec.from_extents(source.dtype, self._canvases(None, source.extents(), layout), layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        layout = image_layout(source.layout, source.shapes.shape[1])
        canvases, axis = self._canvases(batch, source.shapes, layout), height_axis(layout, len(layout))
        places = as_single(np.stack([self.paste_y.values(batch), self.paste_x.values(batch)], axis=1))
        starts = np.zeros_like(canvases)
        starts[:, axis : axis + 2] = -np.trunc(places * as_single(canvases - source.shapes)[:, axis : axis + 2])
        fills = np.tile(truncate(np.array(self.fill_value, np.float64), source.dtype), (len(batch), 1))
        window = Window.cut(source.shapes, starts, canvases)
        return Plan(canvases, replace(window, fills=fills, fill_axis=fill_axis(fills.shape[1], source.shapes, layout)))

    def _canvases(self, batch: Batch | None, shapes: np.ndarray, layout: str) -> np.ndarray:
        axis, canvases = height_axis(layout, len(layout)), shapes.astype(np.float64)
        sides = canvases[:, axis : axis + 2]
        scaled = as_single(self.ratio.values(batch)[:, None] * sides)
        sides[:] = np.trunc(np.maximum(scaled, self.min_canvas_size.values(batch)[:, None]))
        refuse_huge(sides)
        return canvases
