"""Finds a worker for a loader, and the best transport to it."""

import contextlib
import logging
import time

from feedline._cuda import CudaDevice, cuda_device
from feedline._discovery import POLL_SECONDS, rank_workers
from feedline._framework import Framework
from feedline._rest import ControlPlane
from feedline._schema import check_value
from feedline._stream import WorkerStream
from feedline._transports import TRANSPORTS
from feedline.errors import DeviceError, FeedlineError, LimitError, TransportError, UnavailableError

log = logging.getLogger("feedline")


class Dialer:
    def __init__(self, control: ControlPlane, transport: str, framework: Framework, timeout: float) -> None:
        self._control = control
        self._asked = check_value("transport", transport, "str", choices=["auto", *TRANSPORTS])
        self._framework = framework
        self._timeout = timeout
        self._kind: str | None = None
        self.reason = ""
        self.upload: str | None = None  # how batches get from host memory to a GPU, if they do

    def dial(self, name: str, version: str, rank: int) -> WorkerStream:
        """Try each worker in turn, again and again until the timeout while none can be reached."""
        transports, skipped, ordinal = self._candidates()
        upload_to, upload = self._upload_target()
        gpu_uuid = None
        if ordinal is not None:
            with contextlib.suppress(DeviceError):
                gpu_uuid = cuda_device(ordinal).uuid
        timeout = self._timeout
        deadline = time.monotonic() + timeout
        while True:
            failures: list[FeedlineError] = []
            workers = self._control.json("GET", "/v1/workers", max(deadline - time.monotonic(), POLL_SECONDS))
            for worker in rank_workers(workers, self._kind, gpu_uuid, rank):
                try:
                    stream = WorkerStream(worker["address"], name, version, transports, ordinal, upload_to, timeout)
                except (UnavailableError, TransportError, LimitError) as error:
                    failures.append(error)
                    if time.monotonic() > deadline:
                        break
                    continue
                self._kind = worker["device"]
                self.upload = None if stream.transport == "cuda" else upload
                refusals = " ".join(f"Not {other}: {why}" for other, why in (skipped | stream.refusals).items())
                self.reason = "It was asked for." if self._asked != "auto" else refusals or "It is the best."
                log.info("'%s' comes from %s over %s. %s", name, stream.address, stream.transport, self.reason)
                return stream
            if failures and not any(isinstance(failure, UnavailableError) for failure in failures):
                raise failures[0]
            if time.monotonic() + POLL_SECONDS > deadline:
                why = failures[0] if failures else f"no {self._kind or 'live'} worker is up. Start `feedline worker`."
                raise UnavailableError(f"no worker of {self._control.url} answered within {self._timeout:g} s: {why}")
            time.sleep(POLL_SECONDS)

    def outdated(self, stream: WorkerStream) -> bool:
        """Whether the stream has broken, or uploads to a GPU that is no longer the trainer's current one."""
        uploader = stream.uploader
        return stream.broken or (uploader is not None and uploader.gpu.ordinal != self._framework.gpu_ordinal())

    def _upload_target(self) -> tuple[CudaDevice | None, str | None]:
        if not self._framework.uploads:
            return None, None
        try:
            return cuda_device(self._framework.gpu_ordinal() or 0), "ahead of the trainer"
        except DeviceError as error:
            return None, f"by the framework, when a batch is asked for, because {error}"

    def _candidates(self) -> tuple[list[str], dict[str, str], int | None]:
        """The transports to try, why others are not, and the GPU that a cuda transport must be on."""
        if self._asked in ("shm", "grpc"):
            return [self._asked], {}, None
        try:
            if self._asked == "auto" and not self._framework.holds_gpu_arrays:
                raise DeviceError("the batches are wanted in host memory.")
            ordinal = self._framework.gpu_ordinal()
        except DeviceError as error:
            if self._asked == "cuda":
                raise TransportError(f"transport 'cuda' does not work here: {error}") from None
            return ["shm", "grpc"], {"cuda": str(error)}, None
        return list(TRANSPORTS) if self._asked == "auto" else ["cuda"], {}, ordinal
