"""One loader's stream. A thread follows the loader's requests, and the call's own thread sends the answers."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from feedline._core.error_codes import encode_error
from feedline._core.order import Rows, Run
from feedline._core.settings import DEFAULT_DEPTH, MAX_BATCH_SIZE, MAX_QUEUE_DEPTH, QueueDepth, check_pipeline_name
from feedline.errors import ArgumentError, FeedlineError, LimitError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.bad_samples.skipping import NoStandInError
from feedline_server.engine.compile.dataset import entry_count, sample_count
from feedline_server.engine.compile.program import BadSampleError, Program
from feedline_server.engine.job import Job
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.graph.context import PythonTime, Skipped
from feedline_server.worker.admission import SPARE_SLOTS, LoaderAdmission
from feedline_server.worker.memory.cost import row_bytes
from feedline_server.worker.rpc.fetch_job import FetchJob, Stream
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport.slots import Slot

log = logging.getLogger("feedline.worker")

MAX_COUNTER = 1 << 62
_MOST_TRANSPORTS = 16
# A batch's Huffman decoding lasts as long as its slowest file, and leaves most of a GPU idle unless others overlap it.
_GPU_DEPTH = QueueDepth(4, 4)

_Message = TypeVar("_Message", bound=Message)


def serve_feed(requests: Iterator[wire.FeedRequest], state: WorkerState) -> Generator[wire.FeedResponse, None, None]:
    engine, versions, transports = state.engine, state.versions, state.transports
    if (first := _expect("open", requests)) is None:
        return
    if len(first.open.transports) > _MOST_TRANSPORTS:
        raise LimitError(f"'open' names {len(first.open.transports):,} transports, and may name {_MOST_TRANSPORTS}.")
    if (on_error := first.open.on_error) not in wire.OnError.values():
        raise ArgumentError(f"the worker does not know on_error {on_error}.")
    with contextlib.ExitStack() as stack:
        name = check_pipeline_name(first.open.pipeline)
        program = stack.enter_context(versions.using(name, first.open.version, first.open.digest))
        if not isinstance(program, Program):
            raise ArgumentError(
                f"pipeline '{first.open.pipeline}' takes inputs from its caller, and a loader sends none. "
                "Use client.runner."
            )
        # Nothing would show that a cached batch holds the old bytes of a file that no listing has.
        group = object() if program.graph.file_reads else (program, on_error)
        member = stack.enter_context(state.sharing.joining(group))
        calls = program.graph.python_calls
        processes = max((op.pool.size for op in calls if op.pool and op.takes_whole_batches), default=0)
        depth = queue_depth(program.graph.document.depth, engine.gpu is not None, state.burst, processes)
        with contextlib.ExitStack() as probes:
            yield wire.FeedResponse(
                opened=wire.Opened(
                    offers=[transports.offer(kind, probes, stack) for kind in dict.fromkeys(first.open.transports)],
                    socket_path=transports.fd_server.socket_path,
                    gpu_uuid=engine.gpu.driver.uuid if engine.gpu else "",
                    credits=depth.total,
                    spare_slots=SPARE_SLOTS,
                    ready=program in state.ready,
                )
            )
            if (second := _expect("start", requests)) is None:
                return
        admission = LoaderAdmission(state, depth, transports.get(second.start.transport), processes)
        prefetcher = stack.enter_context(contextlib.closing(Prefetcher(engine, admission)))
        stream = Stream(state, program, row_bytes(program), on_error, member, admission, prefetcher)
        yield from _Delivery(first.open.pipeline, stream, on_error == wire.ON_ERROR_LIST).answers(requests)


def parser_of(kind: type[_Message]) -> Callable[[bytes], _Message]:
    """Bytes that are no such message become an empty one, to be refused as that. gRPC would answer INTERNAL."""

    def parse(data: bytes) -> _Message:
        try:
            return kind.FromString(data)
        except DecodeError:
            return kind()

    return parse


def queue_depth(asked: QueueDepth | None, on_gpu: bool, burst: int = 1, processes: int = 0) -> QueueDepth:
    """A burst needs its batches prepared, and a slot for the batch that the trainer takes while they run."""
    default = _GPU_DEPTH if on_gpu else DEFAULT_DEPTH
    asked = asked or default._replace(cpu_size=max(default.cpu_size, min(processes, MAX_QUEUE_DEPTH)))
    return QueueDepth(max(asked.cpu_size, burst), max(asked.gpu_size, burst + 1)) if burst > 1 else asked


def _expect(kind: str, requests: Iterator[wire.FeedRequest]) -> wire.FeedRequest | None:
    """None if the loader has gone."""
    try:
        request = next(requests, None)
    except grpc.RpcError:
        return None
    if request is not None and not request.HasField(kind):
        raise ArgumentError(f"expected '{kind}' on the stream, not {_described(request)}.")
    return request


def _described(request: wire.FeedRequest) -> str:
    return f"'{kind}'" if (kind := request.WhichOneof("kind")) else "a message that is empty or no FeedRequest"


class _Delivery:
    def __init__(self, pipeline: str, stream: Stream, is_check: bool) -> None:
        self._pipeline = pipeline
        self._is_check = is_check  # positions are then indices
        self._stream = stream
        self._program = stream.program
        self._admission = stream.admission
        self._delivered_at = 0.0  # or when the first batch was asked for
        self._fault: Exception | None = None

    def answers(self, requests: Iterator[wire.FeedRequest]) -> Iterator[wire.FeedResponse]:
        threading.Thread(target=self._follow, args=[requests], name="feedline-requests", daemon=True).start()
        while job := self._stream.prefetcher.take():
            answer = None if job.cancelled else self._answer(job)
            self._stream.prefetcher.finish(job)
            if answer:
                yield answer
        if self._fault:
            raise self._fault

    def _follow(self, requests: Iterator[wire.FeedRequest]) -> None:
        try:
            for request in requests:
                match request.WhichOneof("kind"):
                    case "fetch":
                        self._fetch(request.fetch)
                    case "release":
                        self._admission.release(request.release.slot)
                    case "cancel":
                        self._admission.cancel()
                    case _:
                        raise ArgumentError(f"{_described(request)} cannot follow 'start' on the stream.")
        except grpc.RpcError:
            pass  # the loader has gone
        except Exception as error:
            self._fault = error
        self._admission.stop()
        self._admission.cancel()

    def _fetch(self, fetch: wire.Fetch) -> None:
        self._delivered_at = self._delivered_at or time.perf_counter()
        credits = self._admission.depth.total
        if self._admission.unanswered >= credits:
            raise LimitError(f"a fetch came without a credit: only {credits} may be unanswered.")
        end = (entry_count if self._is_check else sample_count)(self._program.graph) or MAX_COUNTER
        pad_position = fetch.pad_position if fetch.padding else 0  # so that equal batches have equal rows
        if len(fetch.rest) >= MAX_BATCH_SIZE:
            raise ArgumentError(f"a fetch needs 1 to {MAX_BATCH_SIZE:,} rows, and this one has more parts than that.")
        rest = tuple(Run(run.epoch, run.start, run.length) for run in fetch.rest)
        rows = Rows(fetch.seed, fetch.epoch, fetch.start, fetch.count, fetch.padding, pad_position, rest)
        runs = [Run(rows.epoch, rows.start, rows.count), *rest]
        if fetch.pad_position >= end or any(run.start + run.length > end or run.epoch > MAX_COUNTER for run in runs):
            raise ArgumentError(f"a fetch names a position or an epoch that does not exist; positions end at {end}.")
        if not 1 <= rows.size <= MAX_BATCH_SIZE:
            raise ArgumentError(f"a fetch needs 1 to {MAX_BATCH_SIZE:,} rows, not {rows.size:,}.")
        if fetch.suspicion not in wire.Suspicion.values():
            raise ArgumentError(f"the worker does not know suspicion {fetch.suspicion}.")
        if fetch.suspects:
            self._program.suspect(sample for sample in fetch.suspects if sample < MAX_COUNTER)
        self._admission.add(FetchJob(self._stream, fetch.ticket, rows, fetch.suspicion))

    def _answer(self, job: Job[Slot]) -> wire.FeedResponse:
        error = job.error
        if error is None:
            return wire.FeedResponse(batch=self._deliver(job))
        kind, message = encode_error(error)
        facts = {"pipeline": self._pipeline, "error": kind, "reason": str(error)}
        unforeseen = None if isinstance(error, FeedlineError) else error
        log.warning("a batch failed in '%(pipeline)s': %(reason)s", facts, exc_info=unforeseen)
        failure = wire.Failure(ticket=job.ticket, type=kind, message=message, suspects=self._program.suspects)
        if isinstance(error, NoStandInError):
            failure.mismatches.extend(error.mismatches)
        elif isinstance(error, BadSampleError) and error.mismatch is not None:
            failure.mismatches.append(error.mismatch)
        return wire.FeedResponse(failure=failure)

    def _deliver(self, job: Job[Slot]) -> wire.Batch:
        batch, slot = job.batch, job.destination
        assert batch and slot
        job.delivered = True
        if self._program not in (ready := self._stream.state.ready):
            ready.add(self._program)
            log.info("'%(pipeline)s' is compiled and ready", {"pipeline": self._pipeline})
        previous, self._delivered_at = self._delivered_at, time.perf_counter()
        storage = min(job.host_seconds, batch.storage_seconds)
        in_python = sum(each.waited for each in batch.python_times)
        mask = batch.task.mask.copy()
        for skipped in batch.task.skipped:
            mask[skipped.row] &= skipped.keeps_row
        return wire.Batch(
            ticket=job.ticket,
            slot=slot.number,
            segment=slot.handle,
            size=batch.nbytes,
            outputs=[
                wire.Output(dtype=o.dtype.name, offset=offset, ndim=o.shapes.shape[1], shapes=o.shapes.tobytes())
                for _, o, offset in batch.places
            ],
            indices=self._program.indices(batch.task).tobytes(),
            mask=mask.tobytes(),
            bad_samples=[self._bad_sample(skipped) for skipped in batch.task.skipped],
            mismatches=[skipped.entry for skipped in batch.task.skipped if skipped.is_mismatch],
            suspects=self._program.suspects if batch.task.skipped else (),
            times=wire.StageTimes(
                storage_seconds=storage,
                host_seconds=max(0.0, job.host_seconds - storage - in_python),
                launch_seconds=job.launch_seconds,
                kernel_seconds=job.kernel_seconds,
                period_seconds=self._delivered_at - previous,
                host_lanes=self._admission.host_threads,
                kernel_lanes=self._admission.depth.gpu_size,
                on_gpu=self._program.on_gpu,
                python=list(map(self._python_time, batch.python_times)),
            ),
        )

    def _python_time(self, taken: PythonTime) -> wire.PythonTime:
        lanes = min(taken.processes, taken.runs * self._admission.host_threads)
        return wire.PythonTime(name=taken.name, seconds=taken.seconds, lanes=lanes)

    def _bad_sample(self, skipped: Skipped) -> wire.BadSample:
        reader, index = self._program.graph.locate(skipped.entry)
        name = os.fsencode(reader.sample_name(index))
        reason = skipped.reason.encode(errors="backslashreplace").decode()
        return wire.BadSample(row=skipped.row, index=skipped.entry, name=name, reason=reason)
