"""Chooses how a loader's batches travel: over which transport, into which process, and on to which GPU."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from feedline._arrays.base import Framework
from feedline._arrays.cuda_driver import CudaDevice, cuda_device
from feedline._core.deadline import Deadline
from feedline._service import forks
from feedline._service.endpoint import Endpoint
from feedline._transport.base import Transport
from feedline._transport.connection import Connection
from feedline._transport.grpc import Grpc, GrpcOnDemand
from feedline._transport.helper_link import HelperError
from feedline._transport.registry import TRANSPORTS
from feedline._transport.segments import NEAR_BUT_UNSHARED
from feedline.errors import DeviceError, TransportError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

ON_DEMAND = "on demand"  # in place of a transport's name, for batches that stay on the worker until they are read


def open_plain(endpoint: Endpoint, request: wire.Open, deadline: Deadline) -> Connection:
    """Over the transport that works with every worker."""
    return Connection(endpoint, request, [Grpc()], deadline, deadline.seconds, in_helper=forks.is_inherited())


class TransportSelector:
    """The arguments are the loader's. After `follow_trainer`, any thread may call `open`."""

    def __init__(self, transport: str, helper: bool | None, framework: Framework, timeout: float) -> None:
        self._named = transport != "auto"
        named = GrpcOnDemand() if transport == ON_DEMAND else TRANSPORTS.get(transport)
        self._asked = [named] if named else list(TRANSPORTS.values())
        self._helper = helper
        self._framework = framework
        self._timeout = timeout
        self._usable: list[Transport] = []
        self._unusable: dict[str, str] = {}  # why the others are not tried
        self._upload_to: CudaDevice | None = None
        self._upload: str | None = None  # how batches get from host memory to a GPU, if they do
        self._helper_fault: str | None = None
        self._warned_of_socket = False

    @property
    def gpu_uuid(self) -> str | None:
        """The GPU whose workers have a way to the trainer that no others have."""
        return next((transport.gpu_uuid for transport in self._usable if transport.gpu_uuid), None)

    def follow_trainer(self) -> None:
        """For the trainer's thread, since each thread has its own current GPU."""
        usable, unusable = [], {}
        for transport in self._asked:
            try:
                usable.append(transport.for_trainer(self._framework, self._named))
            except DeviceError as error:
                if self._named:
                    raise TransportError(f"transport '{transport.name}' does not work here: {error}") from None
                unusable[transport.name] = str(error)
        self._usable, self._unusable = usable, unusable
        self._upload_to, self._upload = self._upload_target()

    def open(self, endpoint: Endpoint, request: wire.Open, batch_bytes: float, deadline: Deadline) -> Connection:
        connect = functools.partial(
            Connection, endpoint, request, deadline=deadline, timeout=self._timeout, upload_to=self._upload_to
        )
        if forks.is_inherited() and self._helper is not False:
            connection = self._in_helper(connect, self._usable)
        else:
            connection = connect(self._usable)  # only this can tell the transport, and so whether a helper is due
        transport, refusals = connection.transport, self._unusable | connection.refusals
        is_due = transport.wants_helper(endpoint, batch_bytes) and not self._helper_fault
        if (is_due if self._helper is None else self._helper) and not connection.in_helper:
            connection.close()
            connection = self._in_helper(connect, [transport])
        connection.refusals = refusals
        level, reason = logging.INFO, self._reason(connection)
        if NEAR_BUT_UNSHARED in reason and not self._warned_of_socket:
            level, self._warned_of_socket = logging.WARNING, True
        log.log(level, "'%s' comes from %s over %s. %s", request.pipeline, endpoint.address, transport.name, reason)
        return connection

    def describe(self, connection: Connection) -> dict[str, Any]:
        """The part of `Loader.stats` that says how batches travel."""
        receiver = f"this process, because {self._helper_fault}" if self._helper_fault else "this process"
        return {
            "transport": connection.transport.name,
            "transport_reason": self._reason(connection),
            "receiver": "a helper process" if connection.in_helper else receiver,
            "upload": None if self._upload_to and not connection.uploader else self._upload,
        }

    def _in_helper(self, connect: Callable[..., Connection], transports: Sequence[Transport]) -> Connection:
        try:
            return connect(transports, in_helper=True)
        except HelperError as error:
            if self._helper:
                raise TransportError(f"helper=True does not work here: {error}") from None
            log.warning("batches will be received in the trainer's process: %s", error)
            self._helper_fault = str(error)
        return connect(transports)

    def _reason(self, connection: Connection) -> str:
        refusals = " ".join(f"Not {name}: {why}" for name, why in connection.refusals.items())
        return "It was asked for." if self._named else refusals or "It is the best."

    def _upload_target(self) -> tuple[CudaDevice | None, str | None]:
        if not self._framework.uploads:
            return None, None
        try:
            return cuda_device(self._framework.gpu_ordinal() or 0), "ahead of the trainer"
        except DeviceError as error:
            return None, f"by the framework, when a batch is asked for, because {error}"
