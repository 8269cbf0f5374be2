"""Stops libraries that would take a Feedline loader for one of PyTorch's loaders or data sets, and then go wrong.

None of them has a hook for this. accelerate's `prepare` even hands back what it does not know, untouched. So a loader
looks at who asks for the attributes by which those libraries find out what they have been given.
"""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from feedline.errors import ArgumentError

_ACCELERATE = (
    "accelerate's own Accelerator and skip_first_batches cannot place, gather or resume a Feedline loader. Import them "
    "from feedline.plugin.huggingface instead."
)
_TRAINER = (
    "transformers' own Trainer cannot evaluate or resume from a Feedline loader. Import Trainer from "
    "feedline.plugin.huggingface, and pass the loader as train_dataset or eval_dataset, not through get_*_dataloader."
)
_AS_DATASET = (
    "a Feedline loader gives whole batches, so PyTorch's DataLoader cannot take it as a data set. Iterate over it "
    "directly. For transformers, import Trainer from feedline.plugin.huggingface."
)
# By the attribute and the module that asks for it. `isinstance` asks for `__class__`.
_REFUSALS = {
    "__class__": {"accelerate.accelerator": _ACCELERATE, "torch.utils.data.dataloader": _AS_DATASET},
    "dataset": {"accelerate.data_loader": _ACCELERATE, "transformers.trainer": _TRAINER},
    "set_epoch": {"transformers.trainer": _TRAINER},
}


class RefusesMisuse:
    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            if name in _REFUSALS and (refusal := _REFUSALS[name].get(_module_of(sys._getframe().f_back))):
                raise ArgumentError(refusal)
            return super().__getattribute__(name)


def _module_of(frame: FrameType | None) -> str | None:
    """`isinstance` goes through `abc` for an abstract class."""
    while frame and frame.f_globals.get("__name__") == "abc":
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None
