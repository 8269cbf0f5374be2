"""A pipeline as a `tf.data.Dataset`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

from feedline._client import Client
from feedline._core.schema import brief, check_value
from feedline._service.checkpoint import check_counter
from feedline.errors import ArgumentError, DeviceError
from feedline.pipeline import Pipeline
from feedline.plugin.tf._batches import Batching, plan_batches
from feedline.plugin.tf._inputs import Input, check_inputs
from feedline.plugin.tf._iterators import Iterators
from feedline.plugin.tf._settings import open_pipeline, queue_depth
from feedline.plugin.tf._signature import Signature
from feedline.plugin.tf._sources import Output


class FeedlineDataset(tf.data.Dataset):
    """A pipeline's batches, from a service or from this process. It is endless unless `epochs` is given.

    Each iterator starts at the beginning of an epoch that no earlier iterator has read. `tf.train.Checkpoint` saves
    and restores its place.

    Args:
        pipeline: A Pipeline, its serialized form or, with `service`, a registered name.
        output_dtypes: Each output's dtype, in the structure that elements are to have. Inferred if left out.
        output_shapes: Each output's shape, the batch's axis included; None for any extent. Inferred if left out.
        fail_on_device_mismatch: Inside `tf.device` of a device that does not exist, raise rather than use the host.
        input_datasets: For each external source that has no `source`, by its name, a dataset of samples or an `Input`.
        service: A control plane's URL, or a Client. Without it the pipeline runs in this process.
        epochs: How many epochs an iterator gives before it ends.
        last_batch: An epoch's short last batch is completed from the next epoch with "fill", stays short with
            "partial", gets masked rows with "pad", or is left out with "drop". The default is "fill", or
            "partial" with `epochs`, or "pad" if the reader has `pad_last_batch`.
        with_mask: Add a last output, "mask", that is False for padding and for a stand-in.
        input_context: What `distribute_datasets_from_function` passes. Each input pipeline then has its own shard.
        rank: This trainer's number, in place of `input_context`. The default is a loader's.
        world_size: How many trainers share each epoch; likewise.
        batch_size: For this rank. The default is the pipeline's.
        seed: The default is the pipeline's. If that has none: a fresh one, or 0 with `service` or several ranks.
        version: Of a registered name. The default is a loader's, and the dataset stays on it.
        refresh: False keeps the stored listing of an unnamed pipeline, which is otherwise listed again.
        transport: As for a loader.
        workers: The most to read from at once; likewise.
        helper: Whether to receive in a helper process; likewise.
        on_error: "raise" or, with `service`, "skip"; likewise.
        max_bad_share: When skipping gives up; likewise.
        num_threads: For an in-process run. The default is the pipeline's.
        device_id: The GPU of an in-process run; likewise.
        exec_separated: Use the two queue depths below rather than `prefetch_queue_depth`.
        exec_dynamic: Tunes DALI, and has no effect.
        prefetch_queue_depth: Batches to prepare ahead. The default is the pipeline's.
        cpu_prefetch_queue_depth: Batches to read and plan ahead; likewise.
        gpu_prefetch_queue_depth: Batches in the kernels, and on TensorFlow's GPU; likewise.
        dtypes: Another name for `output_dtypes`.
        shapes: Another name for `output_shapes`.

    Attributes:
        classes: The class names in label order, if the data set names its classes.
        steps_per_epoch: The batches that one epoch takes, or None if no reader decides that.
    """

    _wraps_single_dtype = _ends_with_its_sources = False

    def __init__(
        self,
        pipeline: Pipeline | Mapping[str, Any] | bytes | str,
        output_dtypes: Any = None,
        output_shapes: Any = None,
        fail_on_device_mismatch: bool = True,
        *,
        input_datasets: Mapping[str, tf.data.Dataset | Input] | None = None,
        service: str | Client | None = None,
        epochs: int | None = None,
        last_batch: str | None = None,
        with_mask: bool = False,
        input_context: "tf.distribute.InputContext | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        version: str | None = None,
        refresh: bool | None = None,
        transport: str = "auto",
        workers: int | None = None,
        helper: bool | None = None,
        on_error: str = "raise",
        max_bad_share: float | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        exec_separated: bool = False,
        exec_dynamic: bool | None = None,
        prefetch_queue_depth: int | None = None,
        cpu_prefetch_queue_depth: int | None = None,
        gpu_prefetch_queue_depth: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
    ) -> None:
        output_dtypes = _either("dtypes", output_dtypes, dtypes)
        output_shapes = _either("shapes", output_shapes, shapes)
        if self._wraps_single_dtype and not isinstance(output_dtypes, tuple | list | Mapping | None):
            output_dtypes, output_shapes = (output_dtypes,), (output_shapes,)
        epochs = None if epochs is None else check_value("epochs", epochs, "int", minimum=1, maximum=2**31)
        with_mask = check_value("with_mask", with_mask, "bool")
        rank, world_size = _ranks(input_context, rank, world_size)
        device = _scoped_device(check_value("fail_on_device_mismatch", fail_on_device_mismatch, "bool"))
        depth = queue_depth(exec_separated, prefetch_queue_depth, cpu_prefetch_queue_depth, gpu_prefetch_queue_depth)
        options: dict[str, Any] = {"rank": rank, "world_size": world_size, "batch_size": batch_size, "seed": seed}
        options |= {"transport": transport, "workers": workers, "helper": helper}
        options |= {"on_error": on_error, "max_bad_share": max_bad_share}
        inputs = check_inputs(input_datasets)
        if inputs and epochs is not None:
            raise ArgumentError("the dataset ends when one of its input_datasets does. Leave out 'epochs'.")
        source = open_pipeline(pipeline, service, version, refresh, num_threads, device_id, depth, options, inputs)
        if epochs is None and (inputs or (source.external and self._ends_with_its_sources)):
            epochs = 1
        elif epochs is None and source.reads_a_source and self._ends_with_its_sources:
            epochs, last_batch = 1, last_batch or "drop"

        batching = plan_batches(source, epochs, last_batch, with_mask, rank, world_size)
        outputs = source.outputs + [Output("mask", np.dtype(np.bool_), ())] * with_mask
        signature = Signature(outputs, source.batch_size, batching.sizes, output_shapes, output_dtypes)
        self.classes = source.classes
        self.steps_per_epoch = batching.schedule.steps()
        # Nothing that TensorFlow calls may refer to `self`, or the cycle would delay the closing of loaders.
        iterators = Iterators(batching, signature, epochs)
        self._tickets = iterators.tickets
        with tf.device("/cpu:0"):
            dataset = iterators.dataset()
            if epochs is None or self.steps_per_epoch is not None:
                count = tf.data.INFINITE_CARDINALITY if epochs is None else epochs * (self.steps_per_epoch or 0)
                dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
            self._on_host = dataset = dataset.with_options(_sharding_options(batching))
        if device:
            dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, depth.get("gpu_size", 2)))
            dataset = dataset.with_options(_sharding_options(batching))
        self._whole = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    @property
    def element_spec(self) -> Any:
        return self._whole.element_spec

    @property
    def seed(self) -> int:
        """The one in use. Pass it again, with `set_epoch`, to resume in the same order."""
        return self._tickets.seed

    def cardinality(self) -> Any:
        return self._on_host.cardinality()  # the copy to a device forgets it

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch at which the next iterator starts."""
        self._tickets.set_epoch(check_counter("epoch", epoch))

    def _inputs(self) -> list[Any]:
        return [self._whole]


