"""What a transport is at the trainer's end: a way from a batch's descriptor to memory that this process can read.

Descriptors, credits and releases always travel on the Feed call. A new transport is a subclass of `Transport` in a
file of its own, and an entry in `registry.py`.
"""

import abc
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory
from feedline._service.endpoint import Endpoint
from feedline.errors import TransportError
from feedline.v1 import worker_pb2 as wire

if TYPE_CHECKING:  # a helper process starts sooner without it
    from feedline._arrays.base import Framework

# An array is the receiver's own copy. The others are a slot, which is lent until it is released.
Memory = np.ndarray | mmap.mmap | DeviceMemory


class NoAnswerError(TransportError):
    """A transport's test has timed out. Its way may be blocked for good, or the worker may only be frozen."""


@dataclass(frozen=True)
class Handshake:
    """What a receiver is made from."""

    endpoint: Endpoint
    timeout: float
    opened: wire.Opened
    allocate: Callable[[int], np.ndarray]  # memory to copy a batch into
    claim_from_helper: Callable[[wire.Segment], int] | None = None  # if the call runs in a helper process


class Receiver:
    """For one thread, which gives it every batch of a stream in order."""

    gpu: CudaDevice | None = None  # where its batches lie, unless in host memory

    def receive(self, batch: wire.Batch) -> Memory:
        raise NotImplementedError

    def skip(self, batch: wire.Batch) -> None:
        """In place of `receive`, for a batch that is no longer wanted."""

    def cancel(self) -> None:
        """Make a `receive` that could wait for long fail, now and later. Any thread may call this."""

    def close(self) -> None:
        """Let go of everything. Memory that is still in use stays valid."""


class HelperReader(Protocol):
    def start(self, batch: wire.Batch, memory: np.ndarray) -> Callable[[], None]:
        """Begin to copy the batch, and return the call that waits for that."""

    def cancel(self) -> None: ...


class Transport(abc.ABC):
    name: str
    number: wire.Transport
    gpu_uuid: str | None = None  # if only workers on this GPU can serve the trainer over it

    def for_trainer(self, framework: "Framework", named: bool) -> "Transport":
        """As it serves this trainer, which has `named` it or left the choice. Raises DeviceError if it cannot."""
        return self

    @abc.abstractmethod
    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        """Raises TransportError or DeviceError with the reason, if it does not work with this worker."""

    def wants_helper(self, endpoint: Endpoint, batch_bytes: float) -> bool:
        """Whether such batches are worth a helper process. Their size is infinite if it depends on the data."""
        return False

    def helper_reader(self, handshake: Handshake, offer: wire.Offer) -> HelperReader | None:
        """What copies batches in a helper process. Without one, a helper passes only the messages on."""
        return None
