"""Pipelines: define one with `pipeline_def`, then register it with a service or run it in this process."""

import copy
import functools
import inspect
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from feedline._arrays.tensor_list import TensorList
from feedline._core.run_checkpoint import START, Mark, RunCheckpoint, outline
from feedline._core.schema import refuse_unknown
from feedline._core.settings import DEFAULT_DEPTH, check_batch_size
from feedline._definition import ASYNC_SETTINGS, SETTINGS, SHADOWABLE_SETTINGS, Definition, as_outputs
from feedline._graph.conditionals.conversion import call_with_conditionals, do_not_convert
from feedline._graph.dot import as_dot
from feedline._graph.nodes import DataNode, Graph
from feedline._graph.served_source import HOW_TO_BE_PURE
from feedline._in_process import InProcessRun
from feedline._porting.executor import IGNORED_SETTINGS, OperatorConcurrency, StreamPolicy
from feedline._porting.modules import other_names
from feedline._porting.scheduling import Scheduled
from feedline.errors import ArgumentError, StateError

__all__ = ["DataNode", "OperatorConcurrency", "Pipeline", "StreamPolicy", "do_not_convert", "pipeline_def"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)

log = logging.getLogger("feedline")

_STATE_OF_A_RUN = ("_run", "_has_iterator", "_served_mark", "_ask_iterator", "_scheduled", "_is_released")


