"""One attempt at a Run call, on one worker."""

import collections
import contextlib
import functools
import queue
from collections.abc import Callable, Iterator, Sequence

import grpc
import numpy as np

from feedline._arrays.span import aligned_bytes
from feedline._core.deadline import Deadline
from feedline._core.error_codes import GRPC_ERROR_KEY, BrokenGpuError
from feedline._runner.connections import RunConnection
from feedline._service import forks
from feedline._transport.chunks import INPUT_CHUNK_BYTES, IncomingChunks, encode_chunks, parse_run_message
from feedline._transport.compile_watch import CompileWatch, Timekeeper
from feedline._transport.link import ask_activity, ending_of
from feedline.errors import FeedlineError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

_RUN = f"/{wire.DESCRIPTOR.services_by_name['WorkerService'].full_name}/Run"
_parse = functools.partial(parse_run_message, wire.RunResponse)


class Attempt:
    """How far a call got, which decides whether it is made again.

    Attributes:
        accepted: The worker asked for the samples.
        lost: It then vanished, or its GPU broke, before it had an answer. The samples may be why.
        moved: It was compiling, and `can_move` said that another worker could take the call.
    """

    def __init__(self, connection: RunConnection, timekeeper: Timekeeper, can_move: Callable[[], bool]) -> None:
        self.accepted = self.lost = self.moved = False
        self._timekeeper = timekeeper
        self._can_move = can_move
        self._connection = connection
        self._address = connection.endpoint.address
        self._answered = self._is_cut_short = False

    def make(
        self, header: wire.Call, pieces: Sequence[np.ndarray], deadline: Deadline
    ) -> tuple[wire.Batch, list[np.ndarray]]:
        """The batch, and each output's bytes."""
        go = queue.SimpleQueue[bool]()
        forks.open_calls.add(self)
        method = self._connection.channel.stream_stream(_RUN, response_deserializer=_parse)
        call = method(_requests(header, go, pieces), metadata=self._connection.endpoint.metadata)
        watch = CompileWatch(self._address, functools.partial(ask_activity, self._connection.endpoint), deadline)

        def check() -> None:
            if not deadline.left or (watch.is_long and not self._answered and self._can_move()):
                self._is_cut_short, self.moved = True, bool(deadline.left)
                call.cancel()

        try:
            with self._timekeeper.keeping(watch, check):
                self._expect("accepted", call)
                self.accepted = True
                go.put(True)
                batch = self._expect("batch", call).batch
                self._answered = True
                outputs = self._receive(batch, IncomingChunks(call))
                with contextlib.suppress(grpc.RpcError):  # all is here, however the call ends
                    collections.deque(call, maxlen=0)
            return batch, outputs
        except grpc.RpcError as error:
            raise self._explain(error) from None
        finally:
            go.put(False)
            call.cancel()
            forks.open_calls.discard(self)

    def _expect(self, kind: str, call: Iterator[wire.RunResponse | np.ndarray]) -> wire.RunResponse:
        response = next(call, None)
        if not isinstance(response, wire.RunResponse) or not response.HasField(kind):
            raise TransportError(f"the worker at {self._address} did not send '{kind}' when it was due.")
        return response

    def _receive(self, batch: wire.Batch, chunks: IncomingChunks) -> list[np.ndarray]:
        # Each in memory of its own, so that labels which are kept do not keep the images.
        outputs = [aligned_bytes(size) for size in np.diff([*(each.offset for each in batch.outputs), batch.size])]
        if not all(map(chunks.fill, outputs)):
            raise TransportError(f"the worker at {self._address} ended a batch early.")
        return outputs

    def _explain(self, error: grpc.RpcError) -> FeedlineError:
        ending = ending_of(self._address, error)
        if self._is_cut_short:
            why = "is compiling" if self.moved else "did not answer in time"
            return UnavailableError(f"the worker at {self._address} {why}.")
        vanished = GRPC_ERROR_KEY not in dict(error.trailing_metadata() or ())
        self.lost = self.accepted and not self._answered and (vanished or isinstance(ending, BrokenGpuError))
        return ending


def _requests(header: wire.Call, go: queue.SimpleQueue[bool], pieces: Sequence[np.ndarray]) -> Iterator[bytes]:
    """gRPC runs this on a thread of its own."""
    yield wire.RunRequest(call=header).SerializeToString()
    if go.get():
        yield from encode_chunks(pieces, INPUT_CHUNK_BYTES)
