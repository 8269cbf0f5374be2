"""Operators of your own, with a CPU and a GPU form, for `fn.custom_operator`. See docs/guides/custom-code.md.

Subclass `Operator`. The other classes describe what its methods are given, and of those you make only a `Spec`.
"""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

__all__ = ["Batch", "GpuBatch", "Operator", "Sample", "Spec", "Tensors", "uniform"]


@dataclass(frozen=True)
class Spec:
    """What the graph shows about each sample of a value. An extent is None if only the data can tell."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    layout: str = ""


class Sample(Protocol):
    """One sample's random key, for `uniform`, and its per-sample arguments in float64."""

    @property
    def key(self) -> int: ...
    @property
    def args(self) -> Mapping[str, Any]: ...


class Batch(Protocol):
    """The random keys in uint64 and the per-sample arguments in float64, as arrays with a row for each sample."""

    @property
    def keys(self) -> np.ndarray: ...
    @property
    def args(self) -> Mapping[str, np.ndarray]: ...
    def __len__(self) -> int: ...


class Tensors(Protocol):
    """A batch in GPU memory, whose samples may differ in shape. Each is contiguous, in row-major order."""

    @property
    def dtype(self) -> np.dtype: ...
    @property
    def layout(self) -> str: ...
    @property
    def shapes(self) -> np.ndarray:
        """A row for each sample."""

    @property
    def sizes(self) -> np.ndarray:
        """The elements in each sample."""

    @property
    def c_type(self) -> str:
        """How CUDA C spells `dtype`. For float16 that is `__half`, from <cuda_fp16.h>."""


class GpuBatch(Batch, Protocol):
    def launch(self, source: str, name: str, grid: int | Sequence[int], threads: int, *args: Any) -> None:
        """Queue a kernel on the batch's stream.

        Args:
            source: CUDA C++, as for CuPy's RawKernel. Each text is compiled once and kept, so leave sizes out of it.
            name: An `extern "C" __global__` function in it.
            grid: The blocks in x, or in x and y. With none, nothing runs.
            threads: The threads of a block, in x.
            args: `Tensors` arrive as a `const feedline::Sample<T>*` with an item for each sample, which has
                `T* data`, `long long size` and `long long shape[]`. A NumPy array is copied to the GPU and arrives
                as a pointer. An int is a `long long`, a float a `double`, and a NumPy scalar keeps its type.
        """


class Operator(abc.ABC):
    """Has one or more inputs and one output. One instance serves many threads, so it must not change once made.

    A node's `kwargs` go to the constructor, except those in `per_sample`.
    """

    # The arguments that may be a number, a list or another node's result, with their defaults; None for a required one.
    per_sample: ClassVar[Mapping[str, Any]] = {}

    def infer(self, *inputs: Spec) -> Spec:
        """Describe the output, or raise if these inputs can never work. By default it is like the first input."""
        return inputs[0]

    def shapes(self, batch: Batch, *inputs: np.ndarray) -> np.ndarray:
        """The output's shapes, given those of each input, as integers with a row for each sample.

        It runs on the host before either form. An exception makes a bad sample of the first row that causes it alone.
        """
        return inputs[0]

    @abc.abstractmethod
    def cpu(self, sample: Sample, out: np.ndarray, *inputs: np.ndarray) -> None:
        """Fill all of `out` for one sample. The inputs are read-only, and no array may be kept after the call."""

    @abc.abstractmethod
    def gpu(self, batch: GpuBatch, out: Tensors, *inputs: Tensors) -> None:
        """Launch kernels that fill all of `out` for the whole batch, and do not write to the inputs."""


def uniform(key: int | np.ndarray, counter: int | np.ndarray) -> np.ndarray:
    """Draw number `counter` of a key, in [0, 1) and in float64. Arrays broadcast.

    A kernel gets the very same number from `feedline::uniform(key, counter)`, and so will every later release.
    """
    with np.errstate(over="ignore"):  # SplitMix64, as for Feedline's own draws
        z = np.asarray(key, np.uint64) + (np.asarray(counter, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
