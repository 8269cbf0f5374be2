"""DALI's older front end: an operation of a graph that gives the next batch each time it runs."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._client import Client
from feedline._core.order import RowIterator
from feedline._core.schema import brief, check_value, refuse_unknown
from feedline.errors import ArgumentError
from feedline.plugin.tf._batches import Batches, plan_batches
from feedline.plugin.tf._exit import gate
from feedline.plugin.tf._settings import open_pipeline, queue_depth
from feedline.plugin.tf._signature import Signature, as_shape

_LOADER_OPTIONS = ("rank", "world_size", "seed", "transport", "workers", "helper", "on_error", "max_bad_share")
_IGNORED = ("exec_dynamic", "enable_memory_stats")


class _Stream:
    """Endless full batches. A sparse output comes as its indices, its values and its dense shape."""

    def __init__(self, source: Any, options: Mapping[str, Any], shapes: Any, dtypes: Any, sparse: Any) -> None:
        count = len(source.outputs)
        if len(dtypes) != count or max(len(shapes), len(sparse)) > count:
            raise ArgumentError(
                f"the pipeline has {count} outputs, so give {count} dtypes, and as many shapes or fewer."
            )
        self.sparse = frozenset(position for position, flag in enumerate(sparse) if flag)
        batching = plan_batches(source, None, None, False, options.get("rank"), options.get("world_size"))
        # A shape without axes is DALI's way to give none. A sparse output is checked as the vector of its values.
        given = {position: shape for position, shape in enumerate(shapes) if shape and position not in self.sparse}
        self._signatures = [
            Signature([output._replace(shape=())], 1, None, None, dtype, position)
            if position in self.sparse
            else Signature([output], source.batch_size, batching.sizes, given.get(position), dtype, position)
            for position, (output, dtype) in enumerate(zip(source.outputs, dtypes, strict=True))
        ]
        self.specs = []
        for position, signature in enumerate(self._signatures):
            spec, axes = signature.element_spec, len(source.outputs[position].shape) + 1
            indices, extents = tf.TensorSpec((None, axes), tf.int64), tf.TensorSpec((axes,), tf.int64)
            self.specs += [indices, spec, extents] if position in self.sparse else [spec]
        order = RowIterator(batching.schedule, source.seed)
        self._batches = Batches(dataclasses.replace(batching, ragged=self.sparse), order)
        self._lock = threading.Lock()

    def take(self) -> list[np.ndarray]:
        with self._lock:
            arrays: list[np.ndarray] = []
            for position, (output, signature) in enumerate(zip(self._batches.peek(), self._signatures, strict=True)):
                arrays += _as_sparse(output) if position in self.sparse else [signature.element([output])]
            self._batches.advance()
            return arrays


def _as_sparse(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    indices = [np.argwhere(np.ones((1, *sample.shape), np.bool_)) for sample in samples]
    for row, each in enumerate(indices):
        each[:, 0] = row
    extents = np.array([(len(samples), *sample.shape) for sample in samples], np.int64).max(axis=0)
    return [np.concatenate(indices), np.concatenate([sample.ravel() for sample in samples]), extents]


# Eager code has no operation to keep the place in, so calls with the same arguments share one for good.
_eager_streams: dict[tuple[Any, str], _Stream] = {}


@tf.autograph.experimental.do_not_convert
def DALIIteratorWrapper(
    pipeline: Any = None,
    serialized_pipeline: bytes | str | None = None,
    sparse: Sequence[bool] = (),
    shapes: Sequence[Any] = (),
    dtypes: Sequence[Any] = (),
    batch_size: int = -1,
    prefetch_queue_depth: int | Mapping[str, int] | None = None,
    exec_dynamic: bool | None = None,
    *,
    service: str | Client | None = None,
    version: str | None = None,
    refresh: bool | None = None,
    num_threads: int | None = None,
    device_id: int | None = None,
    exec_separated: bool = False,
    cpu_prefetch_queue_depth: int | None = None,
    gpu_prefetch_queue_depth: int | None = None,
    name: str | None = None,
    **options: Any,
) -> list[Any]:
    """A tensor for each output, which holds the next batch each time the graph runs.

    Args:
        pipeline: As for a FeedlineDataset, like all that is not listed here.
        serialized_pipeline: In place of `pipeline`.
        sparse: Which outputs to give as a `tf.SparseTensor`. Their samples may differ in shape.
        shapes: One for each of the first outputs, with `()` for the inferred one.
        dtypes: One for each output.
        batch_size: The default is the first extent of the first shape, or else the pipeline's.
        name: The operation's.
        options: `rank`, `world_size`, `seed`, `transport`, `workers`, `helper`, `on_error` and `max_bad_share`.
    """
    refuse_unknown("argument", options, (*_LOADER_OPTIONS, *_IGNORED))
    pipeline = pipeline if serialized_pipeline is None else serialized_pipeline
    for argument, value in (("sparse", sparse), ("shapes", shapes), ("dtypes", dtypes)):
        if not isinstance(value, list | tuple):
            raise ArgumentError(f"'{argument}' must be a list with an item for each output, not {brief(value)}.")
    shapes = [as_shape(shape, f"output {position}") for position, shape in enumerate(shapes)]
    stated = shapes[0][0] if shapes and shapes[0] else None
    options = {key: value for key, value in options.items() if key in _LOADER_OPTIONS}
    options["batch_size"] = stated if batch_size == -1 else batch_size
    if isinstance(prefetch_queue_depth, Mapping):
        depth = queue_depth(True, None, prefetch_queue_depth.get("cpu_size"), prefetch_queue_depth.get("gpu_size"))
    else:
        both = prefetch_queue_depth or gpu_prefetch_queue_depth
        depth = queue_depth(exec_separated, both, cpu_prefetch_queue_depth, gpu_prefetch_queue_depth)
    flags = [check_value("sparse", flag, "bool") for flag in sparse]
    where = service, version, refresh, num_threads, device_id
    streams = _eager_streams if tf.executing_eagerly() else {}
    key = repr(pipeline) if isinstance(pipeline, Mapping) else pipeline, repr((where, options, shapes, dtypes, flags))
    if key not in streams:
        streams[key] = _Stream(open_pipeline(pipeline, *where, depth, options, {}), options, shapes, dtypes, flags)
    stream = streams[key]
    with tf.device("/cpu:0"):
        tensors = tf.numpy_function(lambda: gate.call(stream.take), [], [s.dtype for s in stream.specs], name=name)
    tensors = tf.nest.flatten(tensors)
    for tensor, spec in zip(tensors, stream.specs, strict=True):
        tensor.set_shape(spec.shape)
    placed = map(tf.identity, tensors)  # on the device in scope
    return [
        tf.SparseTensor(next(placed), next(placed), next(placed)) if position in stream.sparse else next(placed)
        for position in range(len(dtypes))
    ]


def DALIIterator() -> Callable[..., list[Any]]:
    """Returns `DALIIteratorWrapper`."""
    return DALIIteratorWrapper


def DALIRawIterator() -> Callable[..., list[Any]]:
    """The same for a serialized pipeline, which comes first, and then `shapes` and `dtypes`."""
    return _raw


def _raw(serialized_pipeline: bytes | str, shapes: Sequence[Any], dtypes: Sequence[Any], **options: Any) -> list[Any]:
    if any(options.get("sparse") or ()):
        raise ArgumentError("DALIRawIterator has no sparse outputs in Feedline. Use DALIIterator.")
    return DALIIteratorWrapper(serialized_pipeline=serialized_pipeline, shapes=shapes, dtypes=dtypes, **options)