class Pipeline(Definition):
    """A graph of operators with its batch size and seed.

    The graph comes from `pipeline_def`, from `set_outputs`, or from a subclass's `define_graph`.

    Args:
        batch_size: Samples in a batch. It may be -1 if the pipeline is only for a runner, whose calls decide.
        num_threads: CPU threads for an in-process run. The default is one for each usable core.
        device_id: The GPU for an in-process run of a graph with `device=` or `.gpu()` hints.
        seed: Fixes the order and every random draw. With None or -1, a run in this process takes a fresh one, and a
            pipeline that is registered or divided among ranks takes 0.
        prefetch_queue_depth: Batches to prepare ahead: one number, or `{"cpu_size": n, "gpu_size": m}`.
            The default is 4 on a GPU worker, and otherwise 2.
        py_num_workers: For an in-process run, the processes that call data sets and what is `parallel`. The default is
            `num_threads`.
        output_names: Names by which a Batch gives its outputs.
        output_dtype: The type that every output must have, or a list with a type or None for each.
        output_ndim: The same for the number of axes of their samples.
        output_layout: The same for their layouts.
        enable_checkpointing: Checkpoints work without it. With it, `build` warns of sources that they cannot resume.
        checkpoint: What `checkpoint()` or an iterator's `checkpoints()` gave. The pipeline takes its seed, and goes on
            at the next batch.
        exec_pipelined: If False, as with a queue depth of 1, sources and Python functions are called only by the `run`
            that returns their batch.
        exec_async: The same.
        tuning: The other settings of DALI's executor. Like `bytes_per_sample` and those after it, they have no effect.
    """

    # The state of its run.
    _run: InProcessRun | None = None
    _has_iterator = _is_released = False
    _served_mark: Mark | None = None  # how far iterators have read its source from a service
    _ask_iterator: Callable[[], bytes | None] | None = None  # for the checkpoint, while one reads it

    @functools.cached_property
    def _scheduled(self) -> Scheduled:
        return Scheduled(max(self._depth or DEFAULT_DEPTH) if self.exec_pipelined else 1)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not built. One is made when a method of a subclass is sent to other processes as a function."""
        state = {name: value for name, value in vars(self).items() if name not in _STATE_OF_A_RUN}
        return state if self._run is None else state | {"_chosen_seed": None}  # or each rank would send other code

    def __del__(self) -> None:
        """Programs call it themselves, to free the threads and memory of a pipeline that something still refers to."""
        self._run, self._is_released = None, True

    def set_outputs(self, *outputs: Any) -> None:
        """Make these nodes the pipeline's outputs. A number or an array becomes a constant."""
        if self._run is not None:
            raise StateError("the pipeline is already built, so its outputs cannot change.")
        super().set_outputs(*outputs)

    def iter_setup(self) -> None:
        """For a subclass: `feed_input` one batch, or raise StopIteration to end the epoch.

        `run` and `schedule_run` call it on their own thread, `prefetch_queue_depth` times at first and then once each.
        """

    def deserialize_and_build(self, serialized_pipeline: bytes | str) -> None:
        """Take the graph of a serialized pipeline, and its seed if this one has none. The other settings stay."""
        if self._run is not None:
            raise StateError("the pipeline is already built, so its graph cannot change.")
        other = Pipeline.deserialize(serialized_pipeline, seed=self._given_seed)
        self._graph, self._structure, self._given_seed = None, other._structure, other._given_seed
        self._names = self._names or other._names
        self.build()

    def save_graph_to_dot_file(
        self,
        filename: str | os.PathLike[str],
        *,
        show_tensors: bool = False,
        show_ids: bool | None = None,
        use_colors: bool = False,
    ) -> None:
        """Write the graph for Graphviz: with the values' names, and in colours by device. `show_ids` has no effect."""
        self.build()
        Path(filename).write_text(as_dot(self.to_dict(), bool(show_tensors), bool(use_colors)), "utf-8")

    def start_py_workers(self) -> None:
        """Define the graph. The pool's processes are not forks of this one, so they can wait for `build`."""
        self._defined()

    def build(self, define_graph: Callable[[], Any] | None = None) -> None:
        """Check the graph and list its data set, for a run in this process. `run` does this if needed.

        `define_graph` takes the place of the method of that name.
        """
        self._defined(define_graph)
        self._built()

    def run(self, *cuda_stream: Any, **inputs: Any) -> tuple[TensorList, ...]:
        """Return the next batch of each output. `inputs` are fed to the external sources of those names.

        A stream has no effect, since the batch is complete when it is returned.
        """
        self._built()
        for name, data in inputs.items():
            self.feed_input(name, data)
        self._scheduled.add(self.iter_setup)
        return self._next_outputs()

    def schedule_run(self) -> None:
        """The first half of `run`: start a batch, and at the start of an epoch `prefetch_queue_depth` of them."""
        run = self._built()
        self._scheduled.add(self.iter_setup)
        run.schedule()

    def outputs(self, cuda_stream: Any = None) -> tuple[TensorList, ...]:
        """The second half: wait for the oldest batch that was scheduled. With none, it raises StopIteration."""
        return self._next_outputs()

    share_outputs = outputs

    def empty(self) -> bool:
        """Whether every batch that was scheduled has been taken. An iterator always has more under way."""
        return not (self._scheduled.count or self._has_iterator)

    def input_feed_count(self, input_name: str) -> int:
        """How many batches to feed before the first `run`, for it to prefetch as DALI does. One is enough."""
        return self._scheduled.depth

    def feed_input(
        self,
        data_node: DataNode | str,
        data: Any,
        layout: str | None = None,
        cuda_stream: Any = None,
        use_copy_kernel: bool = False,
    ) -> None:
        """Queue one batch for an external source, given as its node or its name.

        Without `no_copy` it is copied, from a GPU on the current stream. The last two arguments have no effect.
        """
        self._defined()
        if layout is None and isinstance(data, TensorList):
            layout = data.layout()
        if isinstance(data_node, DataNode):
            if self._graph is None or data_node._call not in self._graph.calls:
                raise ArgumentError(f"{data_node!r} is not part of this pipeline.")
            data_node = self._graph.value_name(data_node._call)
        self._built().feed(data_node, data, layout)

    def reset(self) -> None:
        """Start the next epoch after a source or `iter_setup` has raised StopIteration. Otherwise do nothing."""
        if self._run:
            self._run.reset()
        self._scheduled.reset()

    def checkpoint(self, filename: str | os.PathLike[str] | None = None) -> bytes:
        """The place after the last batch that was returned, for `Pipeline(checkpoint=...)`. It also goes to `filename`.

        While an iterator reads the pipeline, it is that iterator's checkpoint.
        """
        data = (self._ask_iterator and self._ask_iterator()) or self._checkpoint_at(self._built().mark).to_bytes()
        if not self._enable_checkpointing:
            self._warn_of_state()
        if filename is not None:
            Path(filename).write_bytes(data)
        return data

    @property
    def is_restored_from_checkpoint(self) -> bool:
        return self._resumed is not None

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        """The size and sharding of the named reader, or a dictionary of them for all readers."""
        readers = self._built().reader_meta()
        if name is None:
            return dict(readers)
        refuse_unknown("reader", [name], readers)
        return readers[name]

    def epoch_size(self, name: str | None = None) -> Any:
        """The samples in the named reader's epoch, with padding, or a dictionary of them for all readers."""
        if name is None:
            return {reader: meta["epoch_size_padded"] for reader, meta in self.reader_meta().items()}
        return self.reader_meta(name)["epoch_size_padded"]

    # DALI's own is private, but the iterators of NVIDIA's examples call it.
    _prefetch = schedule_run

    def _next_outputs(self) -> tuple[TensorList, ...]:
        self._scheduled.take()
        try:
            return self._built().run()
        except StopIteration:
            self._scheduled.end()
            raise

    def _with(self, **settings: Any) -> "Pipeline":
        """A copy that is not built, in which the settings that are not None replace this pipeline's."""
        own = {key: getattr(self, key) for key in ("num_threads", "device_id", "py_num_workers", *ASYNC_SETTINGS)}
        own |= {"seed": -1} if self._given_seed is None else {}
        given = {key: value for key, value in settings.items() if value is not None}
        other = Pipeline.deserialize(self.serialize(), **(own | given))
        other._graph = self._graph  # it holds the external sources' callbacks
        other._resumed = self._resumed
        if type(self).iter_setup is not Pipeline.iter_setup:
            vars(other)["iter_setup"] = self.iter_setup
        if other._given_seed is None and self._given_seed is None:
            other._chosen_seed = self.seed
        return other

    def _checkpoint_at(self, mark: Mark) -> RunCheckpoint:
        samples = next((meta["epoch_size"] for meta in self.reader_meta().values()), None)
        return RunCheckpoint(outline(self._defined()), self.batch_size, samples, self.seed or 0, mark)

    def _warn_of_state(self) -> None:
        for source in {call.feed[0] for call in (self._graph.calls if self._graph else ()) if call.feed}:
            if not source.takes_argument:
                warnings.warn(
                    f"{source.label}: a checkpoint does not hold the place of this source, which will start again. "
                    "Move it on yourself, or use a callable that takes a SampleInfo, a BatchInfo or the iteration.",
                    stacklevel=3,
                )

    def _without_checkpoint(self) -> "Pipeline":
        self._defined()
        other = copy.copy(self)
        other._resumed = None
        return other

    def _require_servable(self) -> None:
        """Sources that all have names are left to a runner."""
        self._defined()
        if self._resumed:
            raise ArgumentError(
                "a registration holds no place, so the pipeline's 'checkpoint' would be lost. Give the pipeline to a "
                "PyTorch or JAX iterator with service=, or leave it out and resume with a loader's load_state_dict."
            )
        if type(self).iter_setup is not Pipeline.iter_setup and not all(call.name for call in self._fed_calls()):
            raise ArgumentError(
                f"{type(self).__name__}.iter_setup feeds batches in order from this process, so it keeps state and "
                f"cannot be served. {HOW_TO_BE_PURE} For client.runner, give each external source a 'name'."
            )

    def _share(self) -> None:
        """Others compute parts of the same epochs, so a seed that was not given is 0. A run under way keeps its own."""
        if self._run is None:
            self._chosen_seed = 0

    def _built(self) -> InProcessRun:
        if self._run is None:
            if self._is_released:  # a new run would start its epoch again
                raise StateError("the pipeline was released by a call of __del__. Create another.")
            check_batch_size(self.batch_size)
            document = self.to_dict() | {"seed": self.seed}
            graph = self._graph or Graph([])  # one that was loaded has no callbacks
            synchronous = not (self.exec_async and self.exec_pipelined)
            start = self._resumed.mark if self._resumed else START
            self._run = InProcessRun(
                document, graph, self.num_threads, self.device_id, synchronous, self.py_num_workers, start
            )
            if self._resumed:
                try:
                    self._resumed.require_fit(self._checkpoint_at(start))
                except StateError:
                    self._run = None
                    raise
            if self._enable_checkpointing:
                self._warn_of_state()
            if self._given_seed is None:
                log.info("the pipeline was given no seed, and runs with seed=%d", self.seed)
        return self._run


