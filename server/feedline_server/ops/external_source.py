"""external_source. Its Python function is written by hand, in the client, because it takes callables."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline._graph.external_source import Samples, SampleType, check_sample_type, dtypes_and_shapes
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Output, operator
from feedline_server.graph.ragged import MAX_AXES, Extents, Ragged, Spec, Stored


@operator("external_source")
class ExternalSource(HostOperator):
    """Take data from the program that runs the pipeline.

    In-process, the data comes from `source` (a callable, an iterable or a generator function, with `num_outputs`,
    `cycle`, `batch` and `batch_info` as in DALI) or from `Pipeline.feed_input`. It is outside the promise
    that a seed repeats a run.

    A registered pipeline can have only a `source` that [keeps no state](../guides/custom-code.md#sources). Without one,
    each call of a `Client.runner` sends the data under the node's `name`, so
    `repeat_last`, `blocking` and `no_copy` do not apply.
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

    parallel: bool = Arg("bool", "In-process, call a `source` that is told its place in a pool of processes.", False)

    prefetch_queue_depth = Ignored("int")
    use_copy_kernel = Ignored("bool")

    @property
    def input_name(self) -> str:
        """What a caller gives its samples under."""
        return self.node.name or self.node.outputs[0]

    @property
    def declared(self) -> SampleType:
        return SampleType(self.dtype, self.ndim, self.layout)

    def describe_input(self) -> dict[str, Any]:
        """With None for what is left to the caller."""
        return {
            "name": self.input_name,
            "dtype": None if self.dtype is None else self.dtype.name,
            "ndim": (len(self.layout) or None) if self.ndim is None else self.ndim,
            "layout": self.layout or None,
        }

    def accept(self, samples: Samples, layout: str | None) -> Stored:
        """Check a batch against what was declared, and pack it."""
        layout = check_sample_type(dtypes_and_shapes(samples), layout, self.declared).layout
        if isinstance(samples, list):
            return Ragged.from_samples(samples, layout)
        extents = Extents.dense(samples.dtype, samples.shape, layout)
        if isinstance(samples, np.ndarray):
            return extents.on_host(np.ascontiguousarray(samples).reshape(-1))
        return extents.on_device(int(samples.data.ptr), samples)

    def compute(self, batch: Batch) -> Stored:
        return batch.task.fed[self.node.outputs[0]]


def describe_inputs(sources: Iterable[ExternalSource]) -> list[dict[str, Any]]:
    named: dict[str, ExternalSource] = {}
    for source in sources:
        if (other := named.setdefault(source.input_name, source)) is not source:
            raise ArgumentError(f"{source.node.label}: {other.node.label} is the input '{other.input_name}' too.")
    return [source.describe_input() for source in named.values()]


def spec_of(batch: Extents) -> Spec:
    """What a program for this fed batch may rely on."""
    # A short vector or a lone element can set a rank, as in `reshape` and `one_hot`. The rest is left to each batch.
    first = tuple(batch.shapes[0].tolist())
    telling = (set(first) == {1} or (len(first) == 1 and first[0] <= MAX_AXES)) and (batch.shapes == first).all()
    return Spec(batch.dtype, first if telling else (None,) * len(first), batch.layout)
