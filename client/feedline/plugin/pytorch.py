"""PyTorch's DataLoader on a service, and DALI's PyTorch iterators over pipelines in this process or on a service.

docs/guides/dataloader.md and docs/guides/pytorch.md have the details.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feedline._arrays.tensor_list import TensorList
from feedline._client import Client
from feedline._core.schema import brief
from feedline._porting.modules import other_names
from feedline.errors import ArgumentError
from feedline.plugin._dataloader.dataloader import DataLoader
from feedline.plugin.base_iterator import BaseIterator, EpochOptions, LastBatchPolicy, Pipelines, as_pipelines

__all__ = [
    "DALIClassificationIterator",
    "DALIGenericIterator",
    "DALIRaggedIterator",
    "DataLoader",
    "FeedlineClassificationIterator",
    "FeedlineGenericIterator",
    "FeedlineRaggedIterator",
    "LastBatchPolicy",
    "feed_ndarray",
]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)


class FeedlineGenericIterator(BaseIterator[list[dict[str, torch.Tensor]]]):
    """Yields, at each step, a list with a dictionary of tensors for each pipeline.

    Args:
        pipelines: A Pipeline, the name of one that is registered with `service`, or a list of them.
        output_map: A key for each output.
        size: The samples in an epoch, over all the pipelines. With neither this nor `reader_name`, a Pipeline's
            epoch lasts until an external source ends.
        reader_name: The `name` of the reader whose shard makes an epoch.
        auto_reset: Whether to go on to the next epoch by itself. A `for` does so anyway.
        fill_last_batch: Deprecated. True means the policy FILL, and False PARTIAL.
        dynamic_shape: Has no effect.
        last_batch_padded: With `size`: whether the data is padded to whole batches, or runs on into the next epoch.
        last_batch_policy: What becomes of a last batch that is not full.
        prepare_first_batch: Get the first batch now, which also starts prefetching.
        service: A URL or a Client to read from. By default the pipelines run in this process.
        device: Where to put every output. By default those with a GPU hint go to the pipeline's GPU, if PyTorch
            has one, and the rest to the CPU.
        strings: The outputs of UTF-8 bytes, by key or position, to give as lists of `str`.
        options: For a service: `checkpoints` for registered names, `refresh` of `Client.register`, and `rank`,
            `world_size`, `version`, `batch_size`, `seed`, `transport`, `zero_copy`, `workers`, `helper` and `timeout`
            of `Client.loader`.
    """

    _framework = "torch"

    def __init__(
        self,
        pipelines: Pipelines,
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: str | bool | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        *,
        service: str | Client | None = None,
        device: Any = None,
        strings: Sequence[str | int] | str | int = (),
        **options: Any,
    ) -> None:
        if fill_last_batch is not None:
            warnings.warn("'fill_last_batch' is deprecated. Pass last_batch_policy.", DeprecationWarning, stacklevel=2)
            last_batch_policy = LastBatchPolicy.FILL if fill_last_batch else LastBatchPolicy.PARTIAL
        self._wanted_device, self._strings = device, strings
        epochs = EpochOptions(size, reader_name, auto_reset, last_batch_padded, last_batch_policy, prepare_first_batch)
        super().__init__(as_pipelines(pipelines), output_map, epochs, service, options)

    def _devices(self, position: int, device_id: int | None, hints: Sequence[bool]) -> list[Any]:
        if self._wanted_device is not None:
            return [self._wanted_device] * len(hints)
        gpu = "cuda" if device_id is None else f"cuda:{device_id}"
        return [gpu if hint and torch.cuda.is_available() else "cpu" for hint in hints]

    def _assemble(self, batches: list[list[Any]]) -> list[dict[str, torch.Tensor]]:
        return [dict(zip(self.output_map, batch, strict=True)) for batch in batches]


class FeedlineClassificationIterator(FeedlineGenericIterator):
    """A FeedlineGenericIterator for two outputs, with the keys "data" and "label"."""

    def __init__(
        self,
        pipelines: Pipelines,
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: str | bool | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        *,
        service: str | Client | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key not in ("self", "__class__", "options")}
        super().__init__(output_map=["data", "label"], **arguments, **options)


class FeedlineRaggedIterator(FeedlineGenericIterator):
    """A FeedlineGenericIterator for outputs whose samples differ in shape.

    Args:
        output_types: For each output, DENSE_TAG for one tensor, SPARSE_LIST_TAG for a list with a tensor for each
            sample, or SPARSE_COO_TAG for a sparse tensor that has room for the largest. The default is all dense.
    """

    DENSE_TAG = "dense"
    SPARSE_LIST_TAG = "sparse_list"
    SPARSE_COO_TAG = "sparse_coo"

    def __init__(
        self,
        pipelines: Pipelines,
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        output_types: Sequence[str] | None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        tags = [self.DENSE_TAG, self.SPARSE_LIST_TAG, self.SPARSE_COO_TAG]
        types = [self.DENSE_TAG] * len(output_map) if output_types is None else output_types
        if not isinstance(types, list | tuple) or len(types) != len(output_map) or any(t not in tags for t in types):
            raise ArgumentError(f"'output_types' must have one of {tags} for each output, and is {brief(types)}.")
        self._ragged = [position for position, tag in enumerate(types) if tag != self.DENSE_TAG]
        self._sparse = [position for position, tag in enumerate(types) if tag == self.SPARSE_COO_TAG]
        super().__init__(pipelines, output_map, size, reader_name, *arguments, **options)

    def _assemble(self, batches: list[list[Any]]) -> list[dict[str, torch.Tensor]]:
        steps = super()._assemble(batches)
        for step in steps:
            for name in (self.output_map[position] for position in self._sparse):
                step[name] = _as_sparse(step[name])
        return steps


def _as_sparse(samples: Any) -> torch.Tensor:
    if not samples:  # a PARTIAL step may leave a shard none
        return torch.empty(0, 0).to_sparse()
    shapes = np.array([[1, *sample.shape] for sample in samples])
    indices = np.concatenate([np.indices(shape).reshape(len(shape), -1) for shape in shapes], axis=1)
    indices[0] = np.repeat(np.arange(len(samples)), shapes.prod(axis=1))
    values = torch.cat([sample.reshape(-1) for sample in samples])
    size = len(samples), *shapes.max(axis=0)[1:].tolist()
    places = torch.from_numpy(indices).to(values.device)
    return torch.sparse_coo_tensor(places, values, size, is_coalesced=True, check_invariants=False)


DALIRaggedIterator = FeedlineRaggedIterator
DALIGenericIterator = FeedlineGenericIterator
DALIClassificationIterator = FeedlineClassificationIterator


def feed_ndarray(dali_tensor: Any, arr: torch.Tensor, cuda_stream: Any = None) -> torch.Tensor:
    """Copy a result of `Pipeline.run` into a tensor of the same shape and type, and return that tensor.

    Args:
        dali_tensor: A TensorList, or an array from its `as_tensor` or `at`.
        arr: The tensor to fill, on any device.
        cuda_stream: A PyTorch stream or a stream's handle to copy on. The call waits for the copy.
    """
    array = dali_tensor.as_tensor() if isinstance(dali_tensor, TensorList) else dali_tensor
    if not hasattr(array, "__dlpack__") or not isinstance(arr, torch.Tensor):
        raise ArgumentError(f"feed_ndarray copies a pipeline's output to a tensor, not {brief(array)} to {brief(arr)}.")
    source = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    if (source.shape, source.dtype) != (arr.shape, arr.dtype):
        raise ArgumentError(
            f"the output is {source.dtype} of shape {list(source.shape)}, and the tensor is {arr.dtype} of shape "
            f"{list(arr.shape)}. Allocate a tensor that matches."
        )
    if not arr.is_cuda:
        return arr.copy_(source)
    if isinstance(cuda_stream, int):
        cuda_stream = torch.cuda.ExternalStream(cuda_stream, arr.device) if cuda_stream else None
    stream = torch.cuda.current_stream(arr.device) if cuda_stream is None else cuda_stream
    with torch.cuda.stream(stream):
        arr.copy_(source)
    stream.synchronize()  # the caller may drop the output at once
    return arr
