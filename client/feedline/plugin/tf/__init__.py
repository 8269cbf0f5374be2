"""Pipelines in TensorFlow. docs/guides/tensorflow.md has the details."""

import tensorflow as tf

from feedline.pipeline import Pipeline
from feedline.plugin.tf import experimental
from feedline.plugin.tf._dataset import DALIDataset, FeedlineDataset
from feedline.plugin.tf._operation import DALIIterator, DALIIteratorWrapper, DALIRawIterator

__all__ = [
    "DALIDataset",
    "DALIIterator",
    "DALIIteratorWrapper",
    "DALIRawIterator",
    "FeedlineDataset",
    "dataset_compatible_tensorflow",
    "dataset_distributed_compatible_tensorflow",
    "dataset_inputs_compatible_tensorflow",
    "dataset_options",
    "experimental",
    "serialize_pipeline",
]


def dataset_options() -> tf.data.Options:
    """Options that turn off tf.data's tuning and default rewrites. Feedline's datasets do not need them."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return options


def serialize_pipeline(pipeline: Pipeline) -> bytes:
    """The same as `pipeline.serialize()`."""
    return pipeline.serialize()


def dataset_compatible_tensorflow() -> bool:
    """True: every TensorFlow for the Python that Feedline needs is new enough."""
    return True


dataset_inputs_compatible_tensorflow = dataset_distributed_compatible_tensorflow = dataset_compatible_tensorflow
