"""A feed from a service. It asks for the rows that `Pipeline.run` would compute, so both give the same batches."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from feedline._arrays.base import Framework
from feedline._core.order import SPAN_EPOCHS, FullBatches, RowIterator
from feedline.plugin._feed import Feed, is_reader
from feedline.plugin._origin import Registered


class ServiceFeed(Feed):
    """`options` are the loader's. The outputs in `on_host` stay off the GPU, if `device` is one."""

    def __init__(
        self,
        origin: Registered,
        framework: Framework,
        device: Any,
        on_host: Collection[int],
        options: Mapping[str, Any],
    ) -> None:
        self._rank = origin.rank(last_batch="pad", framework=framework.name, device=device, **options)
        self._share = share = self._rank.join()
        self._fetcher = self._rank.fetcher().open(share)
        self._on_host = on_host
        self.schedule = share.schedule
        self.batch_size, self.outputs = share.schedule.batch_size, len(share.description["outputs"])
        self.readers = {
            node.get("name") or node["outputs"][0]: node.get("args", {}).get("pad_last_batch", False)
            for node in filter(is_reader, origin.graph["nodes"])
            if share.schedule.samples is not None  # or no output depends on the reader
        }
        self._order: RowIterator = FullBatches(replace(share.schedule, last_batch=SPAN_EPOCHS), share.seed)
        if any(self.readers.values()):
            self.pad()
        self._batches = 0

    def pad(self) -> None:
        self._order = RowIterator(self.schedule, self._share.seed)

    def run(self) -> list[Any]:
        batch = self._fetcher.fetch(self._order.ahead(), on_host=self._on_host)
        next(self._order)
        self._batches += 1
        if self._batches == 2:  # the first is fetched as the iterator is made, maybe before the other ranks have theirs
            self._rank.report(self._share, [("read", {})])
        return list(batch)

    def close(self) -> None:
        self._fetcher.close()
        self._rank.leave()
