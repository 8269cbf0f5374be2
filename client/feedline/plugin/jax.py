"""DALI's JAX iterator, over pipelines in this process or on a service. docs/guides/jax.md has the details."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from feedline._client import Client
from feedline._core.schema import brief
from feedline._core.settings import check_batch_size
from feedline._porting.modules import other_names
from feedline.errors import ArgumentError
from feedline.pipeline import pipeline_def
from feedline.plugin._jax_layout import RowParts, stack
from feedline.plugin.base_iterator import BaseIterator, EpochOptions, LastBatchPolicy, Pipelines, as_pipelines, one_each

__all__ = ["DALIGenericIterator", "FeedlineGenericIterator", "LastBatchPolicy", "data_iterator"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)


class FeedlineGenericIterator(BaseIterator[dict[str, jax.Array]]):
    """Yields, at each step, a dictionary of JAX arrays.

    Args:
        pipelines: A Pipeline, the name of one that is registered with `service`, or a list of them.
        output_map: A key for each output.
        size: The samples in an epoch, over all the pipelines. With neither this nor `reader_name`, a Pipeline's
            epoch lasts until an external source ends.
        reader_name: The `name` of the reader whose shard makes an epoch.
        auto_reset: Whether to go on to the next epoch by itself. A `for` does so anyway.
        last_batch_padded: With `size`: whether the data is padded to whole batches, or runs on into the next epoch.
        last_batch_policy: What becomes of a last batch that is not full. PARTIAL is only for one plain pipeline.
        prepare_first_batch: Get the first batch now, which also starts prefetching.
        sharding: Join the pipelines' batches along the batch axis, into arrays with this sharding.
            Without it, those of several pipelines are stacked along a new first axis.
        pmap_compatible: Add that axis for a single pipeline too.
        devices: A device for each pipeline. The default is the one that its `device_id` numbers, or JAX's default.
        service: A URL or a Client to read from. By default the pipelines run in this process.
        options: For a service: `checkpoints` for registered names, `refresh` of `Client.register`, and `rank`,
            `world_size`, `version`, `batch_size`, `seed`, `transport`, `zero_copy`, `workers`, `helper` and `timeout`
            of `Client.loader`.
    """

    _framework = "jax"

    def __init__(
        self,
        pipelines: Pipelines,
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: str | bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        sharding: Any = None,
        pmap_compatible: bool | None = None,
        *,
        devices: Sequence[Any] | None = None,
        service: str | Client | None = None,
        **options: Any,
    ) -> None:
        items = as_pipelines(pipelines)
        self._targets = _check_devices(devices, sharding)
        if self._targets is not None and len(self._targets) != len(items):
            raise ArgumentError(
                f"there are {len(self._targets)} devices for {len(items)} pipelines. Pass one for each."
            )
        self._parts = None if sharding is None else RowParts(sharding)
        if self._parts:
            self._targets = self._parts.first_devices(len(items))
            if service and len(items) == 1 and isinstance(items[0], str) and jax.process_count() > 1:
                options = self._parts.ranks() | options
        self._stacks = len(items) > 1 or bool(pmap_compatible)
        if last_batch_policy is LastBatchPolicy.PARTIAL and (self._parts or self._stacks):
            raise ArgumentError("a PARTIAL batch cannot be spread evenly over devices. Use FILL or DROP.")
        epochs = EpochOptions(size, reader_name, auto_reset, last_batch_padded, last_batch_policy, prepare_first_batch)
        super().__init__(items, output_map, epochs, service, options)

    def _devices(self, position: int, device_id: int | None, hints: Sequence[bool]) -> list[Any]:
        if self._targets:
            return [self._targets[position]] * len(hints)
        local = jax.local_devices()
        return [local[device_id] if device_id is not None and device_id < len(local) else None] * len(hints)

    def _assemble(self, batches: list[list[Any]]) -> dict[str, jax.Array]:
        outputs = zip(self.output_map, zip(*batches, strict=True), strict=True)
        if self._parts:
            return {name: self._parts.join(name, pieces) for name, pieces in outputs}
        return {name: stack(name, pieces) if self._stacks else pieces[0] for name, pieces in outputs}


DALIGenericIterator = FeedlineGenericIterator


def data_iterator(
    pipeline_fn: Callable[..., Any] | None = None,
    output_map: Sequence[str] = (),
    size: int = -1,
    reader_name: str | None = None,
    auto_reset: str | bool | None = False,
    last_batch_padded: bool = False,
    last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
    prepare_first_batch: bool = True,
    sharding: Any = None,
    devices: Sequence[Any] | None = None,
    pmap_compatible: bool | None = None,
    *,
    service: str | Client | None = None,
    **options: Any,
) -> Any:
    """Turn a function that returns operators' results into one that returns a FeedlineGenericIterator.

    The new function takes the old one's arguments and a Pipeline's settings. With `sharding` or `devices` its
    `batch_size` is the total, and the old one is called for each part of a batch with `shard_id` and `num_shards`.
    The arguments here are the iterator's; `devices` also makes `pmap_compatible` the default. To resume, give the
    new function `checkpoints`, from an iterator's `checkpoints()`.
    """
    arguments = {key: value for key, value in locals().items() if key not in ("pipeline_fn", "options")}
    devices = arguments["devices"] = _check_devices(devices, sharding)
    if pmap_compatible is None:
        arguments["pmap_compatible"] = devices is not None

    def decorate(function: Callable[..., Any]) -> Callable[..., FeedlineGenericIterator]:
        @functools.wraps(function)
        def create(*args: Any, checkpoints: Any = None, **keywords: Any) -> FeedlineGenericIterator:
            calls = [keywords]
            if sharding is not None or devices is not None:
                calls = _calls_for_shards(function, keywords, sharding, devices)
            if checkpoints is not None:
                calls = [
                    call | {"checkpoint": one} for call, one in zip(calls, one_each(checkpoints, calls), strict=True)
                ]
            pipelines = [pipeline_def(function)(*args, **call) for call in calls]
            if calls[0].get("num_shards", 1) != 1:
                for pipeline in pipelines:
                    pipeline._share()
            return FeedlineGenericIterator(pipelines, **arguments, **options)

        return create

    return decorate if pipeline_fn is None else decorate(pipeline_fn)


def _calls_for_shards(
    function: Callable[..., Any], keywords: dict[str, Any], sharding: Any, devices: Sequence[Any] | None
) -> list[dict[str, Any]]:
    if devices is None:
        parts = RowParts(sharding)
        count, local = parts.count, {shard: holders[0] for shard, holders in parts.local.items()}
    elif jax.process_count() > 1:
        raise ArgumentError("with 'devices', every process would read the same samples. Pass 'sharding' instead.")
    else:
        count, local = len(devices), dict(enumerate(devices))
    try:
        inspect.signature(function).bind_partial(shard_id=0, num_shards=count)
    except TypeError:
        raise ArgumentError(
            "with 'sharding' or 'devices', the function must take shard_id and num_shards and give them to its reader."
        ) from None
    total = check_batch_size(keywords.get("batch_size"))
    if total % count:
        raise ArgumentError(
            f"'batch_size' is {total}, and must be a multiple of the {count} parts that it is cut into."
        )
    shared = keywords | {"batch_size": total // count, "num_shards": count}
    return [shared | {"shard_id": shard, "device_id": device.local_hardware_id} for shard, device in local.items()]


def _check_devices(devices: Any, sharding: Any) -> list[Any] | None:
    if devices is None:
        return None
    if sharding is not None:
        raise ArgumentError("'sharding' already names the devices. Leave out 'devices'.")
    items = list(devices) if isinstance(devices, Sequence) else []
    if not items or not all(isinstance(item, jax.Device) for item in items):
        raise ArgumentError(f"'devices' must be a list of JAX devices, not {brief(devices)}.")
    return items
