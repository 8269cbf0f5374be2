"""segmentation.random_mask_pixel"""

import numpy as np

from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.kernel import table_of
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.native.primitives import native, pointer
from feedline_server.ops.common.axes import INTEGERS, dense_strides, require_type, shown
from feedline_server.ops.random.base import RandomOperator

# The foreground is counted in blocks, so that only one of them is searched for the pixel.
_BLOCK = 4096


@operator("segmentation.random_mask_pixel")
class RandomMaskPixel(RandomOperator, HostOperator):
    """Draw a pixel of a mask evenly, from all of it or from its foreground."""

    role = "measure"

    mask = Input("Any tensors but those of float16.", host_needs=Needs.DATA)
    pixel = Output("Its coordinate on each axis, as int64.")

    foreground: PerSample = Arg("int", "Unless 0, draw from the foreground if there is any.", 0, per_sample=True)
    threshold: PerSample = Arg("float", "The foreground is what exceeds this.", 0.0, per_sample=True)
    value: PerSample = Arg("int", "The foreground is what equals this, in place of `threshold`.", per_sample=True)

    def check(self) -> None:
        self.refuse_together("threshold", "value")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["bool", *INTEGERS, "float32", "float64"], "the mask")
        return Spec(np.dtype(np.int64), (source.ndim,))

    def compute(self, batch: Batch, mask: Ragged) -> Ragged:
        refuse_rows(mask.counts == 0, lambda row: f"a mask of shape {shown(mask.shapes[row])} has no pixel to draw.")
        fractions = rng.uniform(self.sample_keys(batch), 1)
        places = (fractions * mask.counts).astype(np.int64)
        if "value" in self.node.args:
            high = self.value.values(batch)
            low = np.nextafter(high, -np.inf)
        else:
            low, high = self.threshold.values(batch), np.full(len(batch), np.inf)
        counts = mask.counts * (self.foreground.values(batch) != 0)
        element = np.empty(0, np.uint8 if mask.dtype == bool else mask.dtype)
        samples = table_of(source=mask.addresses, count=counts, low=low, high=high, fraction=fractions)
        batch.in_parallel(lambda rows: _find(element, samples[rows], places[rows]), counts)
        return Ragged.from_dense(places[:, None] // dense_strides(mask.shapes) % mask.shapes)


@native
def _find(element: np.ndarray, samples: np.ndarray, places: np.ndarray) -> None:
    """The foreground is above `low` and up to `high`. A sample without any keeps its place."""
    for row, sample in enumerate(samples):
        low, high, count = sample.low, sample.high, sample.count
        totals, total = np.empty(-(-count // _BLOCK), np.int64), 0
        for block in range(len(totals)):
            values = pointer(sample.source + block * _BLOCK * element.itemsize, element)
            for place in range(min(_BLOCK, count - block * _BLOCK)):
                total += (values[place] > low) & (values[place] <= high)
            totals[block] = total
        if total == 0:
            continue
        wanted, block = int(sample.fraction * total), 0
        while totals[block] <= wanted:
            block += 1
        values, seen = pointer(sample.source, element), totals[block - 1] if block else 0
        for place in range(block * _BLOCK, count):
            seen += (values[place] > low) & (values[place] <= high)
            if seen > wanted:
                places[row] = place
                break
