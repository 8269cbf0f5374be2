"""What a Loader yields, and a Runner returns."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline._arrays.frameworks import framework_for
from feedline._core.schema import suggestion
from feedline._core.sources import sources_of
from feedline.errors import NotFoundError
from feedline.v1 import worker_pb2 as wire


class _NoSuchOutput(NotFoundError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


class Batch:
    """One step's outputs. It unpacks like a tuple, and takes an output's position or name as an index.

    `model(**batch)` passes the outputs by their names.

    Attributes:
        names: The outputs' names.
        indices: Each row's index in the data set, or -1 for padding. Without a data set, its position.
        sources: Each row's place in the list given to `fn.readers.mix`, or -1 for padding. Without a mix, 0.
        mask: False for a row that is padding, or stands in for a bad sample.
        epoch: The epoch that this batch belongs to.
        step: Its step in that epoch, from 0. A runner's batches have 0.
    """

    def __init__(
        self,
        outputs: Sequence[Any],
        names: Sequence[str],
        message: wire.Batch,
        epoch: int,
        step: int,
        framework: str,
        source_ends: np.ndarray,
    ) -> None:
        self._outputs = tuple(outputs)
        self._framework = framework
        self.names = tuple(names)
        self.indices = np.frombuffer(message.indices, "<i8").copy()
        self.sources = sources_of(self.indices, source_ends)
        self.mask = np.frombuffer(message.mask, np.bool_).copy()
        self.epoch = epoch
        self.step = step

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __getitem__(self, key: int | slice | str) -> Any:
        if not isinstance(key, str):
            return self._outputs[key]
        if key not in self.names:
            raise _NoSuchOutput(f"the batch has no output '{key}'. {suggestion(key, self.names)}")
        return self._outputs[self.names.index(key)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.names

    def keys(self) -> tuple[str, ...]:
        """The outputs' names. `**batch` needs this; a batch is no Mapping, since iterating gives the outputs."""
        return self.names

    def as_dict(self) -> dict[str, Any]:
        """The outputs by their names, which are the pipeline's `output_names`."""
        return dict(zip(self.names, self._outputs, strict=True))

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """This batch with its outputs on `device`, such as "cuda:0". `indices`, `sources` and `mask` stay in NumPy.

        PyTorch's `non_blocking` changes nothing: its tensors always go to a GPU through pinned memory, without waiting.
        """
        framework = framework_for(self._framework, device)

        def move(sample: Any) -> Any:
            return sample if isinstance(sample, str) else framework.move(sample)

        moved = copy.copy(self)
        moved._outputs = tuple(list(map(move, output)) if isinstance(output, list) else move(output) for output in self)
        return moved

    def __repr__(self) -> str:
        shapes = (f"list of {len(o)}" if isinstance(o, list) else tuple(o.shape) for o in self._outputs)
        outputs = ", ".join(f"{name}={shape}" for name, shape in zip(self.names, shapes, strict=True))
        return f"Batch(epoch={self.epoch}, step={self.step}, {outputs})"
