"""From a front end's arguments to the source that it reads."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from feedline._client import _as_json
from feedline._core.schema import check_value
from feedline._core.settings import DEFAULT_DEPTH, MAX_QUEUE_DEPTH, QueueDepth
from feedline._definition import has_shards
from feedline._fetch.options import LoaderOptions
from feedline._service.ranks import resolve_ranks
from feedline.errors import ArgumentError
from feedline.pipeline import Pipeline
from feedline.plugin._origin import find_origin
from feedline.plugin.tf._inputs import Input
from feedline.plugin.tf._sources import Source, open_source


def open_pipeline(
    pipeline: Any,
    service: Any,
    version: str | None,
    refresh: bool | None,
    num_threads: int | None,
    device_id: int | None,
    depth: Mapping[str, int],
    options: Mapping[str, Any],
    inputs: Mapping[str, Input],
) -> Source:
    """`options` are a loader's."""
    checked = LoaderOptions(**options)
    if checked.on_error == "skip" and (service is None or inputs):
        raise ArgumentError(
            "only a service skips bad samples, and only those that it reads. Pass service=URL, or leave out 'on_error'."
        )
    if not isinstance(pipeline, str) or pipeline.lstrip().startswith("{"):
        settings = {key: options.get(key) for key in ("batch_size", "seed")}
        settings |= {"num_threads": num_threads, "device_id": device_id}
        pipeline = _own_pipeline(pipeline, settings, depth, service is not None, (checked.rank, checked.world_size))
    calls = pipeline._fed_calls() if isinstance(pipeline, Pipeline) else []
    fed_samples = {call.name for call in calls if call.is_fed_samples}
    return open_source(find_origin(pipeline, service, version, refresh), options, inputs, fed_samples)


def queue_depth(separated: bool, both: int | None, cpu: int | None, gpu: int | None) -> dict[str, int]:
    """The queue depths that are to replace the pipeline's."""
    given = {"prefetch_queue_depth": both, "cpu_prefetch_queue_depth": cpu, "gpu_prefetch_queue_depth": gpu}
    both, cpu, gpu = (
        None if value is None else check_value(name, value, "int", minimum=1, maximum=MAX_QUEUE_DEPTH)
        for name, value in given.items()
    )
    sizes = (cpu, gpu) if check_value("exec_separated", separated, "bool") else (both, both)
    return {key: size for key, size in zip(QueueDepth._fields, sizes, strict=True) if size is not None}


def _own_pipeline(
    pipeline: Any,
    settings: dict[str, Any],
    depth: Mapping[str, int],
    is_registered: bool,
    ranks: tuple[int | None, int | None],
) -> Pipeline:
    """A copy in which the settings that are not None replace the pipeline's."""
    if not isinstance(pipeline, Pipeline):
        size = {} if settings["batch_size"] is None else {"batch_size": settings["batch_size"]}
        pipeline = Pipeline.deserialize(_as_json(pipeline), **size)
    if depth:
        stored = pipeline.to_dict().get("prefetch_queue_depth", DEFAULT_DEPTH._asdict())
        settings = settings | {"prefetch_queue_depth": {**stored, **depth}}
    own = pipeline._with(**settings)
    if is_registered or _is_divided(own, *ranks):
        pipeline._share()
        own._share()
    return own


def _is_divided(pipeline: Pipeline, rank: int | None, world_size: int | None) -> bool:
    """Whether other processes read parts of this dataset's epochs: as ranks, or by tf.distribute's auto-sharding."""
    if in_a_cluster():
        return True
    # Ranks divide neither a reader's shard nor an external source.
    calls = pipeline._graph.calls if pipeline._graph else []
    if has_shards(pipeline.to_dict()) or any(call.op == "external_source" for call in calls):
        return False
    return resolve_ranks(rank, world_size, 1)[1] > 1


def in_a_cluster() -> bool:
    jobs = {tf.DeviceSpec.from_string(device.name).job for device in tf.config.list_logical_devices()}
    return bool(jobs - {None, "localhost"})
