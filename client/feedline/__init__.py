"""Feedline: DALI-style data preprocessing as a network service.

Define a pipeline with `pipeline_def` and `fn`, register it through `connect`, and train from a `Loader`.
A `Runner` applies one to samples that you send.
Modules whose names start with an underscore are private.
"""

from feedline import custom, errors, fn, math, tfrecord, types
from feedline._arrays.batch import Batch
from feedline._arrays.tensor_list import TensorList
from feedline._client import Client, connect
from feedline._core.version import __version__ as __version__
from feedline._fetch.bad_samples import BadSample
from feedline._graph.indexing import newaxis
from feedline._loader.loader import Loader
from feedline._runner.runner import Runner
from feedline.errors import (
    AccessError,
    ArgumentError,
    DataError,
    DeviceError,
    FeedlineError,
    LimitError,
    NotFoundError,
    StateError,
    TransportError,
    UnavailableError,
)
from feedline.pipeline import DataNode, Pipeline, pipeline_def

__all__ = [
    "AccessError",
    "ArgumentError",
    "BadSample",
    "Batch",
    "Client",
    "DataError",
    "DataNode",
    "DeviceError",
    "FeedlineError",
    "LimitError",
    "Loader",
    "NotFoundError",
    "Pipeline",
    "Runner",
    "StateError",
    "TensorList",
    "TransportError",
    "UnavailableError",
    "connect",
    "custom",
    "errors",
    "fn",
    "math",
    "newaxis",
    "pipeline_def",
    "tfrecord",
    "types",
]
