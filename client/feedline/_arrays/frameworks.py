"""The frameworks, by name."""

from typing import Any

from feedline._arrays.base import Framework
from feedline._arrays.cupy import CuPy
from feedline._arrays.jax import Jax
from feedline._arrays.torch import Torch
from feedline._core.schema import check_value

_FRAMEWORKS = {cls.name: cls for cls in (Framework, CuPy, Torch, Jax)}


def framework_for(name: str, device: Any) -> Framework:
    return _FRAMEWORKS[check_value("framework", name, "str", choices=list(_FRAMEWORKS))](device)
