"""What programs take from DALI's module of this name: the tensors' classes, and the settings of its memory pools."""

from typing import TYPE_CHECKING

from feedline._porting.modules import other_names
from feedline.tensors import Tensor, TensorCPU, TensorGPU, TensorList, TensorListCPU, TensorListGPU

__all__ = [
    "PreallocateDeviceMemory",
    "PreallocatePinnedMemory",
    "ReleaseUnusedMemory",
    "SetBufferGrowthFactor",
    "SetDeviceBufferGrowthFactor",
    "SetHostBufferGrowthFactor",
    "SetHostBufferShrinkThreshold",
    "Tensor",
    "TensorCPU",
    "TensorGPU",
    "TensorList",
    "TensorListCPU",
    "TensorListGPU",
]


def _tune_memory(*_: float, **__: float) -> None:
    """Has no effect: it tunes DALI's memory pools, and cannot change a result."""


PreallocateDeviceMemory = PreallocatePinnedMemory = ReleaseUnusedMemory = SetBufferGrowthFactor = _tune_memory
SetDeviceBufferGrowthFactor = SetHostBufferGrowthFactor = SetHostBufferShrinkThreshold = _tune_memory

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)
