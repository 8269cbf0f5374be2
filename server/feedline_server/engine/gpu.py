"""The kernel stage on a GPU: uploads, one launch for each step, and results written where they are delivered."""

import numpy as np

from feedline_server.engine.compile.program import Prepared
from feedline_server.engine.device import Gpu, GpuStream
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged

# A value of up to this many bytes travels with the tables. The CPU copies that in about the time of a call to CUDA.
_MOST_AMONG_TABLES = 1 << 15


class GpuWork:
    """A batch's kernels, in flight from the moment this is made. `seconds` is how long the GPU took."""

    def __init__(self, gpu: Gpu, batch: Prepared, destination: np.ndarray | int) -> None:
        self._gpu = gpu
        self._batch = batch
        self._destination = destination
        self.seconds = 0.0
        self._stream: GpuStream | None = self._queue()

    def cancel(self) -> None:
        """Queued GPU work cannot be withdrawn."""

    def wait(self) -> None:
        if self._stream:
            self.seconds += self._stream.wait()
            self._stream = None
        for step in self._batch.steps:
            with self._batch.branches.locating(step.op.node.outputs[0]), blaming(step.op.node.label):
                again = step.op.review(step.params)
            if again:
                # Before later steps are reviewed, since they have seen a result that does not stand.
                self._stream = self._queue()
                return self.wait()

    def _queue(self) -> GpuStream:
        with self._gpu.selected():
            stream = self._gpu.stream(self._batch.workspace)
            try:
                queue_work(stream, self._batch, self._destination)
                stream.close()
            except BaseException:
                stream.wait()  # what was queued may still write to the destination
                raise
        return stream


def queue_work(stream: GpuStream, batch: Prepared, destination: np.ndarray | int) -> None:
    storage, on_device = batch.program.storage, isinstance(destination, int)
    direct = {storage(name): int(destination) + offset for name, _, offset in batch.places if on_device}
    pointers: dict[str, int] = {}

    def place(name: str) -> DeviceRagged:
        if (owner := storage(name)) not in pointers:
            pointers[owner] = _bring(stream, batch.values[owner], direct.get(owner))
        return batch.values[name].on_device(pointers[owner])

    # Uploads go first: one from pageable memory, such as the labels, would wait for the kernels before it.
    for name in [*direct, *(name for step in batch.steps for name in step.op.node.inputs)]:
        place(name)
    for step in batch.steps:
        node = step.op.node
        stream.label = node.label
        with batch.branches.locating(node.outputs[0]), blaming(node.label):
            step.op.gpu(stream, step.params, [place(name) for name in node.inputs], place(node.outputs[0]))
    stream.label = ""
    for name, value, offset in batch.places:
        if isinstance(destination, int):
            if destination + offset != (pointer := place(name).pointer):
                stream.copy(destination + offset, pointer, value.nbytes)
        elif isinstance(value, Ragged):
            value.on_host(destination[offset:]).data[:] = value.data
        else:
            stream.copy(destination[offset:], place(name).pointer, value.nbytes)


def _bring(stream: GpuStream, value: Extents, wanted_at: int | None) -> int:
    """Where a value is on the device, or where its kernel is to write it."""
    if isinstance(value, DeviceRagged):
        return value.pointer
    if isinstance(value, Ragged) and value.repeated:
        return stream.resident(value.data)
    if isinstance(value, Ragged) and not wanted_at and value.nbytes <= _MOST_AMONG_TABLES:
        return stream.upload(value.data)
    pointer = wanted_at or stream.allocate(value.nbytes)
    if isinstance(value, Ragged):
        stream.copy(pointer, value.data, value.nbytes)
    return pointer
