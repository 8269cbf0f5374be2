"""`Trainer` and `Accelerator`, reading from Feedline. docs/guides/huggingface.md has the details."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.plugin.huggingface._accelerator import Accelerator as Accelerator
    from feedline.plugin.huggingface._accelerator import skip_first_batches as skip_first_batches
    from feedline.plugin.huggingface._trainer import Seq2SeqTrainer as Seq2SeqTrainer
    from feedline.plugin.huggingface._trainer import Trainer as Trainer

# Each is imported when it is asked for, so that accelerate's users need no transformers.
_HOMES = {
    "Accelerator": "_accelerator",
    "skip_first_batches": "_accelerator",
    "Seq2SeqTrainer": "_trainer",
    "Trainer": "_trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
