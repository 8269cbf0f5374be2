"""Tells a file that has changed for all workers from a worker whose own copy is missing or different."""

import collections
import contextlib
import logging
from collections.abc import Sequence

from feedline._core.deadline import Deadline
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import Worker
from feedline._transport.selection import open_plain
from feedline.errors import FeedlineError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

_MOST_ASKED = 8
_ANSWER_SECONDS = 30.0  # a worker may have to load the version
# A worker that has lacked this many of the same files has the same copy, and asking it only slows skipping.
_MOST_AGREEMENTS = 16


class MismatchChecker:
    """For one version."""

    def __init__(self, directory: Directory, request: wire.Open) -> None:
        self._directory = directory
        self._request = wire.Open(
            pipeline=request.pipeline, version=request.version, digest=request.digest, on_error=wire.ON_ERROR_LIST
        )
        self._lacking: set[tuple[str, int]] = set()  # a worker, and a sample that it has no sound copy of either
        self._agreements = collections.Counter[tuple[str, str]]()

    def leave_out(self, address: str, samples: Sequence[int], deadline: Deadline) -> bool:
        """If another worker can read a sample that this one cannot, take this one out of the directory."""
        workers = self._directory.workers
        here = [worker for worker in workers if worker["address"] == address]
        others = [w for w in workers if here and w["address"] != address and w["device"] == here[0]["device"]]
        for other in others[:_MOST_ASKED]:
            with contextlib.suppress(FeedlineError):  # a worker that cannot answer proves nothing
                if (sample := self._first_readable(other, address, samples, deadline)) is not None:
                    log.warning(
                        "the worker at %s has other files than version %s of '%s' lists, and is left out: it lacks "
                        "sample %d as it was listed, which the worker at %s has. If it has a faithful copy of a "
                        "bucket, give the reader checksums=True.",
                        *(address, self._request.version, self._request.pipeline, sample, other["address"]),
                    )
                    self._directory.left_out.update(worker["id"] for worker in here)
                    return True
        return False

    def _first_readable(self, other: Worker, doubted: str, samples: Sequence[int], deadline: Deadline) -> int | None:
        pair, patience = (doubted, other["id"]), Deadline(min(_ANSWER_SECONDS, deadline.left))
        unasked = [sample for sample in samples if (other["id"], sample) not in self._lacking]
        if not (unasked := unasked[: _MOST_AGREEMENTS - self._agreements[pair]]):
            return None
        connection = open_plain(self._directory.endpoint(other), self._request, patience.left)
        with contextlib.closing(connection):
            for ticket, sample in enumerate(unasked):
                connection.send(fetch=wire.Fetch(ticket=ticket, start=sample, count=1))
                response = connection.next_response(patience.left)
                if response is None or not response.HasField("batch"):
                    break
                if not response.batch.mismatches:
                    return sample
                connection.skip(response.batch)
                self._lacking.add((other["id"], sample))
                self._agreements[pair] += 1
        return None
