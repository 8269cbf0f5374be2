"""Watches a stream from outside: to count it, and to tell when the worker can stop without cutting short a batch."""

import time
from collections.abc import Iterator

from feedline.v1 import worker_pb2 as wire
from feedline_server.worker.stats.totals import Totals


class StreamStats:
    """Requests and responses pass on different threads, so each counter has one writer.

    Attributes:
        opened: What the loader asked for. Once it is answered, with the version's own id.
        reported: Its latest report, and when that came.
    """

    def __init__(self, totals: Totals) -> None:
        self.active_at = time.monotonic()
        self.opened = wire.Open()
        self.transport: wire.Transport = wire.TRANSPORT_UNSPECIFIED
        self.reported: tuple[wire.Report, float] | None = None
        self._totals = totals
        self._spare_slots = self.delivered = self._released = 0
        self._asked = self._withdrawn = self._answered = -1  # the latest ticket of each kind

    @property
    def working(self) -> bool:
        """Whether a batch is on its way. One that a paused loader has asked for may wait for a slot for ever."""
        owed = self._asked > max(self._withdrawn, self._answered)
        return owed and self.delivered - self._released <= self._spare_slots

    def watching(self, requests: Iterator[wire.FeedRequest]) -> Iterator[wire.FeedRequest]:
        for request in requests:
            self.active_at = time.monotonic()
            match request.WhichOneof("kind"):
                case "open" if not self.opened.pipeline:
                    self.opened = request.open
                case "start" if not self.transport:
                    self.transport = request.start.transport
                case "fetch":
                    self._asked = request.fetch.ticket
                    if request.fetch.HasField("report"):
                        self.reported = request.fetch.report, self.active_at
                case "cancel":
                    self._withdrawn = self._asked
                case "release":
                    self._released += 1
            yield request

    def sending(self, response: wire.FeedResponse) -> None:
        self.active_at = time.monotonic()
        match response.WhichOneof("kind"):
            case "opened":
                self._spare_slots = response.opened.spare_slots
                self._totals.expect(self.opened.pipeline)
            case "batch":
                self._answered = response.batch.ticket
                self.delivered += 1
                self._totals.add_batch(self.opened.pipeline, response.batch)
            case "failure":
                self._answered = response.failure.ticket
                self._totals.add_failure(self.opened.pipeline)
