"""Which rows an in-process run computes next: batches are always full, and span epochs unless the reader pads."""

import logging
from dataclasses import replace

from feedline._core.order import GROUPS_ARE_CUT, SPAN_EPOCHS, RowIterator, Rows, Schedule
from feedline._core.run_checkpoint import Mark
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import sample_count

log = logging.getLogger("feedline")


class Cursor:
    def __init__(self, graph: CheckedGraph, start: Mark) -> None:
        policy = "pad" if any(reader.pad_last_batch for reader in graph.row_readers) else SPAN_EPOCHS
        schedule = Schedule(sample_count(graph), graph.sharding, graph.document.batch_size, last_batch=policy)
        self._order = RowIterator(schedule, graph.document.seed, start.place)
        self._has_whole_groups = policy == SPAN_EPOCHS and any(reader.group_size for reader in graph.row_readers)
        # An external source may ask for less than a batch.
        self._rest: Rows | None = start.left_over(schedule, graph.document.seed)

    @property
    def mark(self) -> Mark:
        """Without the sources' part."""
        return Mark(*self._order.place, self._rest.size if self._rest else 0)

    def take(self, wanted: int) -> list[Rows]:
        parts = []
        while wanted:
            rows = self._rest or next(self._order)
            if rows.size <= wanted:
                parts.append(rows)
                self._rest, wanted = None, wanted - rows.size
                continue
            count = min(wanted, rows.count)
            padding = min(wanted - count, rows.padding)
            parts.append(replace(rows, count=count, padding=padding))
            self._rest = replace(
                rows, start=rows.start + count, count=rows.count - count, padding=rows.padding - padding
            )
            break
        if self._has_whole_groups and parts and parts[0].epoch != parts[-1].epoch:
            self._has_whole_groups = False
            log.warning(GROUPS_ARE_CUT)
        return parts
