"""Matches `input_datasets` with a pipeline's external sources, and makes one dataset of their batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from feedline._core.schema import ENUMS, brief, check_value
from feedline.errors import ArgumentError


@dataclass
class Input:
    """A dataset for an external source, with what its elements mean.

    Args:
        dataset: Each of its elements is one tensor.
        layout: The names of a sample's axes. The default is the external source's.
        batch: Whether an element is a whole batch, and not one sample. With None, the external source's `batch` says.
    """

    dataset: tf.data.Dataset
    _: KW_ONLY
    layout: str | None = None
    batch: bool | None = False


class Placeholder(NamedTuple):
    """An external source that has no `source`."""

    name: str | None
    label: str
    layout: str | None
    is_fed_samples: bool = False


def check_inputs(given: Any) -> dict[str, Input]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise ArgumentError(f"'input_datasets' must map external sources' names to datasets, and is {brief(given)}.")
    inputs = {name: each if isinstance(each, Input) else Input(each) for name, each in (given or {}).items()}
    for name, each in inputs.items():
        label = f"input_datasets[{name!r}]"
        if not isinstance(each.dataset, tf.data.Dataset):
            raise ArgumentError(f"{label} must be a tf.data.Dataset or an Input of one, not {brief(each.dataset)}.")
        spec = each.dataset.element_spec
        if not isinstance(spec, tf.TensorSpec) or spec.dtype.name not in ENUMS["dtype"]:
            raise ArgumentError(
                f"{label} must give one dense tensor of numbers at a time, not {brief(spec)}. Use map to pick one, "
                "and tf.io.decode_raw(text, tf.uint8) for a string."
            )
        for argument, value, kind in (("layout", each.layout, "str"), ("batch", each.batch, "bool")):
            if value is not None:
                check_value(f"{label}.{argument}", value, kind)
    return inputs


class Inputs:
    """`layouts` has those that the external sources do not declare themselves."""

    def __init__(self, given: Mapping[str, Input], placeholders: Sequence[Placeholder]) -> None:
        names = [each.name for each in placeholders if each.name]
        for key in given.keys() - names:
            raise ArgumentError(
                f"input_datasets has {key!r}, but the external sources that have a name and no 'source' are {names}."
            )
        self._given = given
        self._are_samples: dict[str, bool] = {}
        self.layouts: dict[str, str] = {}
        for name, label, layout, is_fed_samples in placeholders:
            if name is None or name not in given:
                raise ArgumentError(
                    f"{label}: a dataset cannot call feed_input. Give it a 'source' and pass the Pipeline, or give it "
                    "a dataset under its 'name' in input_datasets."
                )
            each = given[name]
            self._are_samples[name] = is_fed_samples if each.batch is None else not each.batch
            if each.layout and layout and each.layout != layout:
                raise ArgumentError(f"{label} declares the layout {layout!r}, and its Input {each.layout!r}.")
            if each.layout and not layout:
                self.layouts[name] = each.layout

    def __bool__(self) -> bool:
        return bool(self._given)

    def batches(self, batch_size: int) -> tf.data.Dataset:
        """For `unpack`. It ends with the first input that cannot fill a batch."""
        parts = []
        for name, are_samples in self._are_samples.items():
            dataset = _on_the_host(self._given[name].dataset)
            if self._vary_in_shape(name):
                flat = dataset.map(lambda sample: (tf.reshape(sample, [-1]), tf.shape(sample, tf.int64)))
                dataset = flat.ragged_batch(batch_size, drop_remainder=True).map(_without_ragged)
            elif are_samples:
                dataset = dataset.batch(batch_size, drop_remainder=True)
            parts.append(dataset)
        return tf.data.Dataset.zip(tuple(parts))

    def unpack(self, arrays: Iterator[np.ndarray]) -> dict[str, Any]:
        """Each input's samples, from the tensors of an element of `batches`."""
        fed: dict[str, Any] = {}
        for name in self._are_samples:
            fed[name] = values = next(arrays)
            if self._vary_in_shape(name):
                samples = np.split(values, next(arrays)[1:-1])
                fed[name] = list(map(np.reshape, samples, np.split(next(arrays), next(arrays)[1:-1])))
        return fed

    def _vary_in_shape(self, name: str) -> bool:
        return self._are_samples[name] and not self._given[name].dataset.element_spec.shape.is_fully_defined()


def _without_ragged(values: Any, shapes: Any) -> tuple[Any, ...]:
    """Each as one vector, and the places at which its samples start. Extents that TensorFlow knows come dense."""
    both = [
        each if isinstance(each, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(each) for each in (values, shapes)
    ]
    return tuple(tensor for each in both for tensor in (each.values, each.row_splits))


def _on_the_host(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A program for DALI copies its inputs to the dataset's device."""
    device = tf.DeviceSpec.from_string(tf.data.experimental.to_variant(dataset).device)
    if ((device.device_type or "CPU").upper(), device.device_index or 0) == ("CPU", 0):
        return dataset
    return dataset.apply(tf.data.experimental.copy_to_device("/cpu:0", device.to_string()))
