"""The loader's end of each transport: from a batch's descriptor to memory that this process can read."""

import concurrent.futures
import mmap
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import numpy as np

from feedline._cuda import CudaDevice, DeviceMemory, cuda_device
from feedline.errors import DeviceError, TransportError
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub

TRANSPORTS = {"cuda": wire.TRANSPORT_CUDA, "shm": wire.TRANSPORT_SHM, "grpc": wire.TRANSPORT_GRPC}

# One connection is bound by a single core at each end.
_CONNECTIONS = 4
_LEAST_BYTES_A_CONNECTION = 1 << 22


def open_channel(address: str) -> grpc.Channel:
    options = {
        "grpc.max_receive_message_length": -1,
        "grpc.use_local_subchannel_pool": 1,  # or all channels to one address would share a connection
        "grpc.enable_http_proxy": 0,
    }
    return grpc.insecure_channel(address, list(options.items()))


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
    """shm and cuda. Creating one maps the worker's probe, and raises if that is not possible."""

    def __init__(self, socket_path: str, probe: wire.Segment, gpu: CudaDevice | None, timeout: float) -> None:
        self._socket_path = socket_path
        self._gpu = gpu
        self._timeout = timeout
        self._by_slot: dict[int, tuple[int, mmap.mmap | DeviceMemory]] = {}
        self._map(probe)

    def receive(self, batch: wire.Batch) -> Payload:
        if self._by_slot.get(batch.slot, (None,))[0] != batch.segment.id:
            self._by_slot[batch.slot] = batch.segment.id, self._map(batch.segment)
        return Payload(self._by_slot[batch.slot][1], self._gpu)

    def close(self) -> None:
        self._by_slot.clear()

    def _map(self, segment: wire.Segment) -> mmap.mmap | DeviceMemory:
        descriptor = self._claim(segment.secret)
        try:
            if self._gpu:
                return self._gpu.import_shared(descriptor, segment.size)
            return mmap.mmap(descriptor, segment.size)
        except OSError as error:
            raise TransportError(f"cannot map the worker's shared memory: {error}") from None
        finally:
            os.close(descriptor)

    def _claim(self, secret: bytes) -> int:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(self._timeout)
                connection.connect(self._socket_path)
                connection.sendall(secret)
                descriptors = socket.recv_fds(connection, 1, 1)[1]
        except OSError as error:
            raise TransportError(
                f"the worker's socket {self._socket_path} cannot be reached from here ({error.strerror or error}), "
                "so it is on another host or its socket folder is not shared."
            ) from None
        if not descriptors:
            raise TransportError(f"the worker's socket {self._socket_path} gave no descriptor.")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]


class ChunkReceiver:
    """grpc: stripes of the batch are read on several connections, straight into memory from `allocate`."""

    def __init__(self, address: str, timeout: float, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate = allocate
        self._timeout = timeout
        self._channels = [open_channel(address) for _ in range(_CONNECTIONS)]
        self._stubs = [WorkerServiceStub(channel) for channel in self._channels]
        self._pool = concurrent.futures.ThreadPoolExecutor(_CONNECTIONS - 1, "feedline-receive")

    def receive(self, batch: wire.Batch) -> Payload:
        memory = self._allocate(batch.size)
        stripes = min(_CONNECTIONS, max(1, batch.size // _LEAST_BYTES_A_CONNECTION))
        edges = [batch.size * i // stripes for i in range(stripes + 1)]
        reads = [(self._stubs[i], batch.segment.secret, memory, edges[i], edges[i + 1]) for i in range(stripes)]
        others = [self._pool.submit(self._read, *read) for read in reads[1:]]
        try:
            self._read(*reads[0])
        finally:
            concurrent.futures.wait(others)  # pinned memory must not be freed under them
        for other in others:
            other.result()
        return Payload(memory)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        self._pool.shutdown()

    def _read(self, stub: Any, secret: bytes, memory: np.ndarray, start: int, end: int) -> None:
        for chunk in stub.Read(wire.ReadRequest(secret=secret, offset=start, size=end - start), timeout=self._timeout):
            data = np.frombuffer(chunk.data, np.uint8)
            memory[start : start + len(data)] = data
            start += len(data)
        if start != end:
            raise TransportError(f"the worker ended a batch {end - start:,} bytes early.")


def matching_gpu(worker_uuid: str, ordinal: int | None) -> CudaDevice:
    """The worker's GPU as this process numbers it. With `ordinal`, it must be that one."""
    candidates = range(cuda_device(0).device_count()) if ordinal is None else [ordinal]
    for gpu in map(cuda_device, candidates):
        if gpu.uuid == worker_uuid:
            return gpu
    where = "which this process does not see" if ordinal is None else f"and the trainer on {cuda_device(ordinal).uuid}"
    raise DeviceError(f"the worker is on {worker_uuid}, {where}.")
