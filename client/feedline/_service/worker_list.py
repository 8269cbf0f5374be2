"""The workers that the control plane last named, so that a loader can find them again during an outage."""

from collections.abc import Sequence

from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from feedline._service.rest import ControlPlane
from feedline._service.worker_ranking import Worker


class Directory:
    """Any of a loader's threads may use it."""

    def __init__(self, url: str, credentials: Credentials) -> None:
        self.url = url
        self.workers: Sequence[Worker] = []
        self._credentials = credentials
        self._control: ControlPlane | None = None

    def refresh(self, timeout: float) -> Sequence[Worker]:
        self.workers = self._list(timeout)
        return self.workers

    def endpoint(self, worker: Worker) -> Endpoint:
        return Endpoint(worker["address"], worker.get("tls_name"), self._credentials)

    def control(self, timeout: float) -> ControlPlane:
        # Not the client's own, whose locks a forked child could find taken by one of the loader's threads.
        self._control = self._control or ControlPlane(self.url, timeout, self._credentials, "always")
        return self._control.with_timeout(timeout)

    def _list(self, timeout: float) -> Sequence[Worker]:
        return self.control(timeout).json("GET", "/v1/workers")
