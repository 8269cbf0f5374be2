"""Reads an in-process `external_source(parallel=True)`, with a batch under way in each process of its pool."""

import collections
import concurrent.futures
import copy

import numpy as np

from feedline._code.bundle import Bundle
from feedline._graph.external_source import Samples, Source, SourceReader, as_samples
from feedline._graph.served_source import pure_form
from feedline._graph.user_code import path_of
from feedline.errors import DataError
from feedline_server.data.order import rng
from feedline_server.graph.context import SampleError
from feedline_server.graph.document import blaming
from feedline_server.user_code.calls import Request
from feedline_server.user_code.pool.pool import Pool, Reply
from feedline_server.user_code.source_batches import SourceCall

# A call may be for a whole batch, and nothing could be skipped in its place.
_CALL_SECONDS = 600


class ParallelSourceReader(SourceReader):
    """`seed` and `stream` give the samples' random keys, as for a random operator."""

    def __init__(
        self, source: Source, batch_size: int, epoch: int, iteration: int, processes: int, seed: int, stream: int
    ) -> None:
        super().__init__(source, batch_size, epoch, iteration)
        self._seed, self._stream = seed, stream
        self._bundle = _bundle_of(source, batch_size)
        node = {"kind": SourceCall.__name__, "label": source.label, "settings": {"path": path_of(source.data)}}
        nodes = {"": node | {"bundle": self._bundle.fileno()}}
        self._pool = Pool({"nodes": nodes, "allowed": [], "files": {}, "folder": None}, processes)
        self._pool.start()
        self._ahead = collections.deque[concurrent.futures.Future[Reply]]()

    def restart(self) -> None:
        super().restart()
        while self._ahead:
            self._ahead.pop().cancel()

    def read(self) -> list[Samples]:
        while len(self._ahead) <= self._pool.size:
            self._ahead.append(self._pool.submit("", self._request(self._iteration + len(self._ahead)), _CALL_SECONDS))
        first, label = self._iteration * self._batch_size, self._source.label
        self._iteration += 1
        try:
            with blaming(label):
                outputs = self._ahead.popleft().result().rows
        except SampleError as error:
            raise DataError(f"{label}, sample {first + error.row} of the epoch: {error}") from None
        if not outputs:
            raise StopIteration
        return [as_samples(samples, label, no_copy=True) for samples in outputs]

    def _request(self, iteration: int) -> Request:
        positions = iteration * self._batch_size + np.arange(self._batch_size)
        epochs = np.full(self._batch_size, self._epoch)
        keys = rng.derive(rng.epoch_keys(self._seed, self._stream, epochs), positions)
        return Request(keys.tolist(), epochs.tolist(), positions.tolist())


def _bundle_of(source: Source, batch_size: int) -> Bundle:
    """A pool seeds held generators for each sample, so each process would draw its own permutation of an epoch."""
    bundle = Bundle(source, what := f"the source of {source.label}")
    if not bundle.holds_generators or (source.batch and not source.batch_info):
        return bundle
    other = copy.copy(source)
    other.data = pure_form(source, source.data, bundle, batch_size) or source.data
    return bundle if other.data is source.data else Bundle(other, what)
