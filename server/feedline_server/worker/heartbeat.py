"""Tells the control plane that this worker is up, and passes on the listings that it answers with.

The control plane holds each heartbeat until it has work or a second has passed, so a registration
starts at once and the control plane never has to call a worker.
"""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

from feedline._service.rest import ControlPlane
from feedline.errors import FeedlineError
from feedline_server.worker.listing.lister import Lister

log = logging.getLogger("feedline.worker")

_RETRY_SECONDS = 0.5
_ANSWER_SECONDS = 5


class Heartbeat:
    """`has_joined` stays set through an outage of the control plane, in which the worker goes on serving."""

    def __init__(
        self, control: ControlPlane, worker_id: str, status: Callable[[], dict[str, Any]], lister: Lister
    ) -> None:
        self.has_joined = False
        self._control, self._lister = control, lister
        self._path = f"/internal/v1/workers/{worker_id}"
        self._status = status
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="feedline-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._lister.stop()
        with contextlib.suppress(FeedlineError):
            self._control.request("DELETE", self._path, 0.3)

    def _beat(self) -> None:
        connected, warned_of = False, None
        while not self._stopped.is_set():
            try:
                body = self._status() | {"listing": self._lister.progress()}
                answer = self._control.json("PUT", self._path, _ANSWER_SECONDS, json=body)
            except FeedlineError as error:
                # A refusal that follows an outage is news: waiting will not end it.
                if type(error) is not warned_of and not self._stopped.is_set():
                    log.warning("will keep trying the control plane: %s", error)
                connected, warned_of = False, type(error)
                self._stopped.wait(_RETRY_SECONDS)
                continue
            if not connected:
                log.info("joined the control plane at %s", self._control.url)
                self.has_joined, connected, warned_of = True, True, None
            self._lister.follow(answer["list"], answer["stop"])
