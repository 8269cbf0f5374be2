"""How a worker's trainers are doing, from their loaders' reports and from what their streams show."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from feedline._fetch.bottleneck import advice_for
from feedline.v1 import worker_pb2 as wire
from feedline_server.worker.stats.streams import StreamStats

# A report comes with a fetch, so a trainer that takes no batch sends none. Its last one holds for a few of its windows.
_FRESH_SECONDS = 10.0
_FRESH_WINDOWS = 3
_NOT_RELIEVED_BY_WORKERS = (None, "trainer", "network")
_MOST_STAGES, _LONGEST_STAGE = 16, 80


@dataclass(frozen=True)
class Trainer:
    """`age` is the report's, in seconds. Once that is `stale`, the figures say only whether a batch is owed."""

    id: str
    pipeline: str
    version: str
    host: str
    rank: int
    world_size: int
    batch_size: int
    epoch: int
    transport: str
    samples_per_second: float
    wait_share: float
    queue_fill: float
    busy: dict[str, float]
    limit: str | None
    has_all_workers: bool
    age: float
    stale: bool = False


def trainers_of(streams: Iterable[StreamStats]) -> list[Trainer]:
    return [trainer for stream in streams if (trainer := _trainer_of(stream))]


def starvation(trainers: Sequence[Trainer]) -> float:
    """The largest wait share that more workers would lower. One that shares this worker could get another to itself."""
    limited = (trainer for trainer in trainers if trainer.limit not in _NOT_RELIEVED_BY_WORKERS)
    helped = (trainer for trainer in limited if len(trainers) > 1 or not trainer.has_all_workers)
    return max((trainer.wait_share for trainer in helped), default=0.0)


def _trainer_of(stream: StreamStats) -> Trainer | None:
    if not stream.reported:
        return None
    # Whoever may read can send any report, and the control plane must still accept the heartbeat that carries it.
    report, reported_at = stream.reported
    trainer = Trainer(
        id=report.loader[:32],
        pipeline=stream.opened.pipeline,
        version=stream.opened.version,
        host=report.host[:128],
        rank=report.rank,
        world_size=report.world_size,
        batch_size=report.batch_size,
        epoch=report.epoch,
        transport=wire.Transport.Name(stream.transport).removeprefix("TRANSPORT_").lower(),
        samples_per_second=_within(report.samples_per_second, 1e15),
        wait_share=_within(report.wait_share),
        queue_fill=_within(report.queue_fill),
        busy={stage: _within(report.busy[stage]) for stage in sorted(filter(_is_stage, report.busy))[:_MOST_STAGES]},
        limit=report.limit if _is_stage(report.limit) else None,
        has_all_workers=report.has_all_workers,
        age=time.monotonic() - reported_at,
    )
    if trainer.age < max(_FRESH_SECONDS, _FRESH_WINDOWS * _within(report.seconds, 100)):
        return trainer
    silent = replace(trainer, stale=True, samples_per_second=0.0, busy={})
    if stream.working:
        return replace(silent, wait_share=1.0, queue_fill=0.0, limit=None)
    return replace(silent, wait_share=0.0, queue_fill=1.0, limit="trainer")


def _is_stage(name: str) -> bool:
    return len(name) <= _LONGEST_STAGE and name.isprintable() and advice_for(name) is not None


def _within(value: float, most: float = 1.0) -> float:
    return 0.0 if math.isnan(value) else min(max(value, 0.0), most)
