"""Pipelines: define one with `pipeline_def`, then register it with a service or run it in this process."""

import functools
import inspect
import json
import logging
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, overload

from feedline._arrays.tensor_list import TensorList
from feedline._core.json_formats import in_lowest_format
from feedline._core.schema import ArgSchema, check_value, refuse_unknown
from feedline._core.settings import check_batch_size, check_queue_depth, check_seed
from feedline._graph.conditionals.conversion import call_with_conditionals, do_not_convert
from feedline._graph.nodes import DataNode, Graph, add_node, as_node
from feedline._graph.serialized import load_pipeline_json
from feedline._in_process import InProcessRun
from feedline.errors import ArgumentError, StateError
from feedline.types import CPU_ONLY_DEVICE_ID

__all__ = ["DataNode", "Pipeline", "do_not_convert", "pipeline_def"]

log = logging.getLogger("feedline")

_SETTINGS = ("batch_size", "num_threads", "device_id", "seed", "prefetch_queue_depth", "py_num_workers", "output_names")
# With one of these off, DALI does all the work for a batch inside the `run` that returns it.
_ASYNC_SETTINGS = ("exec_async", "exec_pipelined")
# These tune DALI's executor and cannot change a result.
_IGNORED_SETTINGS = (
    "bytes_per_sample",
    "concurrency",
    "default_cuda_stream_priority",
    "enable_memory_stats",
    "exec_dynamic",
    "experimental_exec_dynamic",
    "max_streams",
    "py_callback_pickler",
    "py_start_method",
    "set_affinity",
    "stream_policy",
)
# A function that has a parameter of one of these names keeps it to itself.
_SHADOWABLE_SETTINGS = ("output_dtype", "output_ndim", "output_layout", "enable_checkpointing", "checkpoint")
_DECLARATIONS = {
    "dtype": ArgSchema("output_dtype", "dtype", ""),
    "ndim": ArgSchema("output_ndim", "int", "", minimum=0),
    "layout": ArgSchema("output_layout", "str", ""),
}
# Whatever else takes a seed takes one of this size.
_MAX_FRESH_SEED = 2**31 - 1


class _Entered(threading.local):
    def __init__(self) -> None:
        self.pipelines: list[Pipeline] = []


_entered = _Entered()


