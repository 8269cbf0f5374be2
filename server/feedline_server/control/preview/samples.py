"""Gets samples from a worker, on a stream like a loader's.

The worker computes whole batches. A loader's receiver would copy each whole, so here only the tensors that are drawn
are read, one sample at a time.
"""

import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np

from feedline._arrays.span import Span
from feedline._arrays.unpack import spans_of
from feedline._core.deadline import Deadline
from feedline._core.error_codes import OtherCodeError, decode_error
from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._service.endpoint import Endpoint
from feedline._service.worker_ranking import Worker, kind_to_use
from feedline._transport.link import DirectLink, ending_of
from feedline.errors import AccessError, FeedlineError, LimitError, UnavailableError
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub
from feedline_server.net.access import Access

T = TypeVar("T")

_MAX_SAMPLE_BYTES = 128 << 20
# A batch's descriptor comes in one message, with an index, a mask and the extents of every row.
_MAX_DESCRIPTOR_BYTES = 16 << 20


class Sample:
    """One row of a batch. It can be read only while the worker holds that batch.

    Attributes:
        index: Its place in the data set.
        fault: Why it is a bad sample, if it is one. Its tensors are then a stand-in's.
    """

    def __init__(self, stream: "_Stream", batch: wire.Batch, spans: Sequence[Span], row: int) -> None:
        bad = next((bad for bad in batch.bad_samples if bad.row == row), None)
        self.index = bad.index if bad else int(np.frombuffer(batch.indices, "<i8")[row])
        self.fault = bad.reason if bad else None
        self._stream, self._secret, self._spans, self._row = stream, batch.segment.secret, spans, row
        self._tensors: dict[int, np.ndarray] = {}

    def shape(self, output: int) -> tuple[int, ...]:
        return tuple(self._spans[output].shapes[self._row].tolist())

    def read(self, output: int) -> np.ndarray:
        if output not in self._tensors:
            span, shape = self._spans[output], self.shape(output)
            size = math.prod(shape) * span.dtype.itemsize
            if (total := size + sum(tensor.nbytes for tensor in self._tensors.values())) > _MAX_SAMPLE_BYTES:
                raise LimitError(
                    f"with '{span.name}' of shape {list(shape)}, sample {self.index} takes {total / 2**20:,.1f} MiB, "
                    f"and a preview draws up to {_MAX_SAMPLE_BYTES >> 20} MiB. Crop or resize it."
                )
            offset = span.offset + int(span.shapes[: self._row].prod(axis=1).sum()) * span.dtype.itemsize
            self._tensors[output] = self._stream.read(self._secret, offset, size).view(span.dtype).reshape(shape)
        return self._tensors[output]


@dataclasses.dataclass(frozen=True)
class Order:
    """The batches to compute, and the positions that are wanted of them."""

    description: Mapping[str, Any]
    batches: Sequence[Rows]
    positions: range


class Fetcher:
    """Serves one preview, from the worker that has the fewest loaders."""

    def __init__(self, workers: Sequence[Worker], access: Access, deadline: Deadline) -> None:
        if not workers:
            raise UnavailableError("no worker is up to compute the samples. Start `feedline worker`.")
        kind = kind_to_use(workers)
        self._workers = sorted((each for each in workers if each["device"] == kind), key=lambda each: each["loaders"])
        self._access = access
        self._deadline = deadline
        self._suspects = CrashSuspects()

    def fetch(self, order: Order, use: Callable[[Sample], T]) -> list[T]:
        """What `use` makes of each sample. If a worker is lost, the next is warned that the batch may be why."""
        _refuse_huge_batches(order)
        results: list[T] = []
        failures: list[FeedlineError] = []
        for worker in self._workers:
            for trusted in self._authorities():
                try:
                    with contextlib.closing(_Stream(self._endpoint(worker, trusted), self._deadline)) as stream:
                        self._take(stream, order, use, results)
                    return results
                except AccessError as error:
                    # As a 401, it would tell the caller that their own token is wrong.
                    failures.append(
                        UnavailableError(f"the control plane cannot call the worker at {worker['address']}: {error}")
                    )
                except (UnavailableError, OtherCodeError) as error:
                    failures.append(error)
                    break
            if not self._deadline.left:
                raise too_late(self._deadline)
        raise failures[0]

    def _take(self, stream: "_Stream", order: Order, use: Callable[[Sample], T], results: list[T]) -> None:
        names = [output["name"] for output in order.description["outputs"]]
        stream.open(order.description["name"], order.description["version"], order.description["digest"])
        for rows in order.batches:
            wanted = range(order.positions.start + len(results), min(order.positions.stop, rows.start + rows.count))
            if not wanted:
                continue
            suspicion = self._suspects.level(rows)
            try:
                batch = stream.compute(rows, suspicion)
            except UnavailableError as ending:
                self._suspects.mark_lost([(rows, suspicion)], ending)
                raise
            spans = spans_of(batch, names, ragged=range(len(names)), on_host=())
            for position in wanted:
                results.append(use(Sample(stream, batch, spans, position - rows.start)))
            stream.release(batch)

    def _authorities(self) -> list[str | None]:
        """Without --ca-cert: this daemon's certificate, which the workers of `serve` share, or the public ones."""
        access = self._access
        return [access.tls_cert, None] if access.tls_cert and not access.ca_cert else [access.ca_cert]

    def _endpoint(self, worker: Worker, trusted: str | None) -> Endpoint:
        shown = dataclasses.replace(self._access.credentials(), ca_cert=trusted, tls_only=bool(self._access.tls_cert))
        return Endpoint(worker["address"], worker.get("tls_name"), shown)


