"""What the rank filters share."""

from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Input, KernelOperator, Output, Plan
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.frames import naming_samples
from feedline_server.ops.common.images import image_columns, image_layout
from feedline_server.ops.common.pieces import PieceCutter, check_arguments


class RankFilter(KernelOperator):
    """Its arguments are pairs, each of which is for x and then for y."""

    images = Input("uint8, uint16 or float32, with the layout HW, HWC or CHW, or one of these after F.")
    result = Output("The filtered images.")

    follows_shapes = True

    def pairs(self) -> list[PerSample]:
        raise NotImplementedError

    def reach(self, sides: np.ndarray, *pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many pixels each row's window has before and after its own. NaN is what the graph does not show."""
        raise NotImplementedError

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8", "uint16", "float32"])
        source = replace(source, layout=image_layout(source.layout, source.ndim))
        check_arguments(self.pairs(), source, 2)
        unknown = np.full((1, 2), np.nan)
        self.reach(unknown, *(unknown if pair.ref else pair.columns(None, 2, "axes") for pair in self.pairs()))
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        cutter = PieceCutter(batch, source, self.pairs())
        columns = image_columns(cutter, source, image_layout(source.layout, source.shapes.shape[1]))
        sides, pairs = np.stack([columns["width"], columns["height"]], 1), [cutter.columns(p, 2) for p in self.pairs()]
        with naming_samples(cutter.samples):
            before, after = (part.astype(np.int64) for part in self.reach(sides, *pairs))
        scratch = cutter.counts.cumsum() - cutter.counts
        return Plan(source.shapes, cutter.pieces(**columns, before=before, after=after, scratch=scratch))
