"""Pipelines: define one with `pipeline_def`, then register it with a service or run it in this process."""

import copy
import functools
import inspect
import json
import logging
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from feedline._arrays.tensor_list import TensorList
from feedline._core.json_formats import in_lowest_format
from feedline._core.run_checkpoint import START, Mark, RunCheckpoint, outline
from feedline._core.schema import ENUMS, brief, check_value, refuse_unknown
from feedline._core.settings import DEFAULT_DEPTH, check_batch_size, check_queue_depth, check_seed
from feedline._graph.conditionals.conversion import call_with_conditionals, do_not_convert
from feedline._graph.declared_outputs import DeclaredOutputs
from feedline._graph.dot import as_dot
from feedline._graph.nodes import Call, DataNode, Graph, as_node
from feedline._graph.serialized import load_pipeline_json
from feedline._graph.served_source import HOW_TO_BE_PURE
from feedline._in_process import InProcessRun
from feedline._porting.executor import IGNORED_SETTINGS, DaliExecutor, OperatorConcurrency, StreamPolicy
from feedline._porting.modules import other_names
from feedline._porting.scheduling import Scheduled
from feedline.errors import ArgumentError, StateError
from feedline.types import CPU_ONLY_DEVICE_ID, DALIDataType

__all__ = ["DataNode", "OperatorConcurrency", "Pipeline", "StreamPolicy", "do_not_convert", "pipeline_def"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)

log = logging.getLogger("feedline")

_SETTINGS = ("batch_size", "num_threads", "device_id", "seed", "prefetch_queue_depth", "py_num_workers", "output_names")
# With one of these off, DALI does all the work for a batch inside the `run` that returns it.
_ASYNC_SETTINGS = ("exec_async", "exec_pipelined")
# A function that has a parameter of one of these names keeps it to itself.
_SHADOWABLE_SETTINGS = ("output_dtype", "output_ndim", "output_layout", "enable_checkpointing", "checkpoint")
# Whatever else takes a seed takes one of this size.
_MAX_FRESH_SEED = 2**31 - 1


class _Entered(threading.local):
    def __init__(self) -> None:
        self.pipelines: list[Pipeline] = []


_entered = _Entered()


