"""A feed from a service. It asks for the rows that `Pipeline.run` would compute, so both give the same batches."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from feedline._arrays.base import Framework
from feedline._arrays.batch import Batch
from feedline._core.order import SPAN_EPOCHS, RowIterator
from feedline.errors import DataError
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
        self._framework, self._on_host = framework, on_host
        self.schedule = share.schedule
        self.batch_size, self.outputs = share.schedule.batch_size, len(share.description["outputs"])
        self.readers = {
            node.get("name") or node["outputs"][0]: node.get("args", {}).get("pad_last_batch", False)
            for node in filter(is_reader, origin.graph["nodes"])
            if share.schedule.samples is not None  # or no output depends on the reader
        }
        policy = "pad" if any(self.readers.values()) else SPAN_EPOCHS
        self._order = RowIterator(replace(share.schedule, last_batch=policy), share.seed)
        self._parts: list[Batch] = []  # of a batch that spans epochs
        self._batches = 0

    def pad(self) -> None:
        self._order = RowIterator(self.schedule, self._share.seed)

    def run(self) -> list[Any]:
        while sum(len(part.mask) for part in self._parts) < self.batch_size:
            self._parts.append(self._fetcher.fetch(self._order.ahead(), on_host=self._on_host))
            next(self._order)
        self._batches += 1
        if self._batches == 2:  # the first is fetched as the iterator is made, maybe before the other ranks have theirs
            self._rank.report(self._share, [("read", {})])
        outputs = [self._join(name, pieces) for name, *pieces in zip(self._parts[0].names, *self._parts, strict=True)]
        self._parts = []
        return outputs

    def close(self) -> None:
        self._fetcher.close()
        self._rank.leave()

    def _join(self, name: str, pieces: list[Any]) -> Any:
        if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
            raise DataError(
                f"output '{name}' has the shapes {sorted(shapes)} in a batch that spans two epochs. "
                "Give its samples one shape, or pass pad_last_batch=True to the reader."
            )
        return pieces[0] if len(pieces) == 1 else self._framework.concatenate(pieces)
