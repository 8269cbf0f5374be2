"""What a pipeline is before it runs: its settings, its seed, its graph and their JSON form."""

import functools
import json
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from feedline._core.json_formats import in_lowest_format
from feedline._core.run_checkpoint import RunCheckpoint
from feedline._core.schema import ENUMS, brief, check_value, refuse_unknown
from feedline._core.settings import DEFAULT_DEPTH, check_batch_size, check_queue_depth, check_seed
from feedline._graph.declared_outputs import DeclaredOutputs
from feedline._graph.nodes import Call, Graph, as_node, made_readers
from feedline._graph.serialized import load_pipeline_json
from feedline._porting.executor import IGNORED_SETTINGS, DaliExecutor
from feedline.errors import ArgumentError, StateError
from feedline.types import CPU_ONLY_DEVICE_ID, DALIDataType

SETTINGS = ("batch_size", "num_threads", "device_id", "seed", "prefetch_queue_depth", "py_num_workers", "output_names")
# With one of these off, DALI does all the work for a batch inside the `run` that returns it.
ASYNC_SETTINGS = ("exec_async", "exec_pipelined")
# A function that has a parameter of one of these names keeps it to itself.
SHADOWABLE_SETTINGS = ("output_dtype", "output_ndim", "output_layout", "enable_checkpointing", "checkpoint")
# Whatever else takes a seed takes one of this size.
_MAX_FRESH_SEED = 2**31 - 1


class _Entered(threading.local):
    def __init__(self) -> None:
        self.pipelines: list[Definition] = []


_entered = _Entered()


class Definition(DaliExecutor):
    """The base of Pipeline, which describes the settings."""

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
            "pipeline setting", tuning, (*SETTINGS, *SHADOWABLE_SETTINGS, *ASYNC_SETTINGS, *IGNORED_SETTINGS)
        )
        vars(self).update(IGNORED_SETTINGS, **tuning)
        self.bytes_per_sample, self.set_affinity, self.max_streams = bytes_per_sample, set_affinity, max_streams
        self.default_cuda_stream_priority = default_cuda_stream_priority
        self._enable_checkpointing = bool(enable_checkpointing)
        self._resumed = None if checkpoint is None else RunCheckpoint.from_bytes(checkpoint)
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
        self._names = None if output_names is None else check_value("output_names", output_names, "str", many=True)
        self._graph: Graph | None = None
        self._structure: dict[str, Any] | None = None

    @property
    def seed(self) -> int | None:
        """The seed of a run in this process. Give it to another pipeline to repeat this one.

        If none was given, it is None inside the function that defines the graph, since the graph decides. In a
        subclass with `define_graph`, it is None until that has been called.
        """
        if self._resumed:
            return self._resumed.seed
        is_coming = self in _entered.pipelines or type(self).define_graph is not Definition.define_graph
        if self._given_seed is not None or (self._structure is None and is_coming):
            return self._given_seed
        if has_shards(self._structure or {}):
            return 0
        if self._chosen_seed is None:
            self._chosen_seed = 1 + secrets.randbelow(_MAX_FRESH_SEED)
        return self._chosen_seed

    @seed.setter
    def seed(self, value: int | None) -> None:
        checked = check_seed(value)
        self._given_seed = None if value in (None, -1) else checked

    @staticmethod
    def current() -> Any:
        """The pipeline that this thread is defining, in a `pipeline_def` function or under `with pipe:`."""
        return _entered.pipelines[-1] if _entered.pipelines else None

    @staticmethod
    def push_current(pipeline: "Definition") -> Any:
        """Make it the current one until `pop_current`, and return the one that was."""
        previous = Definition.current()
        _entered.pipelines.append(pipeline)
        made_readers.set(pipeline._made_readers)
        return previous

    @staticmethod
    def pop_current() -> None:
        if not _entered.pipelines:
            raise StateError("no pipeline is current. Call push_current first.")
        _entered.pipelines.pop()
        made_readers.set(_entered.pipelines[-1]._made_readers if _entered.pipelines else None)

    def __enter__(self) -> Self:
        self.push_current(self)
        return self

    def __exit__(self, *_: object) -> None:
        """`with pipe:` is DALI's way to scope a graph. Nodes here belong to whichever pipeline outputs them."""
        self.pop_current()

    def define_graph(self) -> Any:
        """For a subclass: return the outputs. It is called once, when the graph is first needed."""
        raise StateError("the pipeline has no graph. Use @pipeline_def, call set_outputs, or override define_graph.")

    def set_outputs(self, *outputs: Any) -> None:
        if not outputs:
            raise ArgumentError("the pipeline has no outputs. Return at least one operator's result.")
        nodes = [as_node(output, f"output {position}") for position, output in enumerate(outputs)]
        if self._names is not None and len(self._names) != len(outputs):
            raise ArgumentError(f"output_names has {len(self._names)} names for {len(outputs)} outputs.")
        self._graph = Graph(self._declared.checked(nodes))
        self._structure = self._graph.to_json()
        for warning in self._graph.lost_choices(self._made_readers):
            warnings.warn(warning, stacklevel=3)
        self._made_readers.clear()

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
        stored = {key: document.pop(key) for key in SETTINGS if key in document}
        if settings.get("seed") is None:
            settings.pop("seed", None)
        pipeline = cls(**(stored | settings))
        pipeline._structure = document
        return pipeline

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

    @functools.cached_property
    def _made_readers(self) -> list[Call]:
        return []

    def _defined(self, define_graph: Callable[[], Any] | None = None) -> dict[str, Any]:
        """The nodes and outputs of the JSON form."""
        if define_graph is not None and not callable(define_graph):
            raise ArgumentError(f"'define_graph' must be a function, not {brief(define_graph)}. A path is filename=.")
        if self._structure is None:
            with self:
                outputs = (define_graph or self.define_graph)()
            self.set_outputs(*as_outputs(outputs))
        elif define_graph is not None:
            raise StateError("the pipeline already has a graph. Leave out 'define_graph'.")
        assert self._structure is not None
        return self._structure

    def _fed_calls(self) -> list[Call]:
        """The external sources that have no `source`."""
        return (
            [call for call in self._graph.calls if call.op == "external_source" and not call.feed]
            if self._graph
            else []
        )


def as_outputs(result: Any) -> Sequence[Any]:
    """Of a function that defines a graph."""
    return result if isinstance(result, list | tuple) else [] if result is None else [result]


def has_shards(structure: Mapping[str, Any]) -> bool:
    """Whether a reader divides its data set. A stored graph may be malformed, which `build` reports."""
    nodes = structure.get("nodes")
    for node in nodes if isinstance(nodes, list) else []:
        match node:
            case {"args": {"num_shards": int(count) | float(count)}} if count > 1:
                return True
    return False
