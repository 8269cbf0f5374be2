"""The worker's gRPC methods."""

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Iterator

import grpc

from feedline._core.error_codes import GRPC_ERROR_KEY, BrokenGpuError, BusyError, encode_error, grpc_status
from feedline._transport.chunks import encode_chunk, parse_run_message
from feedline.errors import DeviceError, FeedlineError, UnavailableError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.machine import usable_cores
from feedline_server.native.compile_activity import is_compiling
from feedline_server.worker.rpc.feed import parser_of, serve_feed
from feedline_server.worker.rpc.run import Requests, serve_run
from feedline_server.worker.state import WorkerState
from feedline_server.worker.stats.streams import StreamStats
from feedline_server.worker.stats.trainers import Trainer, trainers_of

log = logging.getLogger("feedline.worker")

SERVICE_NAME = wire.DESCRIPTOR.services_by_name["WorkerService"].full_name
MAX_LOADERS = 256
MAX_RUNS = 128
# On loopback with 2 cores, no size beat 1 MiB. With 16, where the GIL is the limit, bare grpcio was 29% faster with
# 4 MiB. A message of a full 4 MiB would be more than gRPC clients accept by default.
_CHUNK_BYTES = (1 << 22) - 4096 if usable_cores() >= 8 else 1 << 20
# The details of a status travel in a header, and gRPC drops a call whose headers pass 8 KiB.
_MAX_DETAILS = 800


class WorkerService:
    """Set `leaving` to turn new callers away and tell the others to move. `gpu_fault` is set once the GPU is lost."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._counting = threading.Lock()
        self._streams: set[StreamStats] = set()
        self._runs = 0
        self._run_ended_at = -math.inf
        self.leaving = False
        self.gpu_fault: str | None = None

    @property
    def loaders(self) -> int:
        return len(self._streams)

    def trainers(self) -> list[Trainer]:
        return trainers_of(self._streams.copy())

    def is_quiet(self, seconds: float) -> bool:
        """Whether no loader or runner is waiting for a batch, or has done anything for that long."""
        since = time.monotonic() - seconds
        if self._runs or self._run_ended_at > since:
            return False
        return not any(stream.working or stream.active_at > since for stream in self._streams.copy())

    def add_to(self, server: grpc.Server) -> None:
        """As the generated function does, but chunks go out already serialized, which saves three copies of each."""
        methods = {
            "Feed": grpc.stream_stream_rpc_method_handler(
                self.Feed, parser_of(wire.FeedRequest), wire.FeedResponse.SerializeToString
            ),
            "Read": grpc.unary_stream_rpc_method_handler(self._read_serialized, parser_of(wire.ReadRequest)),
            "Run": grpc.stream_stream_rpc_method_handler(
                self._run_serialized, functools.partial(parse_run_message, wire.RunRequest)
            ),
            "Activity": grpc.unary_unary_rpc_method_handler(
                self.Activity, parser_of(wire.ActivityRequest), wire.ActivityResponse.SerializeToString
            ),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])

    def Feed(self, requests: Iterator[wire.FeedRequest], context: grpc.ServicerContext) -> Iterator[wire.FeedResponse]:
        with (
            _reporting_errors(context),
            self._counted_as_a_loader() as stats,
            self._checking_gpu_errors(),
            contextlib.closing(serve_feed(stats.watching(requests), self._state)) as responses,
        ):
            for response in responses:
                if response.failure.type == DeviceError.__name__:
                    self._require_gpu(response.failure.message)
                if self.leaving and response.HasField("batch"):
                    response.batch.leaving = True
                if response.HasField("opened"):
                    opened = stats.opened
                    opened.version = self._state.versions.own_id(opened.pipeline, opened.version, opened.digest)
                stats.sending(response)
                yield response

    def Activity(self, request: wire.ActivityRequest, context: grpc.ServicerContext) -> wire.ActivityResponse:
        return wire.ActivityResponse(compiling=is_compiling())

    def _read_serialized(self, request: wire.ReadRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _reporting_errors(context):
            memory = self._state.transports.grpc.read(request)
            for start in range(0, len(memory), _CHUNK_BYTES):
                yield encode_chunk(memory[start : start + _CHUNK_BYTES])

    def _run_serialized(self, requests: Requests, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _reporting_errors(context), self._counted_as_a_run(), self._checking_gpu_errors():
            yield from serve_run(requests, self._state, context.peer(), _CHUNK_BYTES)

    @contextlib.contextmanager
    def _counted_as_a_run(self) -> Iterator[None]:
        with self._counting:
            if self.leaving:
                raise UnavailableError("the worker is stopping, and takes no new call.")
            if self._runs >= MAX_RUNS:
                raise BusyError(
                    f"the worker already has {MAX_RUNS} calls in hand. Make fewer at once, or add a worker."
                )
            self._runs += 1
        try:
            yield
        finally:
            with self._counting:
                self._run_ended_at = time.monotonic()
                self._runs -= 1

    @contextlib.contextmanager
    def _counted_as_a_loader(self) -> Iterator[StreamStats]:
        with self._counting:
            if self.leaving:
                raise UnavailableError("the worker is stopping, and takes no new loader.")
            if self.loaders >= MAX_LOADERS:
                raise BusyError(f"the worker already serves {MAX_LOADERS} loaders. Close some, or add a worker.")
            self._streams.add(stats := StreamStats(self._state.totals))
        try:
            yield stats
        finally:
            self._streams.remove(stats)
            _log_end(stats)

    @contextlib.contextmanager
    def _checking_gpu_errors(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self._require_gpu(str(error))
            raise

    def _require_gpu(self, error: str) -> None:
        """After some errors every later call fails too, until the process ends. Others pass."""
        if (gpu := self._state.engine.gpu) and gpu.driver.is_broken():
            self.leaving, self.gpu_fault = True, self.gpu_fault or error
            raise BrokenGpuError(f"the worker's CUDA context is broken, and the worker exits: {self.gpu_fault}")


def _log_end(stream: StreamStats) -> None:
    for trainer in trainers_of([stream]):
        facts = {key: getattr(trainer, key) for key in ("pipeline", "version", "host", "rank", "transport")}
        facts |= {"loader": trainer.id, "batches": stream.delivered}
        log.info(
            "rank %(rank)d on %(host)r has left '%(pipeline)s', after %(batches)d batches over %(transport)s", facts
        )


@contextlib.contextmanager
def _reporting_errors(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, FeedlineError):
            log.exception("a call failed")
        kind, message = encode_error(error)
        context.set_trailing_metadata([(GRPC_ERROR_KEY, kind)])
        context.set_code(grpc.StatusCode[grpc_status(error)])
        context.set_details(message[:_MAX_DETAILS])
