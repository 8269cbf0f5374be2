"""A pipeline's results, under DALI's names. docs/guides/pipelines.md describes them."""

from feedline._arrays.tensor import Tensor, TensorCPU, TensorGPU
from feedline._arrays.tensor_list import TensorList, TensorListCPU, TensorListGPU

__all__ = ["Tensor", "TensorCPU", "TensorGPU", "TensorList", "TensorListCPU", "TensorListGPU"]