class Pipeline:
    """A graph of operators with its batch size and seed.

    Args:
        batch_size: Samples in a batch.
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
        enable_checkpointing: Has no effect, since a Loader can always give its `state_dict`.
        checkpoint: Refused, since DALI's checkpoints cannot be read.
        tuning: DALI's executor settings. With `exec_async=False` or `exec_pipelined=False`, as with a queue depth of 1,
            sources and Python functions are called only by the `run` that returns their batch. The rest have no effect.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        seed: int | None = None,
        *,
        prefetch_queue_depth: int | Mapping[str, int] | None = None,
        py_num_workers: int | None = None,
        output_names: Sequence[str] | None = None,
        output_dtype: Any = None,
        output_ndim: int | Sequence[int | None] | None = None,
        output_layout: str | Sequence[str | None] | None = None,
        enable_checkpointing: bool | None = None,
        checkpoint: None = None,
        **tuning: Any,
    ) -> None:
        refuse_unknown(
            "pipeline setting", tuning, _SETTINGS + _SHADOWABLE_SETTINGS + _ASYNC_SETTINGS + _IGNORED_SETTINGS
        )
        if checkpoint is not None:
            raise ArgumentError("DALI's checkpoints cannot be read. Resume with a Loader's load_state_dict.")
        self._declared = {"dtype": output_dtype, "ndim": output_ndim, "layout": output_layout}
        self.batch_size = self.max_batch_size = check_batch_size(batch_size)
        self.num_threads = None if num_threads is None else check_value("num_threads", num_threads, "int", minimum=1)
        self.py_num_workers = py_num_workers and check_value("py_num_workers", py_num_workers, "int", minimum=0)
        cpu_only = device_id in (None, CPU_ONLY_DEVICE_ID)
        self.device_id = None if cpu_only else check_value("device_id", device_id, "int", minimum=0)
        self.seed = seed
        self._chosen_seed: int | None = None  # in place of one that was not given
        self._depth = check_queue_depth(prefetch_queue_depth)
        self._async = {
            key: check_value(key, tuning[key], "bool") for key in _ASYNC_SETTINGS if tuning.get(key) is not None
        }
        self._names = None if output_names is None else check_value("output_names", output_names, "str", many=True)
        self._graph: Graph | None = None
        self._structure: dict[str, Any] | None = None
        self._run: InProcessRun | None = None

    @property
    def seed(self) -> int | None:
        """The seed of a run in this process. Give it to another pipeline to repeat this one.

        If none was given, it is None inside the function that defines the graph, since the graph decides.
        """
        if self._given_seed is not None or (self._structure is None and self in _entered.pipelines):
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

    def __enter__(self) -> Self:
        _entered.pipelines.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        """`with pipe:` is DALI's way to scope a graph. Nodes here belong to whichever pipeline outputs them."""
        _entered.pipelines.pop()

    def set_outputs(self, *outputs: Any) -> None:
        """Make these nodes the pipeline's outputs. A number or an array becomes a constant."""
        if self._run is not None:
            raise StateError("the pipeline is already built, so its outputs cannot change.")
        if not outputs:
            raise ArgumentError("the pipeline has no outputs. Return at least one operator's result.")
        nodes = [as_node(output, f"output {position}") for position, output in enumerate(outputs)]
        if self._names is not None and len(self._names) != len(outputs):
            raise ArgumentError(f"output_names has {len(self._names)} names for {len(outputs)} outputs.")
        self._graph = Graph(self._as_declared(nodes))
        self._structure = self._graph.to_json()

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as `PUT /v1/pipelines/{name}` takes it."""
        if self._structure is None:
            raise StateError("the pipeline has no outputs yet. Call set_outputs, or use @pipeline_def.")
        document = {
            "batch_size": self.batch_size,
            "seed": self._given_seed or 0,  # never a fresh one, or each registration would make a new version
            **({} if self._depth is None else {"prefetch_queue_depth": self._depth._asdict()}),
            **({} if self._names is None else {"output_names": self._names}),
            **self._structure,
        }
        return in_lowest_format(document)

    def serialize(self, *, filename: str | os.PathLike[str] | None = None) -> bytes:
        """Return the JSON form as bytes, and write it to `filename` if one is given."""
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

    def build(self) -> None:
        """Check the graph and list its data set, for a run in this process. `run` does this if needed."""
        self._built()

    def run(self, **inputs: Any) -> tuple[TensorList, ...]:
        """Return the next batch of each output. `inputs` are fed to the external sources of those names."""
        for name, data in inputs.items():
            self.feed_input(name, data)
        return self._built().run()

    def feed_input(self, data_node: DataNode | str, data: Any, layout: str | None = None) -> None:
        """Queue one batch for an external source, given as its node or its name. Without `no_copy` it is copied."""
        if isinstance(data_node, DataNode):
            if self._graph is None or data_node._call not in self._graph.calls:
                raise ArgumentError(f"{data_node!r} is not part of this pipeline.")
            data_node = self._graph.value_name(data_node._call)
        self._built().feed(data_node, data, layout)

    def reset(self) -> None:
        """Start the next epoch after an external source has raised StopIteration. Otherwise do nothing."""
        self._built().reset()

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

    def _as_declared(self, outputs: list[DataNode]) -> list[DataNode]:
        """The outputs, each behind a check of what was declared of it."""
        checks: list[dict[str, Any]] = [{} for _ in outputs]
        for key, given in self._declared.items():
            items = given if isinstance(given, list | tuple) else [given] * len(outputs)
            if len(items) != len(outputs):
                raise ArgumentError(f"output_{key} has {len(items)} items for {len(outputs)} outputs.")
            for check, item in zip(checks, map(_DECLARATIONS[key].check, items), strict=True):
                if item is not None:
                    check[key] = item
        return [
            add_node("check_output", [node], {"position": position, **check}) if check else node
            for position, (node, check) in enumerate(zip(outputs, checks, strict=True))
        ]

    def _with(self, **settings: Any) -> "Pipeline":
        """A copy that is not built, in which the settings that are not None replace this pipeline's."""
        own = {"num_threads": self.num_threads, "device_id": self.device_id, **self._async}
        own |= {"py_num_workers": self.py_num_workers}
        own |= {"seed": -1} if self._given_seed is None else {}
        given = {key: value for key, value in settings.items() if value is not None}
        other = Pipeline.deserialize(self.serialize(), **(own | given))
        other._graph = self._graph  # it holds the external sources' callbacks
        if other._given_seed is None and self._given_seed is None:
            other._chosen_seed = self.seed
        return other

    def _share(self) -> None:
        """Others compute parts of the same epochs, so a seed that was not given is 0. A run under way keeps its own."""
        if self._run is None:
            self._chosen_seed = 0

    def _built(self) -> InProcessRun:
        if self._run is None:
            graph = self._graph or Graph([])  # one that was loaded has no callbacks
            document = self.to_dict() | {"seed": self.seed}
            synchronous = not all(self._async.values())
            self._run = InProcessRun(
                document, graph, self.num_threads, self.device_id, synchronous, self.py_num_workers
            )
            if self._given_seed is None:
                log.info("the pipeline was given no seed, and runs with seed=%d", self.seed)
        return self._run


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
    known = {*_SETTINGS, *_ASYNC_SETTINGS, *_IGNORED_SETTINGS, "enable_conditionals"}
    known |= set(_SHADOWABLE_SETTINGS) - set(parameters)

    @functools.wraps(function)
    def create(*args: Any, **keywords: Any) -> Pipeline:
        overrides = {key: value for key, value in keywords.items() if key in known}
        own = {key: value for key, value in keywords.items() if key in parameters or key not in overrides}
        chosen = settings | overrides
        converts = chosen.pop("enable_conditionals", False)
        with Pipeline(**chosen) as pipeline:
            outputs = call_with_conditionals(function, *args, **own) if converts else function(*args, **own)
        pipeline.set_outputs(*(outputs if isinstance(outputs, list | tuple) else [] if outputs is None else [outputs]))
        return pipeline

    # Inside `tf.function`, AutoGraph would rewrite the operators' functions. It leaves alone what has this mark.
    vars(create)["autograph_info__"] = None
    return create
