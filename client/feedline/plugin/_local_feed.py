"""A feed from a pipeline that runs in this process."""

import collections
import contextlib
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from feedline._arrays.base import Framework
from feedline._arrays.cuda_driver import Fence, cuda_device
from feedline._arrays.span import Span
from feedline._arrays.strings import as_strings
from feedline._arrays.tensor_list import TensorList
from feedline._arrays.unpack import require_dense
from feedline._core.order import Schedule, Sharding
from feedline._core.run_checkpoint import START, Mark, RunCheckpoint
from feedline._core.sources import independent_readers
from feedline.errors import ArgumentError, DeviceError, StateError
from feedline.pipeline import Pipeline
from feedline.plugin._feed import Feed, row_readers

_Reads = collections.deque[tuple[Fence, object]]


class LocalFeed(Feed):
    """`places` has a framework, with its device, for each output. Those in `ragged` are lists of samples, and
    those in `strings` of `str`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        names: Sequence[str],
        places: Sequence[Framework],
        ragged: Collection[int],
        strings: Collection[int],
    ) -> None:
        self._pipeline, self._names, self._places, self._ragged = pipeline, names, places, ragged
        self._strings = strings
        self._failure: Exception | None = None
        self._results: Sequence[TensorList] | None = None  # kept until they have been converted
        # The engine's GPU memory must not return to its pool while the framework's copy of it is still queued.
        self._reads: _Reads = collections.deque()
        self._finish_reads = weakref.finalize(self, _finish, self._reads)
        self._finish_reads.atexit = False
        self.batch_size, self.outputs = pipeline.batch_size, len(places)
        run = pipeline._built()
        described = run.describe()
        self.independent = independent_readers(described)
        metas = {name: meta for name, meta in pipeline.reader_meta().items() if name not in self.independent}
        self.readers = {name: meta["pad_last_batch"] for name, meta in metas.items()}
        self._takes_feed_input = bool(described["fed"])
        if metas and run.has_run and not self._takes_feed_input:
            self._pipeline = pipeline._with()  # it has run before, so its reader is not at the start of an epoch
        goes_on = run.has_run and self._pipeline is pipeline
        self.resumed = None if goes_on else pipeline._resumed
        self.mark = run.mark if goes_on else self.resumed.mark if self.resumed else START
        samples, sharding = None, Sharding()
        for meta in metas.values():  # readers in step agree on these
            samples = meta["epoch_size"]
            sharding = Sharding(meta["shard_id"], meta["number_of_shards"], meta["stick_to_shard"])
        self.schedule = Schedule(samples, sharding, self.batch_size, last_batch="pad")

    def pad(self) -> None:
        if any(self.readers.values()):
            return
        if self._takes_feed_input:
            raise ArgumentError("with feed_input, PARTIAL and DROP need pad_last_batch=True on the pipeline's reader.")
        self._pipeline = self._pipeline._with()
        for node in row_readers(self._pipeline.to_dict()["nodes"], self.independent):
            node["args"] = node.get("args", {}) | {"pad_last_batch": True}

    def run(self) -> list[Any]:
        if self._failure:  # the pipeline would go on without the batch that failed
            raise self._failure
        try:
            self._results = self._results or self._pipeline.run()
        except (StopIteration, StateError):
            raise
        except Exception as error:
            self._failure = error
            raise
        while self._reads and self._reads[0][0](False):
            self._reads.popleft()
        outputs = [self._convert(position, result) for position, result in enumerate(self._results)]
        self._results, self.mark = None, self._pipeline._built().mark
        return outputs

    def restart(self) -> None:
        self._pipeline.reset()
        self.mark = self._pipeline._built().mark

    def checkpoint(self, mark: Mark) -> RunCheckpoint:
        return self._pipeline._checkpoint_at(mark)

    def close(self) -> None:
        self._finish_reads()
        del self._pipeline

    def _convert(self, position: int, result: TensorList) -> Any:
        name, framework = self._names[position], self._places[position]
        shapes = np.array(result.shape(), np.int64)
        if position in self._strings:
            return as_strings(result.as_cpu()._flat, shapes, f"the output '{name}'")
        array = result._flat
        span = Span(name, array.dtype, 0, shapes, position in self._ragged)
        if not span.ragged:
            require_dense(position, span)
        ordinal = self._pipeline.device_id or 0
        if isinstance(array, np.ndarray) or not framework.takes_from_gpu(span) or framework.gpu_ordinal() != ordinal:
            return framework.output_from_host(result.as_cpu()._flat, span)
        output = framework.copy_on_gpu(cuda_device(ordinal), array.data.ptr, span)
        self._reads.append((framework.fence(cuda_device(ordinal)), array))
        return output


def _finish(reads: _Reads) -> None:
    with contextlib.suppress(DeviceError):  # a forked child has no GPU work to wait for
        while reads:
            reads[0][0](True)
            reads.popleft()
