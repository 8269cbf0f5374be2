"""Maps the slots of a worker or a helper process. Each segment's descriptor crosses once, over a Unix socket."""

import functools
import mmap
import os
import socket
from collections.abc import Callable

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory
from feedline._core import timing
from feedline._transport.base import Handshake, Memory, Receiver
from feedline._transport.socket_names import made_on_this_machine
from feedline.errors import TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

# Begins the refusals that the user could fix with a mount or a permission.
NEAR_BUT_UNSHARED = "the worker is on this machine, but"


class SegmentReceiver(Receiver):
    """`claim` gives a segment's descriptor."""

    def __init__(self, claim: Callable[[wire.Segment], int], gpu: CudaDevice | None = None) -> None:
        self._claim = claim
        self.gpu = gpu
        self._by_slot: dict[int, tuple[int, mmap.mmap | DeviceMemory]] = {}

    def receive(self, batch: wire.Batch) -> Memory:
        if self._by_slot.get(batch.slot, (None,))[0] != batch.segment.id:
            self._by_slot[batch.slot] = batch.segment.id, self.map(batch.segment)
        return self._by_slot[batch.slot][1]

    def skip(self, batch: wire.Batch) -> None:
        self.receive(batch)  # a helper's descriptors must be taken in order

    def close(self) -> None:
        self._by_slot.clear()

    def map(self, segment: wire.Segment) -> mmap.mmap | DeviceMemory:
        descriptor = self._claim(segment)
        try:
            os.set_inheritable(descriptor, False)
            if self.gpu:
                return self.gpu.import_shared(descriptor, segment.size)
            return mmap.mmap(descriptor, segment.size)
        except OSError as error:
            raise TransportError(f"cannot map a batch's shared memory: {error}") from None
        finally:
            os.close(descriptor)


def worker_segments(handshake: Handshake, offer: wire.Offer, gpu: CudaDevice | None = None) -> Receiver:
    """Mapping the probe is also the test of whether the worker shares this host."""
    claim = functools.partial(claim_from_worker, handshake.opened.socket_path, handshake.timeout)
    receiver = SegmentReceiver(claim, gpu)
    receiver.map(offer.probe)
    return receiver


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
