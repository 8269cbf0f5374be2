"""external_source. Its Python function is written by hand, in the client, because it takes callables."""

import numpy as np

from feedline.errors import DataError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Stored


@operator("external_source")
class ExternalSource(HostOperator):
    """Take data from the program that runs the pipeline. In-process only.

    The data comes from `source` (a callable, an iterable or a generator function, with `num_outputs`,
    `cycle`, `batch` and `batch_info` as in DALI) or from `Pipeline.feed_input`. It is outside the promise
    that a seed repeats a run.
    """

    data = Output("The samples, as they were given.")

    layout: str = Arg("str", 'The names of the samples\' axes, such as "HWC".', "")
    dtype: np.dtype | None = Arg("dtype", "The type that the data must have.")
    ndim: int | None = Arg("int", "The number of axes that the samples must have.", minimum=0)
    repeat_last: bool = Arg("bool", "If nothing was fed for a run, use the last batch again.", False)
    blocking: bool = Arg("bool", "If nothing was fed for a run, wait for another thread to feed it.", False)

    no_copy = Ignored("bool")
    parallel = Ignored("bool")
    prefetch_queue_depth = Ignored("int")
    use_copy_kernel = Ignored("bool")

    def accept(self, samples: list[np.ndarray], layout: str | None) -> Ragged:
        """Check a batch against what was declared, and pack it."""
        if not samples:
            raise DataError("got a batch with no samples.")
        if layout and self.layout and layout != self.layout:
            raise DataError(f"was fed the layout {layout!r}, but declares {self.layout!r}.")
        layout = layout or self.layout
        dtype = samples[0].dtype if self.dtype is None else self.dtype
        ndim = self.ndim if self.ndim is not None else len(layout) or samples[0].ndim
        if layout and len(layout) != ndim:
            raise DataError(f"the layout {layout!r} does not have {ndim} axes, as 'ndim' says.")
        for row, sample in enumerate(samples):
            if sample.dtype != dtype or sample.ndim != ndim:
                raise DataError(
                    f"sample {row} is {sample.dtype} of shape {sample.shape}; expected {dtype} with {ndim} axes"
                    + (f" ({layout})." if layout else ".")
                )
        return Ragged.from_samples(samples, layout)

    def compute(self, batch: Batch, *inputs: Extents) -> Stored:
        return batch.task.fed[self.node.outputs[0]]
