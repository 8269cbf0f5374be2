"""Which rows an in-process run computes next: batches are always full, and span epochs unless the reader pads."""

from feedline._core.order import Rows, Schedule
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import sample_count


class Cursor:
    def __init__(self, graph: CheckedGraph, epoch: int) -> None:
        self._seed = graph.document.seed
        self._schedule = Schedule(sample_count(graph), graph.sharding, graph.document.batch_size, last_batch="pad")
        self._pads = any(reader.pad_last_batch for reader in graph.readers)
        self._epoch, self._offset = epoch, 0

    def take(self, wanted: int) -> list[Rows]:
        samples, parts = self._schedule.samples, []
        if samples is None:
            self._offset += wanted
            return [Rows(self._seed, self._epoch, self._offset - wanted, wanted)]
        while wanted:
            begin, end = self._schedule.sharding.bounds(samples, self._epoch)
            length = (self._schedule.steps() or 0) * self._schedule.batch_size if self._pads else end - begin
            rows = min(wanted, length - self._offset)
            count = max(0, min(rows, end - begin - self._offset))
            parts.append(Rows(self._seed, self._epoch, begin + self._offset, count, rows - count, end - 1))
            wanted -= rows
            self._offset += rows
            if self._offset == length:
                self._epoch, self._offset = self._epoch + 1, 0
        return parts
