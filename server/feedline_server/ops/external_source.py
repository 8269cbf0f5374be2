"""external_source. Its Python function is written by hand, in the client, because it takes callables."""

import numpy as np

from feedline._external_source import Samples
from feedline._schema import ENUMS
from feedline.errors import DataError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec, Stored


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
    no_copy: bool = Arg(
        "bool",
        "Read a batch that is one contiguous NumPy or CuPy array where it lies, and not from a copy. It must stay "
        "unchanged until `run` has returned its results.",
        False,
    )

    parallel = Ignored("bool")
    prefetch_queue_depth = Ignored("int")
    use_copy_kernel = Ignored("bool")

    def accept(self, samples: Samples, layout: str | None) -> Stored:
        """Check a batch against what was declared, and pack it."""
        if not len(samples):
            raise DataError("got a batch with no samples.")
        if layout and self.layout and layout != self.layout:
            raise DataError(f"was fed the layout {layout!r}, but declares {self.layout!r}.")
        layout = layout or self.layout
        is_list = isinstance(samples, list)
        kinds = (
            [(sample.dtype, sample.shape) for sample in samples] if is_list else [(samples.dtype, samples.shape[1:])]
        )
        dtype = kinds[0][0] if self.dtype is None else self.dtype
        ndim = self.ndim if self.ndim is not None else len(layout) or len(kinds[0][1])
        if layout and len(layout) != ndim:
            raise DataError(f"the layout {layout!r} does not have {ndim} axes, as 'ndim' says.")
        for row, (own, shape) in enumerate(kinds):
            if own != dtype or len(shape) != ndim:
                raise DataError(
                    f"sample {row} is {own} of shape {shape}; expected {dtype} with {ndim} axes"
                    + (f" ({layout})." if layout else ".")
                )
        if dtype.name not in ENUMS["dtype"]:
            raise DataError(f"the samples are {dtype}, and must be one of {', '.join(ENUMS['dtype'])}.")
        if is_list:
            return Ragged.from_samples(samples, layout)
        extents = Extents.of(Spec(dtype, (), layout), np.tile(np.array(kinds[0][1], np.int64), (len(samples), 1)))
        if isinstance(samples, np.ndarray):
            return extents.on_host(np.ascontiguousarray(samples).reshape(-1))
        return extents.on_device(int(samples.data.ptr), samples)

    def compute(self, batch: Batch, *inputs: Extents) -> Stored:
        return batch.task.fed[self.node.outputs[0]]
