"""`plugin.pytorch.torch_utils`: results of `Pipeline.run` as PyTorch's tensors."""

from typing import Any

import torch

from feedline._arrays.tensor_list import TensorList
from feedline._core.enums import DALIDataType
from feedline._core.schema import brief
from feedline.errors import ArgumentError

to_torch_type = {kind: getattr(torch, kind.dtype.name) for kind in DALIDataType if kind is not DALIDataType.NO_TYPE}


def to_torch_tensor(dali_tensor: Any, copy: bool) -> torch.Tensor:
    """Return a sample or a dense batch as a tensor on its device. Without `copy` the two share their memory."""
    array = dali_tensor.as_tensor() if isinstance(dali_tensor, TensorList) else dali_tensor
    if not hasattr(array, "__dlpack__"):
        raise ArgumentError(f"to_torch_tensor takes a pipeline's output or one of its samples, not {brief(array)}.")
    tensor = torch.from_dlpack(array)
    return tensor.clone() if copy else tensor
