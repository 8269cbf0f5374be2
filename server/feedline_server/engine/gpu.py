"""The kernel stage on a GPU: uploads, one launch for each step, and results written where they are delivered."""

import numpy as np

from feedline_server.engine.device import Gpu, GpuStream
from feedline_server.engine.program import Prepared
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import DeviceRagged, Ragged


def start_on_gpu(gpu: Gpu, batch: Prepared, destination: np.ndarray | int) -> GpuStream:
    stream = gpu.stream()
    try:
        _queue_work(stream, batch, destination)
    except BaseException:
        stream.wait()  # what was queued may still write to the destination
        raise
    return stream


def _queue_work(stream: GpuStream, batch: Prepared, destination: np.ndarray | int) -> None:
    direct = {name: destination + offset for name, _, offset in batch.places} if isinstance(destination, int) else {}
    on_device: dict[str, DeviceRagged] = {}

    def place(name: str) -> DeviceRagged:
        if name not in on_device:
            value = batch.values[name]
            on_device[name] = value.on_device(direct.get(name) or stream.allocate(value.nbytes))
            if isinstance(value, Ragged):
                stream.copy(on_device[name].pointer, value.data, value.nbytes)
        return on_device[name]

    # Uploads go first: one from pageable memory, such as the labels, would wait for the kernels before it.
    for name in direct:
        place(name)
    for step in batch.steps:
        node = step.op.node
        with blaming(node.label):
            step.op.gpu(stream, step.params, [place(name) for name in node.inputs], place(node.outputs[0]))
    for name, value, offset in batch.places:
        if isinstance(destination, int):
            if destination + offset != direct[name]:
                stream.copy(destination + offset, direct[name], value.nbytes)
        elif isinstance(value, Ragged):
            value.on_host(destination[offset:]).data[:] = value.data
        else:
            stream.copy(destination[offset:], on_device[name].pointer, value.nbytes)
