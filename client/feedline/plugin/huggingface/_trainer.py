"""transformers' `Trainer`, reading from Feedline."""

import transformers

from feedline.plugin.huggingface._evaluation import Evaluation
from feedline.plugin.huggingface._training import Training

# An older Trainer would never call these, and so would resume in the wrong place.
_HOOKS = ("get_resumed_dataloader", "_get_dataloader", "_get_num_items_in_batch", "_init_training_state")
if missing := [hook for hook in _HOOKS if not hasattr(transformers.Trainer, hook)]:
    raise ImportError(
        f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which Feedline needs. "
        "Install transformers 5.27."
    )


class Trainer(Training, Evaluation):
    """Takes transformers' arguments. A data set may also be a Feedline `DataLoader`, or a `Loader` on a pipeline.

    To combine it with another subclass of transformers' Trainer, put it first: `class Mine(Trainer, Other)`.

    Args:
        service: The URL or a client of the service that reads the data sets. Without it a private one is started.
        loader_options: Further arguments for each data set's `DataLoader`, such as `on_error`.

    Attributes:
        train_loader: The loader that `train` reads, for its `stats()`.
    """


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, with the arguments of `Trainer`."""
