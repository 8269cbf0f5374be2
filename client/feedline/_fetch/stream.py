"""A loader's stream to one worker.

A receiver thread turns descriptors into payloads ahead of the trainer. It holds no reference to the
Loader, so a loader that is dropped without `close` still ends its stream.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory
from feedline._arrays.span import aligned_bytes
from feedline._core.error_codes import decode_error
from feedline._core.order import Rows
from feedline._fetch.latency import Latency
from feedline._service.endpoint import Endpoint
from feedline._transport.helper_link import HelperLink
from feedline._transport.link import DirectLink, Link, ending_of
from feedline._transport.receivers import (
    TRANSPORTS,
    ChunkReceiver,
    Payload,
    Receiver,
    SegmentReceiver,
    claim_from_worker,
    matching_gpu,
)
from feedline._transport.upload import Uploader
from feedline.errors import DeviceError, FeedlineError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

# Withdrawn fetches get no answer, so only a later answer clears them away.
_MOST_UNANSWERED = 256
# A dying worker's socket may close a moment before its stream does.
_DYING_SECONDS = 0.2


@dataclass(frozen=True)
class Arrival:
    batch: wire.Batch
    payload: Payload
    release: Callable[[], None] | None  # gives lent memory back, and is safe in a finalizer
    transfer_seconds: float  # from the descriptor's arrival until the payload could be read


@dataclass(frozen=True)
class StreamConfig:
    """What a stream is for, and how its batches may travel."""

    name: str
    version: str
    digest: str | None
    transports: Sequence[str]  # the first that works is used
    gpu: int | None  # where a cuda transport must be
    upload_to: CudaDevice | None  # where the batches of any other transport go
    timeout: float
    on_error: wire.OnError
    report: Callable[[], wire.Report | None] = lambda: None  # the loader's latest
    wakeup: threading.Event = field(default_factory=threading.Event)  # set when any of its streams has news


class WorkerStream:
    """Answers come in the order of asking.

    Attributes:
        refusals: Why the transports before the one in use did not work.
        asked: The batches that were asked for and not yet received. It must stay within `credits`.
        ending: Why the stream has ended, once it has. Batches that came before that can still be received.
        leaving: Whether the worker has said that it will stop soon.
    """

    def __init__(self, endpoint: Endpoint, config: StreamConfig, open_seconds: float, in_helper: bool = False) -> None:
        self.address = endpoint.address
        self.wakeup = config.wakeup
        self.in_helper = in_helper
        self.refusals: dict[str, str] = {}
        self.asked = 0
        self.ending: FeedlineError | None = None
        self.leaving = False
        self.latency = Latency()
        self.uploader: Uploader | None = None
        self._endpoint = endpoint
        self._timeout = config.timeout
        self._report = config.report
        self._reported: wire.Report | None = None
        self._inbox = collections.deque[Any]()
        self._lock = threading.Condition()  # keeps the inbox and the latency in step with what is wanted
        self._tickets = self._first_wanted = 0
        self._trial: int | None = None
        self._unanswered = collections.deque[tuple[int, Rows, wire.Suspicion]](maxlen=_MOST_UNANSWERED)
        self._receiver: Receiver | None = None
        self._link: Link = (
            HelperLink(endpoint, config.timeout) if in_helper else DirectLink(endpoint, self._cancel_read)
        )
        self._thread = threading.Thread(target=self._receive_loop, name="feedline-receive", daemon=True)
        self._thread.start()
        try:
            offered = [TRANSPORTS[name] for name in config.transports]
            wanted = wire.Open(
                pipeline=config.name, version=config.version, transports=offered, on_error=config.on_error
            )
            wanted.digest = config.digest or ""
            self._send(open=wanted)
            self.wait(open_seconds)
            if not self._inbox:
                raise UnavailableError(f"the worker at {self.address} did not open a stream in time.")
            opened = self._inbox.popleft()
            self.credits, self.spare_slots = int(opened.credits), int(opened.spare_slots)
            uploader = Uploader(config.upload_to, self.spare_slots) if config.upload_to else None
            self.transport, self._receiver = self._choose(config, opened, uploader)
            self.uploader = None if self.transport == "cuda" else uploader
            self._send(start=wire.Start(transport=TRANSPORTS[self.transport]))
        except BaseException:
            self.close()
            raise

    @property
    def has_credit(self) -> bool:
        return self.asked + (self._trial is not None) < self.credits

    @property
    def ready(self) -> int:
        """How many answers `receive` has."""
        return len(self._inbox)

    @property
    def mismatches(self) -> Sequence[int]:
        """The samples of the next answer whose files the worker does not have as they were listed."""
        item = self._inbox[0]
        return (item if isinstance(item, wire.Failure) else item.batch).mismatches

    @property
    def unanswered(self) -> list[tuple[Rows, wire.Suspicion]]:
        """What the worker may be making, or was making when the stream ended. Withdrawn batches count too."""
        with self._lock:
            return [(rows, suspicion) for _, rows, suspicion in self._unanswered]

    def ask(self, rows: Rows, suspicion: wire.Suspicion = wire.SUSPICION_UNSPECIFIED, trial: bool = False) -> None:
        """A trial only times the worker, and its batch is thrown away."""
        with self._lock:
            self.latency.asked(len(self._inbox) > 1, afresh=trial)
            if trial:
                self._trial = self._tickets
            else:
                self.asked += 1
            if not self.ending:
                self._unanswered.append((self._tickets, rows, suspicion))
            self._tickets += 1
            report = self._report()
            news, self._reported = None if report is self._reported else report, report
            self._send(fetch=wire.Fetch(ticket=self._tickets - 1, suspicion=suspicion, report=news, **asdict(rows)))

    def withdraw(self) -> None:
        """Give up all that was asked for. That frees every credit, and every slot that the trainer does not hold."""
        with self._lock:
            self._first_wanted, self.asked, self._trial = self._tickets, 0, None
            self.latency.withdrawn()
            self._send(cancel=wire.Cancel())
            while self._inbox:
                _discard(self._inbox.popleft())

    def wait(self, seconds: float) -> None:
        """For an answer, or for the ending, which is raised."""
        with self._lock:
            self._lock.wait_for(lambda: self._inbox or self.ending, seconds)
        if self.ending and not self._inbox:
            raise type(self.ending)(*self.ending.args)  # a traceback on `ending` would keep the loader alive

    def receive(self) -> Arrival:
        """The oldest batch that was asked for, once the stream is `ready`."""
        item = self._inbox.popleft()
        self.asked -= 1
        if isinstance(item, wire.Failure):
            raise decode_error(item.type, item.message)
        return item

    def hang_up(self) -> None:
        """End the stream without waiting. Safe in a finalizer."""
        self._link.outbox.put(None)
        if self.uploader:
            self.uploader.stop()

    def abandon(self) -> None:
        """End the stream now, and leave its thread to finish, which a frozen worker can hold up for seconds."""
        self.hang_up()
        self._link.close()
        self._cancel_read()

    def close(self) -> None:
        self.abandon()
        self._thread.join()
        self._inbox.clear()  # prefetched batches would keep their memory

    def _cancel_read(self) -> None:
        if isinstance(self._receiver, ChunkReceiver):
            self._receiver.cancel()

    def _send(self, **message: Any) -> None:
        self._link.outbox.put(wire.FeedRequest(**message))

    def _choose(self, config: StreamConfig, opened: wire.Opened, uploader: Uploader | None) -> tuple[str, Receiver]:
        offers = {offer.transport: offer for offer in opened.offers}
        for name in config.transports:
            offer = offers[TRANSPORTS[name]]
            try:
                if offer.refusal:
                    raise TransportError(offer.refusal)
                if name == "grpc" and isinstance(self._link, HelperLink):
                    return name, SegmentReceiver(self._link.claim, None)
                if name == "grpc":
                    allocate = uploader.pinned if uploader else aligned_bytes
                    return name, ChunkReceiver(self._endpoint, self._timeout, allocate)
                gpu = matching_gpu(opened.gpu_uuid, config.gpu) if name == "cuda" else None
                receiver = SegmentReceiver(functools.partial(claim_from_worker, opened.socket_path, self._timeout), gpu)
                receiver.map(offer.probe)
                return name, receiver
            except (TransportError, DeviceError) as error:
                self.refusals[name] = str(error)
        self.wait(_DYING_SECONDS)
        raise TransportError(
            f"transport '{name}' does not work with the worker at {self.address}: {self.refusals[name]} "
            "transport='auto' would take one that does."
        )

    def _receive_loop(self) -> None:
        ending = ending_of(self.address, None)
        try:
            with contextlib.closing(self._link.responses()) as responses:
                for response, seconds in responses:
                    if response.HasField("batch"):
                        try:
                            self._accept(response.batch, seconds)
                        except UnavailableError:
                            # The stream's own error, if it ends with one, says why the batch has gone.
                            self.hang_up()
                            collections.deque(responses, maxlen=0)
                            raise
                    elif response.HasField("failure"):
                        self._deliver(response.failure.ticket, response.failure)
                    elif response.HasField("opened"):
                        self._post(response.opened)
        except Exception as error:
            ending = ending_of(self.address, error)
            error.__traceback__ = None  # gRPC raises the call itself, which this would keep in a cycle
        with self._lock:
            self.ending = ending
            self._lock.notify()
        self.wakeup.set()
        self.hang_up()
        self._link.close()
        if self._receiver:
            self._receiver.close()
        if self.uploader:
            self.uploader.close()

    def _accept(self, batch: wire.Batch, earlier_seconds: float) -> None:
        assert self._receiver is not None
        self.leaving = batch.leaving
        release = functools.partial(self._link.outbox.put, wire.FeedRequest(release=wire.Release(slot=batch.slot)))
        if batch.ticket < self._first_wanted and isinstance(self._receiver, ChunkReceiver):
            release()
            return
        started = time.perf_counter() - earlier_seconds
        payload = self._receiver.receive(batch)
        give_back: Callable[[], None] | None = release
        if self.uploader and batch.ticket >= self._first_wanted and batch.ticket != self._trial:
            assert not isinstance(payload.memory, DeviceMemory)
            memory, give_back = self.uploader.upload(payload.memory, batch.size, batch.slot)
            payload = Payload(memory, self.uploader.gpu)
        elif isinstance(payload.memory, np.ndarray):
            give_back = None
        if give_back is not release:
            release()
        self._deliver(batch.ticket, Arrival(batch, payload, give_back, time.perf_counter() - started))

    def _deliver(self, ticket: int, item: Arrival | wire.Failure) -> None:
        with self._lock:
            while self._unanswered and self._unanswered[0][0] <= ticket:
                self._unanswered.popleft()
            if ticket < self._first_wanted:
                _discard(item)
                return
            self.latency.answered(bool(self._inbox), failed=isinstance(item, wire.Failure))
            if ticket == self._trial:
                self._trial = None
                _discard(item)
            else:
                self._post(item)
        self.wakeup.set()

    def _post(self, item: object) -> None:
        with self._lock:
            self._inbox.append(item)
            self._lock.notify()


def _discard(item: object) -> None:
    if isinstance(item, Arrival) and item.release:
        item.release()
