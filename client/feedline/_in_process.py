"""Runs a pipeline in the caller's process. The only client module that touches the engine, and only when used."""

import contextlib
import copy
import importlib.util
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from feedline._arrays.tensor_list import TensorList, tensor_list
from feedline._core.order import Rows
from feedline._core.run_checkpoint import START, Mark
from feedline._core.schema import refuse_unknown
from feedline._core.settings import QueueDepth
from feedline._graph.external_source import FeedQueue, Samples, Source, SourceReader, as_samples
from feedline._graph.nodes import Graph
from feedline.errors import ArgumentError, StateError

_Fed = dict[str, tuple[Samples, str | None]]
# How long dropping a pipeline waits for its sources. One may be waiting for the thread that drops it.
_LAST_CALL_SECONDS = 1.0
_NEEDS_THE_SERVER = (
    "needs Feedline's server, and only its client is installed. Run `pip install .` in the root of Feedline's "
    "repository, or install its git URL without #subdirectory=client."
)


def refuse_command() -> str:
    """The `feedline` command of a client that was installed alone. It prints the result and exits with status 1."""
    return f"The feedline command {_NEEDS_THE_SERVER}"


class _Sources:
    """All of a pipeline's callbacks. They are called on one thread, a batch at a time."""

    def __init__(
        self, feeds: Mapping[str, tuple[Source, int]], reader_of: Callable[[Source], SourceReader], iteration: int
    ) -> None:
        self.iteration = iteration  # the batches of this epoch so far
        self._feeds = feeds
        self._readers = {source: reader_of(source) for source in dict(feeds.values())}
        self._ended = False
        self._reading = threading.RLock()  # a collection inside a source may close it

    def read(self) -> _Fed:
        try:
            with self._reading:
                # Batches that were already asked for must not run on into the next epoch.
                if self._ended:
                    raise StopIteration
                batches = {source: reader.read() for source, reader in self._readers.items()}
        except StopIteration:
            self._ended = True
            raise
        self.iteration += 1
        return {value: (batches[source][index], None) for value, (source, index) in self._feeds.items()}

    def close(self) -> None:
        """Call no source again, and let a call end, so that the program may rewind or reuse its sources."""
        self._ended = True
        if self._reading.acquire(timeout=_LAST_CALL_SECONDS):
            self._reading.release()

    def restart(self) -> None:
        for reader in self._readers.values():
            reader.restart()
        self._ended, self.iteration = False, 0


