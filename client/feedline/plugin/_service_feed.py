"""A feed from a service. It asks for the rows that `Pipeline.run` would compute, so both give the same batches."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from feedline._arrays.base import Framework
from feedline._core.order import GROUPS_ARE_CUT, SPAN_EPOCHS, FullBatches, RowIterator, Run
from feedline._core.run_checkpoint import START, Mark, RunCheckpoint, outline
from feedline._core.sources import independent_readers
from feedline._service.checkpoint import Checkpoint
from feedline.errors import NotFoundError, StateError
from feedline.pipeline import Pipeline
from feedline.plugin._feed import Feed, name_of, row_readers
from feedline.plugin._origin import Registered

log = logging.getLogger("feedline")


class ServiceFeed(Feed):
    """`options` are the loader's. The outputs in `on_host` stay off the GPU, if `device` is one.

    `pipeline` is the one that was registered, unless the iterator was given a name.
    """

    def __init__(
        self,
        origin: Registered,
        pipeline: Pipeline | None,
        resumed: RunCheckpoint | None,
        framework: Framework,
        device: Any,
        on_host: Collection[int],
        options: Mapping[str, Any],
    ) -> None:
        self._rank = origin.rank(last_batch="pad", framework=framework.name, device=device, **options)
        self._share = self._rank.join()
        self._pipeline, self._on_host = pipeline, on_host
        self._outline = outline(pipeline.to_dict() if pipeline else origin.graph)
        nodes = origin.graph["nodes"]
        self._has_sources = any(map(_is_source, nodes))
        self.independent = independent_readers(self._share.description)
        readers = row_readers(nodes, self.independent)
        # A Pipeline's source ends its epochs, as it does in-process. Under a name it is read like any reader.
        ending = [node for node in readers if pipeline and _is_source(node)]
        self.readers = {
            name_of(node): node.get("args", {}).get("pad_last_batch", False)
            for node in readers
            if node not in ending and self._share.schedule.samples is not None  # or no output depends on the reader
        }
        self._ends = bool(ending)
        self._has_whole_groups = any("group_size" in node.get("args", ()) for node in readers)
        left_at = pipeline._served_mark if pipeline and ending else None
        self.resumed = None if left_at else resumed
        if self.resumed:
            self._resume(self.resumed)
        share = self._share
        self._fetcher = self._rank.fetcher().open(share)
        self.schedule = share.schedule if self.readers else replace(share.schedule, samples=None)
        self.batch_size, self.outputs = share.schedule.batch_size, len(share.description["outputs"])
        self._batches = 0
        self.mark = left_at or (self.resumed.mark if self.resumed else START)
        self._order: RowIterator
        if ending:
            # A source of samples ends before a batch that it cannot fill, and one of batches may end with a short one.
            keeps_rest = share.schedule.world_size == 1 and all("batch_info" in node["args"] for node in ending)
            schedule = replace(share.schedule, last_batch="partial" if keeps_rest else "drop")
            self._order = RowIterator(schedule, share.seed, self.mark.place)
            if left_at:
                self.restart()
        elif any(self.readers.values()):
            self.pad()
        else:
            schedule = replace(share.schedule, last_batch=SPAN_EPOCHS)
            self._order = FullBatches(schedule, share.seed, self.mark.place)
            if rows := self.mark.left_over(schedule, share.seed):
                self._order.left_over = Run(rows.epoch, rows.start, rows.count)

    def pad(self) -> None:
        self._order = RowIterator(self.schedule, self._share.seed, self.mark.place)

    def run(self) -> list[Any]:
        if self._has_ended:
            raise StopIteration
        batch = self._fetcher.fetch(self._order.ahead(), on_host=self._on_host)
        if next(self._order).rest and self._has_whole_groups:
            self._has_whole_groups = False
            log.warning(GROUPS_ARE_CUT)
        left = self._order.left_over.length if isinstance(self._order, FullBatches) else 0
        self._move_to(Mark(*self._order.place, left, self.mark.source_epoch, self.mark.iteration + 1))
        self._batches += 1
        if self._batches == 2:  # the first is fetched as the iterator is made, maybe before the other ranks have theirs
            self._rank.report(self._share, [("read", {})])
        return list(batch)

    def restart(self) -> None:
        if self._has_ended:
            self._order.place = self._order.schedule.next_epoch(self._order.place)
            self._move_to(Mark(*self._order.place, source_epoch=self._order.place.epoch))

    def checkpoint(self, mark: Mark) -> RunCheckpoint:
        share, schedule = self._share, self._share.schedule
        found = share.description
        # Sources that pick their own shards are versions of one name, and a rank must not be moved to another's.
        state = Checkpoint(found["name"], found["version"], 0, 0, 0, found["digest"])
        version = None if self._has_sources else state.to_json()
        samples, ranks = schedule.samples if self.readers else None, (schedule.rank, schedule.world_size)
        return RunCheckpoint(self._outline, schedule.batch_size, samples, share.seed, mark, *ranks, version)

    def close(self) -> None:
        self._fetcher.close()
        self._rank.leave()

    @property
    def _has_ended(self) -> bool:
        return self._ends and self._order.schedule.steps(self._order.place.offset) == 0

    def _move_to(self, mark: Mark) -> None:
        self.mark = mark
        if self._ends and self._pipeline:
            self._pipeline._served_mark = mark

    def _resume(self, saved: RunCheckpoint) -> None:
        """On the version that the checkpoint names, as a loader does, unless the graph has been given another name."""
        if saved.version and saved.graph == self._outline and saved.version["pipeline"] == self._rank.name:
            try:
                self._share = self._rank.resume(
                    self._share, replace(Checkpoint.from_json(saved.version), seed=saved.seed)
                )
            except NotFoundError:
                raise StateError(
                    f"the checkpoint is from version {saved.version['version']} of '{self._rank.name}', which this "
                    "service lacks, and the present one has other data or code. Leave it out to start afresh."
                ) from None
        self._share = replace(self._share, seed=saved.seed)
        saved.require_fit(self.checkpoint(START))


def _is_source(node: Mapping[str, Any]) -> bool:
    return not {"sample_info", "batch_info"}.isdisjoint(node.get("args", ()))
