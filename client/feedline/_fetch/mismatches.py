"""Tells a file that has changed for all workers from a worker whose own copy is missing or different.

A sample that is too large for one worker is told from one that is too large for all in the same way.
"""

import collections
import contextlib
from collections.abc import Sequence

from feedline._core.deadline import Deadline
from feedline._core.error_codes import WorkerDataError
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import Worker
from feedline._transport.selection import open_plain
from feedline.errors import FeedlineError
from feedline.v1 import worker_pb2 as wire

_MOST_ASKED = 8
_ANSWER_SECONDS = 30.0  # a worker may have to load the version
# One other worker is asked about every sample. A further one that has lacked this many of the same files has the same
# copy, and is asked again only when a batch fails or lacks more than any before it, as after the loss of a mount.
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
        self._most_in_a_batch = collections.Counter[str]()

    def fault_of(
        self, address: str, samples: Sequence[int], has_failed: bool, deadline: Deadline
    ) -> WorkerDataError | None:
        """The worker's, if another can read one of these samples of a batch, which it could not."""
        is_unusual = has_failed or len(samples) > self._most_in_a_batch[address]
        workers = self._directory.workers
        here = [worker for worker in workers if worker["address"] == address]
        others = [w for w in workers if here and w["address"] != address and w["device"] == here[0]["device"]]
        has_answer = False
        for other in others[:_MOST_ASKED]:
            left = _MOST_AGREEMENTS - (0 if is_unusual else self._agreements[address, other["id"]])
            unknown = [sample for sample in samples if (other["id"], sample) not in self._lacking]
            unasked = unknown[: max(0, left)] if has_answer else unknown
            with contextlib.suppress(FeedlineError):  # a worker that cannot answer proves nothing
                if unasked and (sample := self._first_readable(other, address, unasked, deadline)) is not None:
                    return WorkerDataError(
                        f"the worker at {address} has other files than version {self._request.version} of "
                        f"'{self._request.pipeline}' lists, cannot read them, or has too little memory: it cannot "
                        f"make sample {sample}, which the worker at {other['address']} can. If it has a faithful copy "
                        "of a bucket, give the reader checksums=True."
                    )
                has_answer = True
        self._most_in_a_batch[address] = max(len(samples), self._most_in_a_batch[address])
        return None

    def _first_readable(self, other: Worker, doubted: str, samples: Sequence[int], deadline: Deadline) -> int | None:
        patience = deadline.part(min(_ANSWER_SECONDS, deadline.left))
        connection = open_plain(self._directory.endpoint(other), self._request, patience)
        with contextlib.closing(connection):
            for ticket, sample in enumerate(samples):
                connection.send(fetch=wire.Fetch(ticket=ticket, start=sample, count=1))
                response = connection.next_response(patience)
                if response is None or not response.HasField("batch"):
                    break
                if not response.batch.mismatches:
                    return sample
                connection.skip(response.batch)
                self._lacking.add((other["id"], sample))
                self._agreements[doubted, other["id"]] += 1
        return None
