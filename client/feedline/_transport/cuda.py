"""The cuda transport: the trainer maps the GPU memory that the worker's kernels wrote."""

import contextlib
from typing import TYPE_CHECKING

from feedline._arrays.cuda_driver import cuda_device
from feedline._transport.base import Handshake, Receiver, Transport
from feedline._transport.segments import worker_segments
from feedline.errors import DeviceError
from feedline.v1 import worker_pb2 as wire

if TYPE_CHECKING:
    from feedline._arrays.base import Framework


class Cuda(Transport):
    """`ordinal` is the trainer's GPU, or None if any that this process sees will do."""

    name, number = "cuda", wire.TRANSPORT_CUDA

    def __init__(self, ordinal: int | None = None) -> None:
        self._ordinal = ordinal
        if ordinal is not None:
            with contextlib.suppress(DeviceError):  # `receiver` gives it as its reason
                self.gpu_uuid = cuda_device(ordinal).uuid

    def for_trainer(self, framework: "Framework", named: bool) -> Transport:
        if not (named or framework.holds_gpu_arrays):
            raise DeviceError("the batches are wanted in host memory.")
        return Cuda(framework.gpu_ordinal())

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        worker_uuid = handshake.opened.gpu_uuid
        ordinals = range(cuda_device(0).device_count()) if self._ordinal is None else [self._ordinal]
        for gpu in map(cuda_device, ordinals):
            if gpu.uuid == worker_uuid:
                return worker_segments(handshake, offer, gpu)
        where = "which this process does not see" if self._ordinal is None else f"and the trainer on {self.gpu_uuid}"
        raise DeviceError(f"the worker is on {worker_uuid}, {where}.")