def too_late(deadline: Deadline) -> UnavailableError:
    return UnavailableError(
        f"the preview was not ready within {deadline.seconds:g} s. A worker that is compiling its kernels goes on with "
        "that, so try again."
    )


def _refuse_huge_batches(order: Order) -> None:
    row_bytes = 9 + 8 * sum(len(output["shape"]) for output in order.description["outputs"])
    if (rows := order.batches[0].count) * row_bytes > _MAX_DESCRIPTOR_BYTES:
        raise LimitError(
            f"a batch of '{order.description['name']}' has {rows:,} samples, and with its outputs a preview takes up "
            f"to {_MAX_DESCRIPTOR_BYTES // row_bytes:,}. Register it with a smaller batch_size."
        )


class _Stream:
    """One batch at a time, until the deadline."""

    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self._endpoint, self._deadline = endpoint, deadline
        self._channel = endpoint.channel()
        self._link = DirectLink(endpoint, self._channel.close)  # so a read ends when the link's pings get no answer
        self._responses = self._link.responses()
        self._tickets = itertools.count()
        self._timer = threading.Timer(deadline.left, self._link.close)
        self._timer.daemon = True
        self._timer.start()

    def open(self, name: str, version: str, digest: str | None) -> None:
        grpc_only = wire.TRANSPORT_GRPC
        wanted = {"pipeline": name, "version": version, "digest": digest}
        self._send(open=wire.Open(transports=[grpc_only], on_error=wire.ON_ERROR_SKIP, **wanted))
        self._receive("opened")
        self._send(start=wire.Start(transport=grpc_only))

    def compute(self, rows: Rows, suspicion: wire.Suspicion) -> wire.Batch:
        self._send(fetch=wire.Fetch(ticket=next(self._tickets), suspicion=suspicion, **dataclasses.asdict(rows)))
        return self._receive("batch").batch

    def read(self, secret: bytes, offset: int, size: int) -> np.ndarray:
        memory, filled = np.empty(size, np.uint8), 0
        if not size:
            return memory
        request = wire.ReadRequest(secret=secret, offset=offset, size=size)
        with contextlib.suppress(grpc.RpcError, ValueError):  # the second is what a closed channel raises
            call = WorkerServiceStub(self._channel).Read
            for chunk in call(request, timeout=self._deadline.left, metadata=self._endpoint.metadata):
                data = np.frombuffer(chunk.data, np.uint8)
                memory[filled : filled + len(data)] = data
                filled += len(data)
        if filled < size:
            raise UnavailableError(f"the stream from the worker at {self._endpoint.address} broke off in a batch.")
        return memory

    def release(self, batch: wire.Batch) -> None:
        self._send(release=wire.Release(slot=batch.slot))

    def close(self) -> None:
        self._timer.cancel()
        self._link.close()
        self._responses.close()
        self._channel.close()

    def _send(self, **message: Any) -> None:
        self._link.outbox.put(wire.FeedRequest(**message))

    def _receive(self, kind: str) -> wire.FeedResponse:
        try:
            for response, _ in self._responses:
                if response.HasField("failure"):
                    raise decode_error(response.failure.type, response.failure.message)
                if response.HasField(kind):
                    return response
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC raises the call itself, which this would keep in a cycle
            raise ending_of(self._endpoint.address, error) from None
        raise ending_of(self._endpoint.address, None)
