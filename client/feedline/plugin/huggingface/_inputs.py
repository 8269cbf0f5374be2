"""Makes a model's keyword arguments of batches that no data collator has made."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from feedline._arrays.batch import Batch
from feedline.errors import ArgumentError


@dataclass(frozen=True)
class ModelInputs:
    main_input: str
    label: str
    accepted: Collection[str] | None  # None keeps every column

    def __call__(self, batch: Any) -> dict[str, Any]:
        inputs = self._named(batch)
        if "label" in inputs and self.label not in inputs:  # as transformers' collators rename it
            inputs[self.label] = inputs.pop("label")
        labels: Any = inputs.get(self.label)
        if isinstance(batch, Batch) and torch.is_tensor(labels) and _is_from_a_reader(labels):
            inputs[self.label] = labels[:, 0].long()
        if self.accepted is None:
            return inputs
        kept = {name: value for name, value in inputs.items() if name in self.accepted}
        if not kept.keys() - {self.label}:
            raise ArgumentError(
                f"the batch has {list(inputs)}, and the model takes {sorted(self.accepted)}. Use those names, as a "
                "sample's keys or as the pipeline's output_names."
            )
        return kept

    def _named(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, Batch):
            return batch.as_dict()
        if isinstance(batch, Mapping):
            return dict(batch)
        if isinstance(batch, list | tuple) and len(batch) == 2:
            return {self.main_input: batch[0], self.label: batch[1]}
        raise ArgumentError(
            f"the batch is a {type(batch).__name__}, and must be a dictionary or a pair of inputs and labels. Make "
            "the samples dictionaries, or give the loader a collate_fn."
        )


def _is_from_a_reader(labels: Any) -> bool:
    return labels.dtype == torch.int32 and labels.shape[1:] == (1,)
