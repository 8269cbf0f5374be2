"""The loader's end of each transport: from a batch's descriptor to memory that this process can read."""

import mmap
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory, cuda_device
from feedline._core import timing
from feedline._service.endpoint import Endpoint
from feedline._transport.chunks import ChunkReader
from feedline._transport.socket_names import made_on_this_machine
from feedline.errors import DeviceError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

TRANSPORTS = {"cuda": wire.TRANSPORT_CUDA, "shm": wire.TRANSPORT_SHM, "grpc": wire.TRANSPORT_GRPC}
# Begins the refusals that the user could mend with a mount or a permission.
NEAR_BUT_UNSHARED = "the worker is on this machine, but"


@dataclass(frozen=True)
class Payload:
    """A batch's bytes: a private array, or memory that is lent until its slot is released."""

    memory: np.ndarray | mmap.mmap | DeviceMemory
    gpu: CudaDevice | None = None


class Receiver(Protocol):
    def receive(self, batch: wire.Batch) -> Payload: ...

    def close(self) -> None:
        """Let go of everything. Payloads that are still in use stay valid."""


class SegmentReceiver:
    """Shared memory, of a worker or of a helper process. `claim` gives a segment's descriptor."""

    def __init__(self, claim: Callable[[wire.Segment], int], gpu: CudaDevice | None) -> None:
        self._claim = claim
        self._gpu = gpu
        self._by_slot: dict[int, tuple[int, mmap.mmap | DeviceMemory]] = {}

    def receive(self, batch: wire.Batch) -> Payload:
        if self._by_slot.get(batch.slot, (None,))[0] != batch.segment.id:
            self._by_slot[batch.slot] = batch.segment.id, self.map(batch.segment)
        return Payload(self._by_slot[batch.slot][1], self._gpu)

    def close(self) -> None:
        self._by_slot.clear()

    def map(self, segment: wire.Segment) -> mmap.mmap | DeviceMemory:
        descriptor = self._claim(segment)
        try:
            os.set_inheritable(descriptor, False)
            if self._gpu:
                return self._gpu.import_shared(descriptor, segment.size)
            return mmap.mmap(descriptor, segment.size)
        except OSError as error:
            raise TransportError(f"cannot map a batch's shared memory: {error}") from None
        finally:
            os.close(descriptor)


def claim_from_worker(socket_path: str, timeout: float, segment: wire.Segment) -> int:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(min(timeout, timing.PING_INTERVAL + timing.PING_TIMEOUT))
            connection.connect(socket_path)
            connection.sendall(segment.secret)
            descriptors = socket.recv_fds(connection, 1, 1)[1]
        if descriptors:
            return descriptors[0]
        cause, advice = "gave no descriptor", None
    except TimeoutError:
        raise UnavailableError(f"the worker does not answer on its socket {socket_path}.") from None
    except OSError as error:
        cause = f"cannot be reached from here ({error.strerror or error})"
        advice = _how_to_reach(socket_path, error)
    if segment.id:  # not the probe, so the socket has worked before
        raise UnavailableError(f"the worker has gone: its socket {socket_path} {cause}.")
    raise TransportError(advice or f"the worker's socket {socket_path} {cause}.")


def _how_to_reach(socket_path: str, error: OSError) -> str | None:
    folder, why = os.path.dirname(socket_path), error.strerror or error
    mount = f"mount its --socket-dir in the trainer's container, at the same path ({folder})"
    if not made_on_this_machine(socket_path):
        return (
            f"the worker's socket {socket_path} cannot be reached from here ({why}), and it seems to be on another "
            f"host. For a worker on this one, {mount}."
        )
    if isinstance(error, FileNotFoundError):
        return f"{NEAR_BUT_UNSHARED} its socket {socket_path} is not visible here. To share memory, {mount}."
    if isinstance(error, PermissionError):
        return (
            f"{NEAR_BUT_UNSHARED} user {os.geteuid()} may not use its socket {socket_path} ({why}). To share memory, "
            f"let that user enter {folder}, or run both as one user."
        )
    return None


class ChunkReceiver:
    """grpc, received in this process into memory from `allocate`."""

    def __init__(self, endpoint: Endpoint, timeout: float, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate = allocate
        self._reader = ChunkReader(endpoint, timeout)

    def receive(self, batch: wire.Batch) -> Payload:
        memory = self._allocate(batch.size)
        self._reader.finish(self._reader.start(batch, memory))
        return Payload(memory)

    def cancel(self) -> None:
        """Make `receive` fail, now and later. Any thread may call this."""
        self._reader.cancel()

    def close(self) -> None:
        self._reader.close()


def matching_gpu(worker_uuid: str, ordinal: int | None) -> CudaDevice:
    """The worker's GPU as this process numbers it. With `ordinal`, it must be that one."""
    candidates = range(cuda_device(0).device_count()) if ordinal is None else [ordinal]
    for gpu in map(cuda_device, candidates):
        if gpu.uuid == worker_uuid:
            return gpu
    where = "which this process does not see" if ordinal is None else f"and the trainer on {cuda_device(ordinal).uuid}"
    raise DeviceError(f"the worker is on {worker_uuid}, {where}.")