class InProcessRun:
    """Decides when the engine may start a batch: at once, or as soon as everything for it has been fed.

    If it is `synchronous` or has queues of 1, a batch that calls the user's code starts only in the `run` that returns
    it.
    """

    def __init__(
        self,
        document: Mapping[str, Any],
        graph: Graph,
        threads: int | None,
        device_id: int | None,
        synchronous: bool,
        processes: int | None,
        start: Mark = START,
    ) -> None:
        # An uninstalled server leaves folders of compiled loops behind, which are found as a package without a file.
        server = importlib.util.find_spec("feedline_server")
        if server is None or server.origin is None:
            raise StateError(
                f"running a pipeline in this process {_NEEDS_THE_SERVER} Or read from a service: register the pipeline "
                "through feedline.connect(URL), or pass service=URL to an iterator or a dataset."
            )
        from feedline_server.engine.local import LocalRun

        feeds = {graph.value_name(call): call.feed for call in graph.calls if call.feed}
        code = {graph.value_name(call): call.code for call in graph.calls if call.code is not None}
        gpu_outputs = [position for position, node in enumerate(graph.outputs) if node.device == "gpu"]
        self._engine = LocalRun(document, threads, device_id, gpu_outputs, code, processes, start)
        on_demand = synchronous or document.get("prefetch_queue_depth") == QueueDepth(1, 1)._asdict()
        self._feeds = feeds
        self._fed_nodes = {value: op for value, op in self._engine.external_sources.items() if value not in feeds}
        self._on_demand = on_demand and (bool(feeds) or self._engine.has_user_code)
        self._pid = os.getpid()
        self._start_mark = start
        self._begin(start)

    def again(self, epoch: int, order: Iterator[Rows] | None = None) -> Self:
        """An independent run over the same listing: from `epoch` on, or of just the batches in `order`."""
        if self._start_mark != START:
            raise StateError("a pipeline with a 'checkpoint' resumes only through run() or an iterator. Leave it out.")
        other, start = copy.copy(self), Mark(epoch, source_epoch=epoch)
        other._engine = self._engine.again(start, order)
        other._begin(start)
        return other

    @property
    def mark(self) -> Mark:
        """After the last batch that `run` has returned."""
        return self._engine.mark

    def describe(self) -> dict[str, Any]:
        """The data set and the outputs, and by their labels the external sources that call back or wait to be fed."""
        called = [source.label for source, _ in self._feeds.values()]
        return self._engine.describe() | {"called": called, "fed": [op.node.label for op in self._fed_nodes.values()]}

    def digest(self) -> str:
        return self._engine.digest()

    def _begin(self, start: Mark) -> None:
        weakref.finalize(self, self._engine.stop)
        self.reader_meta = self._engine.reader_meta
        self._sources = _Sources(self._feeds, lambda source: self._engine.source_reader(source, start), start.iteration)
        weakref.finalize(self, self._sources.close).atexit = False
        self._queues = {value: FeedQueue(op.repeat_last) for value, op in self._fed_nodes.items()}
        self._changed = threading.Condition()
        self._started = 0
        self._ended = self._is_scheduled = self.has_run = False

    def feed(self, name: str, data: Any, layout: str | None) -> None:
        values = {op.node.name or value: value for value, op in self._fed_nodes.items()}
        if name not in self._queues:
            if not values:
                raise ArgumentError("nothing can be fed: the pipeline has no external source without a 'source'.")
            refuse_unknown("external source", [name], values)
        value = values.get(name, name)
        samples = as_samples(data, self._fed_nodes[value].node.label, self._fed_nodes[value].no_copy)
        with self._changed:
            self._queues[value].waiting.append((samples, layout))
            self._prefetch()
            self._changed.notify_all()

    def schedule(self) -> None:
        """Start what can be started for the next `run`, which then calls no source for that batch."""
        with self._changed, contextlib.suppress(StopIteration):  # `run` raises it again
            self._prefetch()
            if not (self._started or self._ended) and all(queue.waiting for queue in self._queues.values()):
                self._start()
                self._is_scheduled = True

    def run(self) -> tuple[TensorList, ...]:
        if os.getpid() != self._pid:
            raise StateError("this pipeline was built before a fork, and its threads stayed in the parent.")
        if self._ended:
            raise StopIteration
        with self._changed:
            # An interrupted run left its batch, which answers an earlier input.
            if self._on_demand and self._started and not self._is_scheduled:
                self._engine.discard(1)
                self._started = 0
            self._is_scheduled = False
            self._prefetch()
            while not self._started:
                self._start_or_wait()
            self._started -= 1
        try:
            outputs = self._engine.take()
        except StopIteration:
            self._ended = True
            raise
        except KeyboardInterrupt:
            self._started += 1  # the batch is still on its way
            raise
        with self._changed:
            self._prefetch()
        return tuple(tensor_list(*output) for output in outputs)

    def reset(self) -> None:
        if not self._ended:
            return
        with self._changed:
            self._engine.discard(self._started)
            self._started = 0
            self._sources.restart()
            self._engine.next_epoch()
            self._ended = False

    def _prefetch(self) -> None:
        while not (self._ended or self._on_demand) and self._started < self._engine.window:
            if not all(queue.waiting for queue in self._queues.values()):
                break
            self._start()

    def _start_or_wait(self) -> None:
        empty = [self._fed_nodes[v] for v, queue in self._queues.items() if not (queue.waiting or queue.can_repeat)]
        if not empty:
            self._start()
        elif all(op.blocking for op in empty):
            self._changed.wait()
        else:
            label = next(op.node.label for op in empty if not op.blocking)
            raise StateError(f"{label}: nothing was fed for this run. Call feed_input first, or give it a 'source'.")

    def _start(self) -> None:
        read = self._read_now().copy if self._on_demand else self._sources.read
        fed = {value: queue.take() for value, queue in self._queues.items()}
        sources = self._sources  # not `self`, which must be free to die while batches are under way
        self._engine.start(lambda: fed | read(), lambda: sources.iteration)
        self._started += 1
        self.has_run = True

    def _read_now(self) -> _Fed:
        """On the caller's thread, whose connections and other local state a source may use."""
        try:
            return self._sources.read()
        except StopIteration:
            self._ended = True
            raise