@overload
def pipeline_def(function: Callable[..., Any], /, **settings: Any) -> Callable[..., Pipeline]: ...
@overload
def pipeline_def(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Pipeline]]: ...
def pipeline_def(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Turn a function that returns operators' results into one that returns a Pipeline.

    Pipeline's settings may be given here or in the call, which wins. A keyword that the function
    itself names goes to the function too. With `enable_conditionals=True`, `if`, `and`, `or` and `not`
    on a node decide for each sample, in this function and those that it calls.
    """
    if function is None:
        return functools.partial(pipeline_def, **settings)
    parameters = inspect.signature(function).parameters
    known = {*SETTINGS, *ASYNC_SETTINGS, *IGNORED_SETTINGS, "enable_conditionals"}
    known |= {*SHADOWABLE_SETTINGS, "debug"} - set(parameters)

    @functools.wraps(function)
    def create(*args: Any, **keywords: Any) -> Pipeline:
        overrides = {key: value for key, value in keywords.items() if key in known}
        own = {key: value for key, value in keywords.items() if key in parameters or key not in overrides}
        chosen = settings | overrides
        converts = chosen.pop("enable_conditionals", False)
        if chosen.pop("debug", False):
            raise ArgumentError("Feedline lacks DALI's debug mode. Leave out 'debug', and return what you want to see.")
        with Pipeline(**chosen) as pipeline:
            outputs = call_with_conditionals(function, *args, **own) if converts else function(*args, **own)
        pipeline.set_outputs(*as_outputs(outputs))
        return pipeline

    # Inside `tf.function`, AutoGraph would rewrite the operators' functions. It leaves alone what has this mark.
    vars(create)["autograph_info__"] = None
    vars(create)["_is_pipeline_def"] = True
    return create
