"""Feedline: DALI-style data preprocessing as a network service.

Define a pipeline with `pipeline_def` and `fn`, register it through `connect`, and train from a `Loader`.
A `Runner` applies one to samples that you send.
Modules whose names start with an underscore are private.
"""

import sys
from typing import TYPE_CHECKING

from feedline import backend, custom, errors, fn, math, ops, tensors, tfrecord, types
from feedline._arrays.batch import Batch
from feedline._client import Client, connect
from feedline._core.version import __version__ as __version__
from feedline._fetch.bad_samples import BadSample
from feedline._graph.indexing import newaxis
from feedline._loader.loader import Loader
from feedline._porting.modules import Importer, other_names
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
from feedline.pipeline import DataNode, OperatorConcurrency, Pipeline, StreamPolicy, pipeline_def
from feedline.tensors import Tensor, TensorList

sys.meta_path.append(Importer())
if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)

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
    "OperatorConcurrency",
    "Pipeline",
    "Runner",
    "StateError",
    "StreamPolicy",
    "Tensor",
    "TensorList",
    "TransportError",
    "UnavailableError",
    "backend",
    "connect",
    "custom",
    "errors",
    "fn",
    "math",
    "newaxis",
    "ops",
    "pipeline_def",
    "tensors",
    "tfrecord",
    "types",
]
