"""One open Feed call, with the transport that the two ends have settled on."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory
from feedline._arrays.recycling import Recycler
from feedline._core.deadline import Deadline
from feedline._service.endpoint import Endpoint
from feedline._transport.base import Handshake, Memory, NoAnswerError, Receiver, Transport
from feedline._transport.compile_watch import CompileWatch, Timekeeper
from feedline._transport.helper_link import HelperLink
from feedline._transport.link import DirectLink, Link, ending_of
from feedline._transport.upload import Uploader
from feedline.errors import DeviceError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

# A dying worker's socket may close a moment before its stream does.
_DYING_SECONDS = 0.2
# A trainer drops a batch for each that it takes, and the next one to arrive gets its memory.
_IDLE_BATCHES = 2


@dataclass(frozen=True)
class Arrival:
    batch: wire.Batch
    memory: Memory
    release: Callable[[], None]  # gives the memory back. If that is lent, this is a SimpleQueue's `put`
    transfer_seconds: float  # from the descriptor's arrival until the memory could be read


def _keep() -> None:
    """The release of memory that is this process's own."""


class Connection:
    """It takes the first of `transports` that works, and must be open by the deadline.

    One thread at a time reads `responses` and calls `close`. Any thread may call `send`, `hang_up` and `abort`.

    Attributes:
        refusals: Why the transports before the one in use did not work.
        uploader: What takes the batches to `upload_to`, if they arrive in host memory.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        request: wire.Open,
        transports: Sequence[Transport],
        deadline: Deadline,
        timeout: float,
        upload_to: CudaDevice | None = None,
        in_helper: bool = False,
    ) -> None:
        self.address = endpoint.address
        self.in_helper = in_helper
        self.refusals: dict[str, str] = {}
        self.uploader: Uploader | None = None
        self._receiver = Receiver()  # until there is a transport
        self._recycler = Recycler(_IDLE_BATCHES)
        helper = HelperLink(endpoint, timeout) if in_helper else None
        self._link: Link = helper or DirectLink(endpoint, lambda: self._receiver.cancel())
        self.responses = self._link.responses()
        try:
            offered = wire.Open(transports=[transport.number for transport in transports])
            offered.MergeFrom(request)
            self.send(open=offered)
            response = self.next_response(deadline)
            if response is None:
                raise UnavailableError(f"the worker at {self.address} did not open a stream in time.")
            self.opened = response.opened
            uploader = Uploader(upload_to, self.opened.spare_slots) if upload_to else None
            allocate = uploader.pinned if uploader else self._recycler.allocate
            handshake = Handshake(endpoint, timeout, self.opened, allocate, helper.claim if helper else None)
            self.transport, self._receiver = self._first_that_works(transports, handshake)
            self.uploader = None if self._receiver.gpu else uploader
            self.send(start=wire.Start(transport=self.transport.number))
        except BaseException:
            self.close()
            raise

    def send(self, **message: Any) -> None:
        self._link.outbox.put(wire.FeedRequest(**message))

    def compile_watch(self, deadline: Deadline) -> CompileWatch:
        return CompileWatch(self.address, self._link.ask_activity, deadline)

    def next_response(self, deadline: Deadline) -> wire.FeedResponse | None:
        """None if it does not come in time, which ends the call. Any other end is raised."""
        is_late = False

        def check() -> None:
            nonlocal is_late
            if not deadline.left:
                is_late = True
                self._link.close()

        response, ending = None, ending_of(self.address, None)
        try:
            with Timekeeper().keeping(self.compile_watch(deadline), check):
                response, _ = next(self.responses, (None, 0.0))
        except Exception as error:
            ending = ending_of(self.address, error)
        if is_late or not deadline.left:
            return None
        if response is None:
            raise type(ending)(*ending.args)  # a copy, or this frame and the traceback would hold each other
        return response

    def receive(self, batch: wire.Batch, earlier_seconds: float, upload: bool) -> Arrival:
        started = time.perf_counter() - earlier_seconds
        memory = self._receiver.receive(batch)
        release_slot = functools.partial(self._link.outbox.put, wire.FeedRequest(release=wire.Release(slot=batch.slot)))
        release: Callable[[], None] = release_slot
        if self.uploader and upload:
            assert not isinstance(memory, DeviceMemory)
            memory, release = self.uploader.upload(memory, batch.size, batch.slot)
        elif isinstance(memory, np.ndarray):
            release = _keep
        if release is not release_slot:
            release_slot()
        return Arrival(batch, memory, release, time.perf_counter() - started)

    def skip(self, batch: wire.Batch) -> None:
        self._receiver.skip(batch)
        self.send(release=wire.Release(slot=batch.slot))

    def hang_up(self) -> None:
        """Ask for the call to end. Safe in a finalizer."""
        self._link.outbox.put(None)
        if self.uploader:
            self.uploader.stop()

    def abort(self) -> None:
        """End the call, and the wait of the thread that reads."""
        self.hang_up()
        self._link.close()
        self._receiver.cancel()

    def close(self) -> None:
        self.abort()
        self.responses.close()
        self._receiver.close()
        self._recycler.close()
        if self.uploader:
            self.uploader.close()

    def _first_that_works(self, transports: Sequence[Transport], handshake: Handshake) -> tuple[Transport, Receiver]:
        offers = {offer.transport: offer for offer in self.opened.offers}
        for transport in transports:
            offer = offers[transport.number]
            try:
                if offer.refusal:
                    raise TransportError(offer.refusal)
                return transport, transport.receiver(handshake, offer)
            except (TransportError, DeviceError) as error:
                self.refusals[transport.name], may_pass = str(error), isinstance(error, NoAnswerError)
        self.next_response(Deadline(_DYING_SECONDS))
        raise (UnavailableError if may_pass else TransportError)(
            f"transport '{transport.name}' does not work with the worker at {self.address}: "
            f"{self.refusals[transport.name]} transport='auto' would take one that does."
        )