class Pipeline(DaliExecutor):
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

    def __init__(
        self,
        batch_size: int | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        seed: int | None = None,
        exec_pipelined: bool | None = True,
        prefetch_queue_depth: int | Mapping[str, int] | None = None,
        exec_async: bool | None = True,
        bytes_per_sample: int = 0,
        set_affinity: bool = False,
        max_streams: int | None = -1,
        default_cuda_stream_priority: int | None = 0,
        *,
        py_num_workers: int | None = None,
        output_names: Sequence[str] | None = None,
        output_dtype: Any = None,
        output_ndim: int | Sequence[int | None] | None = None,
        output_layout: str | Sequence[str | None] | None = None,
        enable_checkpointing: bool | None = None,
        checkpoint: bytes | str | None = None,
        **tuning: Any,
    ) -> None:
        refuse_unknown(
            "pipeline setting", tuning, (*_SETTINGS, *_SHADOWABLE_SETTINGS, *_ASYNC_SETTINGS, *IGNORED_SETTINGS)
        )
        vars(self).update(IGNORED_SETTINGS, **tuning)
        self.bytes_per_sample, self.set_affinity, self.max_streams = bytes_per_sample, set_affinity, max_streams
        self.default_cuda_stream_priority = default_cuda_stream_priority
        self._enable_checkpointing = bool(enable_checkpointing)
        self._resumed = None if checkpoint is None else RunCheckpoint.from_bytes(checkpoint)
        self._served_mark: Mark | None = None  # how far iterators have read its source from a service
        self._ask_iterator: Callable[[], bytes | None] | None = None  # for the checkpoint, while one reads it
        self._declared = DeclaredOutputs(output_dtype, output_ndim, output_layout)
        self.batch_size = self.max_batch_size = -1 if batch_size == -1 else check_batch_size(batch_size)
        # Older programs write -1 for a setting that they do not give.
        self.num_threads = (
            None if num_threads in (None, -1) else check_value("num_threads", num_threads, "int", minimum=1)
        )
        self.py_num_workers = py_num_workers and check_value("py_num_workers", py_num_workers, "int", minimum=0)
        cpu_only = device_id in (None, -1, CPU_ONLY_DEVICE_ID)
        self.device_id = None if cpu_only else check_value("device_id", device_id, "int", minimum=0)
        self.seed = seed
        self._chosen_seed: int | None = None  # in place of one that was not given
        self._depth = check_queue_depth(prefetch_queue_depth)
        self.exec_pipelined = exec_pipelined is None or check_value("exec_pipelined", exec_pipelined, "bool")
        self.exec_async = exec_async is None or check_value("exec_async", exec_async, "bool")
        self.cpu_queue_size, self.gpu_queue_size = depth = self._depth or DEFAULT_DEPTH
        self.exec_separated = depth.cpu_size != depth.gpu_size
        self.prefetch_queue_depth = depth._asdict() if self.exec_separated else depth.cpu_size
        self._has_iterator = False
        self._scheduled = Scheduled(max(depth) if self.exec_pipelined else 1)
        self._names = None if output_names is None else check_value("output_names", output_names, "str", many=True)
        self._graph: Graph | None = None
        self._structure: dict[str, Any] | None = None
        self._run: InProcessRun | None = None

    @property
    def seed(self) -> int | None:
        """The seed of a run in this process. Give it to another pipeline to repeat this one.

        If none was given, it is None inside the function that defines the graph, since the graph decides. In a
        subclass with `define_graph`, it is None until that has been called.
        """
        if self._resumed:
            return self._resumed.seed
        is_coming = self in _entered.pipelines or type(self).define_graph is not Pipeline.define_graph
        if self._given_seed is not None or (self._structure is None and is_coming):
            return self._given_seed
        if _has_shards(self._structure or {}):
            return 0
        if self._chosen_seed is None:
            self._chosen_seed = 1 + secrets.randbelow(_MAX_FRESH_SEED)
        return self._chosen_seed

    @seed.setter
    def seed(self, value: int | None) -> None:
        checked = check_seed(value)
        self._given_seed = None if value in (None, -1) else checked

    @staticmethod
    def current() -> "Pipeline | None":
        """The pipeline that this thread is defining, in a `pipeline_def` function or under `with pipe:`."""
        return _entered.pipelines[-1] if _entered.pipelines else None

    @staticmethod
    def push_current(pipeline: "Pipeline") -> "Pipeline | None":
        """Make it the current one until `pop_current`, and return the one that was."""
        previous = Pipeline.current()
        _entered.pipelines.append(pipeline)
        return previous

    @staticmethod
    def pop_current() -> None:
        if not _entered.pipelines:
            raise StateError("no pipeline is current. Call push_current first.")
        _entered.pipelines.pop()

    def __enter__(self) -> Self:
        self.push_current(self)
        return self

    def __exit__(self, *_: object) -> None:
        """`with pipe:` is DALI's way to scope a graph. Nodes here belong to whichever pipeline outputs them."""
        self.pop_current()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not built. One is made when a method of a subclass is sent to other processes as a function."""
        unread = vars(self) | {"_has_iterator": False, "_served_mark": None, "_ask_iterator": None}
        if self._run is None:
            return unread
        unbuilt = {"_run": None, "_scheduled": Scheduled(self._scheduled.depth)}
        return unread | unbuilt | {"_chosen_seed": None}  # or each rank would send other code

    def define_graph(self) -> Any:
        """For a subclass: return the outputs. It is called once, when the graph is first needed."""
        raise StateError("the pipeline has no graph. Use @pipeline_def, call set_outputs, or override define_graph.")

    def iter_setup(self) -> None:
        """For a subclass: `feed_input` one batch, or raise StopIteration to end the epoch.

        `run` and `schedule_run` call it on their own thread, `prefetch_queue_depth` times at first and then once each.
        """

    def set_outputs(self, *outputs: Any) -> None:
        """Make these nodes the pipeline's outputs. A number or an array becomes a constant."""
        if self._run is not None:
            raise StateError("the pipeline is already built, so its outputs cannot change.")
        if not outputs:
            raise ArgumentError("the pipeline has no outputs. Return at least one operator's result.")
        nodes = [as_node(output, f"output {position}") for position, output in enumerate(outputs)]
        if self._names is not None and len(self._names) != len(outputs):
            raise ArgumentError(f"output_names has {len(self._names)} names for {len(outputs)} outputs.")
        self._graph = Graph(self._declared.checked(nodes))
        self._structure = self._graph.to_json()

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as `PUT /v1/pipelines/{name}` takes it."""
        structure = self._defined()
        if not self._fed_calls():
            check_batch_size(self.batch_size)
        document = {
            "batch_size": abs(self.batch_size),
            "seed": self._given_seed or 0,  # never a fresh one, or each registration would make a new version
            **({} if self._depth is None else {"prefetch_queue_depth": self._depth._asdict()}),
            **({} if self._names is None else {"output_names": self._names}),
            **structure,
        }
        return in_lowest_format(document)

    def serialize(
        self, define_graph: Callable[[], Any] | None = None, filename: str | os.PathLike[str] | None = None
    ) -> bytes:
        """Return the JSON form as bytes, and write it to `filename` if given. `define_graph` is as for `build`."""
        self._defined(define_graph)
        data = json.dumps(self.to_dict(), indent=1).encode()
        if filename is not None:
            Path(filename).write_bytes(data)
        return data

    @classmethod
    def deserialize(
        cls,
        serialized_pipeline: bytes | str | None = None,
        filename: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Self:
        """Load the JSON form, or DALI's own. `settings` replace the stored ones; the graph is checked by `build`."""
        if serialized_pipeline is None and filename is not None:
            serialized_pipeline = Path(filename).read_bytes()
        elif serialized_pipeline is None or filename is not None:
            raise ArgumentError("deserialize needs either serialized_pipeline or filename.")
        document = load_pipeline_json(serialized_pipeline)
        stored = {key: document.pop(key) for key in _SETTINGS if key in document}
        if settings.get("seed") is None:
            settings.pop("seed", None)
        pipeline = cls(**(stored | settings))
        pipeline._structure = document
        return pipeline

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

    @property
    def num_outputs(self) -> int:
        return len(self._defined()["outputs"])

    def output_dtype(self) -> list[DALIDataType | None]:
        """The type that was declared for each output, or None."""
        names = self._declared.each("dtype", self.num_outputs)
        return [None if name is None else DALIDataType(ENUMS["dtype"][name]) for name in names]

    def output_ndim(self) -> list[int | None]:
        """The number of axes that was declared for each output, or None."""
        return self._declared.each("ndim", self.num_outputs)

    # DALI's own is private, but the iterators of NVIDIA's examples call it.
    _prefetch = schedule_run

    def _defined(self, define_graph: Callable[[], Any] | None = None) -> dict[str, Any]:
        """The nodes and outputs of the JSON form."""
        if define_graph is not None and not callable(define_graph):
            raise ArgumentError(f"'define_graph' must be a function, not {brief(define_graph)}. A path is filename=.")
        if self._structure is None:
            with self:
                outputs = (define_graph or self.define_graph)()
            self.set_outputs(*_as_outputs(outputs))
        elif define_graph is not None:
            raise StateError("the pipeline already has a graph. Leave out 'define_graph'.")
        assert self._structure is not None
        return self._structure

    def _next_outputs(self) -> tuple[TensorList, ...]:
        self._scheduled.take()
        try:
            return self._built().run()
        except StopIteration:
            self._scheduled.end()
            raise

    def _with(self, **settings: Any) -> "Pipeline":
        """A copy that is not built, in which the settings that are not None replace this pipeline's."""
        own = {key: getattr(self, key) for key in ("num_threads", "device_id", "py_num_workers", *_ASYNC_SETTINGS)}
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

    def _fed_calls(self) -> list[Call]:
        """The external sources that have no `source`."""
        return (
            [call for call in self._graph.calls if call.op == "external_source" and not call.feed]
            if self._graph
            else []
        )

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


def _as_outputs(result: Any) -> Sequence[Any]:
    """Of a function that defines a graph."""
    return result if isinstance(result, list | tuple) else [] if result is None else [result]


def _has_shards(structure: Mapping[str, Any]) -> bool:
    """Whether a reader divides its data set. A stored graph may be malformed, which `build` reports."""
    nodes = structure.get("nodes")
    for node in nodes if isinstance(nodes, list) else []:
        match node:
            case {"args": {"num_shards": int(count) | float(count)}} if count > 1:
                return True
    return False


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
    known = {*_SETTINGS, *_ASYNC_SETTINGS, *IGNORED_SETTINGS, "enable_conditionals"}
    known |= {*_SHADOWABLE_SETTINGS, "debug"} - set(parameters)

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
        pipeline.set_outputs(*_as_outputs(outputs))
        return pipeline

    # Inside `tf.function`, AutoGraph would rewrite the operators' functions. It leaves alone what has this mark.
    vars(create)["autograph_info__"] = None
    vars(create)["_is_pipeline_def"] = True
    return create
