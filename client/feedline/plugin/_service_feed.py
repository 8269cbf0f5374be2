"""A feed from a service. It asks for the rows that `Pipeline.run` would compute, so both give the same batches."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from feedline._arrays.base import Framework
from feedline._arrays.batch import Batch
from feedline._client import Client
from feedline._core.order import Rows, Schedule
from feedline._core.schema import refuse_unknown
from feedline._service.readiness import Wanted
from feedline.errors import DataError
from feedline.pipeline import Pipeline
from feedline.plugin._feed import Feed, is_reader
from feedline.plugin._naming import stable_name

OPTIONS = (
    "batch_size",
    "helper",
    "max_bad_share",
    "on_error",
    "rank",
    "refresh",
    "seed",
    "timeout",
    "transport",
    "version",
    "workers",
    "world_size",
    "zero_copy",
)


def find_or_register(client: Client, pipeline: Pipeline | str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The description of the version to read, with its graph."""
    if isinstance(pipeline, str):
        refuse_unknown("option for a registered name", options, set(OPTIONS) - {"refresh"})
        return client._described(pipeline, options.get("version"))
    refuse_unknown("option for a Pipeline", options, set(OPTIONS) - {"version"})
    return client.register(stable_name(pipeline), pipeline, refresh=options.get("refresh", True))


class ServiceFeed(Feed):
    """`options` are the loader's. The outputs in `on_host` stay off the GPU, if `device` is one."""

    def __init__(
        self,
        client: Client,
        description: Mapping[str, Any],
        framework: Framework,
        device: Any,
        on_host: Collection[int],
        options: Mapping[str, Any],
    ) -> None:
        options = {key: value for key, value in options.items() if key != "refresh"}
        wanted = Wanted.of(description, is_fixed=options.get("version") is not None)
        options |= {"version": wanted, "framework": framework.name, "device": device}
        self._loader = client.loader(description["name"], last_batch="pad", **options)
        self._framework, self._on_host = framework, on_host
        self.batch_size, self.outputs = self._loader.batch_size, len(description["outputs"])
        self.readers = {
            node.get("name") or node["outputs"][0]: node.get("args", {}).get("pad_last_batch", False)
            for node in filter(is_reader, description["graph"]["nodes"])
            if description["samples"] is not None  # or no output depends on the reader
        }
        self._loader._fix_ranks()
        self.schedule = self._loader._schedule
        spans = self.readers and not any(self.readers.values())
        self._order = (_spanning if spans else _padded)(self.schedule, self._loader.seed)
        self._upcoming = collections.deque[Rows]()  # drawn from the order, and not received yet
        self._parts: list[Batch] = []  # of a batch that spans epochs

    def pad(self) -> None:
        self._order = _padded(self.schedule, self._loader.seed)

    def run(self) -> list[Any]:
        self._loader._require_usable()
        while sum(len(part.mask) for part in self._parts) < self.batch_size:
            self._parts.append(self._loader._receive(self._wanted(), on_host=self._on_host))
            self._upcoming.popleft()
        outputs = [self._join(name, pieces) for name, *pieces in zip(self._parts[0].names, *self._parts, strict=True)]
        self._parts = []
        return outputs

    def close(self) -> None:
        self._loader.close()

    def _wanted(self) -> Iterator[Rows]:
        for position in itertools.count():
            if position == len(self._upcoming):
                self._upcoming.append(next(self._order))
            yield self._upcoming[position]

    def _join(self, name: str, pieces: list[Any]) -> Any:
        if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
            raise DataError(
                f"output '{name}' has the shapes {sorted(shapes)} in a batch that spans two epochs. "
                "Give its samples one shape, or pass pad_last_batch=True to the reader."
            )
        return pieces[0] if len(pieces) == 1 else self._framework.concatenate(pieces)


def _padded(schedule: Schedule, seed: int) -> Iterator[Rows]:
    for epoch in itertools.count():
        for step in itertools.islice(itertools.count(), schedule.steps()):
            yield schedule.rows(seed, epoch, step * schedule.stride)


def _spanning(schedule: Schedule, seed: int) -> Iterator[Rows]:
    """Ranks take turns at one stream of all the epochs. A batch that spans two is asked for in parts."""
    assert schedule.samples is not None
    epoch, offset = 0, schedule.rank * schedule.batch_size
    while True:
        wanted = schedule.batch_size
        while wanted:
            begin, end = schedule.sharding.bounds(schedule.samples, epoch)
            if offset >= end - begin:
                epoch, offset = epoch + 1, offset - (end - begin)
                continue
            count = min(wanted, end - begin - offset)
            yield Rows(seed, epoch, begin + offset, count)
            offset, wanted = offset + count, wanted - count
        offset += schedule.stride - schedule.batch_size
