"""The messages of one Feed call, to a worker and back."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from typing import Protocol

import grpc

from feedline._core import timing
from feedline._core.error_codes import GRPC_ERROR_KEY, decode_error
from feedline._service import forks
from feedline._service.endpoint import Endpoint
from feedline._service.tls import untrusted_worker
from feedline.errors import FeedlineError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub

# Each comes with the seconds that its batch has already spent in transfer.
Responses = Generator[tuple[wire.FeedResponse, float], None, None]
# Is told whether a worker is compiling. One that does not answer is not.
OnActivity = Callable[[bool], None]


class Link(Protocol):
    outbox: queue.SimpleQueue[wire.FeedRequest | None]  # None ends the call. A finalizer may put things here

    def responses(self) -> Responses:
        """For one thread, which must close the generator."""

    def ask_activity(self, on_answer: OnActivity) -> None:
        """It does not wait. The answer may come only while `responses` is read."""

    def close(self) -> None:
        """Make `responses` end. Any thread may call this, also twice."""


class DirectLink:
    """The call runs in this process. `on_end` is called when it ends, even if nothing is waiting for a response."""

    def __init__(self, endpoint: Endpoint, on_end: Callable[[], None]) -> None:
        self.outbox = queue.SimpleQueue[wire.FeedRequest | None]()
        self._endpoint = endpoint
        self._channel = endpoint.channel(liveness_options(timing.PING_TIMEOUT))
        forks.open_calls.add(self)
        # Only the generator holds the call, which so ends with it. If its finalizer ran as Python exits, it could wait
        # for ever on a lock that one of gRPC's stopped threads holds.
        call = WorkerServiceStub(self._channel).Feed(iter(self.outbox.get, None), metadata=endpoint.metadata)
        call.add_callback(on_end)
        self._responses = ((response, 0.0) for response in call)

    def responses(self) -> Responses:
        return self._responses

    def ask_activity(self, on_answer: OnActivity) -> None:
        ask_activity(self._endpoint, on_answer)

    def close(self) -> None:
        self.outbox.put(None)
        self._channel.close()
        forks.open_calls.discard(self)


def ask_activity(endpoint: Endpoint, on_answer: OnActivity) -> None:
    """On a thread and a connection of its own."""

    def ask() -> None:
        answer = wire.ActivityResponse()
        with contextlib.suppress(grpc.RpcError, FeedlineError), endpoint.channel() as channel:
            method = WorkerServiceStub(channel).Activity
            answer = method(wire.ActivityRequest(), timeout=timing.PING_TIMEOUT, metadata=endpoint.metadata)
        forks.open_calls.discard(threading.current_thread())
        on_answer(answer.compiling)

    forks.open_calls.add(thread := threading.Thread(target=ask, name="feedline-ask-worker", daemon=True))
    thread.start()


def liveness_options(ping_timeout: float) -> dict[str, int]:
    """A worker that is frozen, or whose host has vanished, closes no connection. Only pings notice it.

    The connections that carry a loader's batches have none, since a ping could wait there behind megabytes.
    """
    return {
        "grpc.keepalive_time_ms": round(1000 * timing.PING_INTERVAL),
        "grpc.keepalive_timeout_ms": round(1000 * ping_timeout),
        "grpc.http2.ping_timeout_ms": round(1000 * ping_timeout),
        "grpc.http2.max_pings_without_data": 0,
        "grpc.min_reconnect_backoff_ms": round(1000 * timing.CONNECT_TIMEOUT),  # gRPC's name for that timeout
    }


def ending_of(address: str, error: Exception | None) -> FeedlineError:
    """What to tell the trainer about a stream that has ended, with this error or without one."""
    if error is None:
        return UnavailableError(f"the worker at {address} closed the stream.")
    error.__traceback__ = None  # it would keep batches in a cycle, and the call too, which gRPC raises as the error
    if isinstance(error, grpc.RpcError):
        if kind := dict(error.trailing_metadata() or ()).get(GRPC_ERROR_KEY):
            return decode_error(kind, error.details())
        if refusal := untrusted_worker(address, error.details() or ""):
            return refusal
        return UnavailableError(f"no connection to the worker at {address}: {error.details()}")
    if isinstance(error, FeedlineError):
        return type(error)(*error.args)  # without its causes, which have tracebacks too
    return TransportError(f"cannot receive from the worker at {address}: {error!r}")