class DALIDataset(FeedlineDataset):
    """A FeedlineDataset in which, as in DALI, a single dtype for `output_dtypes` stands for a tuple of one."""

    _wraps_single_dtype = True


class DALIDatasetWithInputs(DALIDataset):
    """A DALIDataset that, as in DALI, by default ends when one of its external sources does."""

    _ends_with_its_sources = True


def _either(name: str, value: Any, by_short_name: Any) -> Any:
    if value is not None and by_short_name is not None:
        raise ArgumentError(f"'output_{name}' and '{name}' are two names for one argument. Pass one of them.")
    return by_short_name if value is None else value


def _ranks(context: Any, rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    if context is None:
        return rank, world_size
    if not isinstance(context, tf.distribute.InputContext):
        raise ArgumentError(f"'input_context' must be a tf.distribute.InputContext, not {brief(context)}.")
    if rank is not None or world_size is not None:
        raise ArgumentError("'input_context' already says which shard this is. Leave out rank and world_size.")
    return context.input_pipeline_id, context.num_input_pipelines


def _scoped_device(must_exist: bool) -> str | None:
    """The device of the enclosing `tf.device`, unless that is the host."""
    # No public call gives the eager scope: where an op lands is TensorFlow's choice when there is none.
    if tf.executing_eagerly():
        name = eager_context.context().device_name
    else:
        name = (probe := tf.no_op()).device
        probe._set_device("")  # a session places every op of its graph, and the device may not exist
    spec = tf.DeviceSpec.from_string(name)
    kind, index = (spec.device_type or "CPU").upper(), spec.device_index or 0
    if (kind, index) == ("CPU", 0):
        return None
    found = [device.name for device in tf.config.list_logical_devices()]
    if any(device.endswith(f"/device:{kind}:{index}") for device in found):
        return spec.replace(device_index=index).to_string()
    if must_exist:
        raise DeviceError(
            f"the dataset is made for {kind}:{index}, but TensorFlow has only {', '.join(found)}. "
            "Make it outside tf.device, or pass fail_on_device_mismatch=False to keep its batches on the host."
        )
    return None


def _sharding_options(batching: Batching) -> Any:
    """tf.distribute may share out the batches of a whole data set, but must not divide a shard again."""
    schedule, policies, options = batching.schedule, tf.data.experimental.AutoShardPolicy, tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policies.OFF if schedule.is_divided else policies.DATA
    return options
