"""The Trainer's steps and checkpoints."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from feedline.errors import ArgumentError, NotFoundError, StateError
from feedline.plugin.huggingface._loading import Loading
from feedline.plugin.huggingface._prepared import Pass, PreparedLoader

_STATE_FILE = "feedline_state.json"
_OR_AFRESH = "Or pass ignore_data_skip=True, which starts an epoch from its beginning."


class Training(Loading):
    train_loader: PreparedLoader | None = None
    _train_batch_size: int
    # By the count of optimizer steps. A checkpoint may be made after a step's batches are read, and before the step.
    _loader_states: Mapping[int, Mapping[str, Any]] = {}

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            raise ArgumentError(
                f"{type(self).__name__}.get_train_dataloader gives a {type(dataloader).__name__} of its own. Remove "
                "that method and pass a data set or a Feedline loader as train_dataset, or have it return "
                "self.accelerator.prepare(loader) for a Feedline loader."
            )
        to_inputs = self._model_inputs(dataloader)
        dataloader.convert = lambda batch, _: to_inputs(batch)
        self.train_loader, self._train_batch_size = dataloader, dataloader.batch_size or 1
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if not isinstance(epoch_iterator, Pass):
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        current, step = epoch_iterator, self.state.global_step
        current.is_trainers, before = True, current.prepared.state_dict()
        batches, items = super().get_batch_samples(current, num_batches, device)
        self._loader_states = {step: before, step + 1: current.prepared.state_dict()}
        if items is None and current.end_of_dataloader:
            # The loss is a mean over this rank's rows, and the ranks' gradients are averaged.
            rows = torch.tensor([0.0 if current.is_padding else float(len(current.indices))], device=device)
            current.weight = (rows / self.accelerator.gather(rows).mean()).item()
        return batches, items

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """The loss that is logged is weighted as the gradients are."""
        loss, weight = super().training_step(*args, **kwargs), self.accelerator.loss_weight()
        return loss if weight == 1 else loss * weight

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """It is in place already."""
        return dataloader

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        current = Pass.active()
        if current and current.is_padding and batch_samples and self.args.average_tokens_across_devices:
            *others, padding = batch_samples
            emptied = {name: padding[name][:0] for name in ("labels", "shift_labels") if name in padding}
            batch_samples = [*others, {**padding, **emptied}]
        return super()._get_num_items_in_batch(batch_samples, device)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if self.args.should_save and step in self._loader_states:
            state = self._loader_states[step]
            if self.control.should_epoch_stop and state["offset"]:
                state = {**state, "epoch": state["epoch"] + 1, "offset": 0}
            # First, so that no checkpoint that can be resumed lacks it.
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {
                "samples_per_step": self.get_total_train_batch_size(self.args),
                "loader": state,
            }
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Returns the epochs that are done, and the batches of the next."""
        epoch, batches = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        loader = self.train_loader
        assert loader is not None
        self._loader_states = {}
        if checkpoint is None or self.args.ignore_data_skip:
            return epoch, batches
        path = Path(checkpoint, _STATE_FILE)
        if path.exists():
            self._resume(loader, json.loads(path.read_text()))
            epoch, offset = loader.place()
            return epoch, offset // loader.total_batch_size
        if batches:
            raise StateError(
                f"{checkpoint} was saved within an epoch and without Feedline, so its order of samples cannot be "
                f"continued. Resume from the end of an epoch. {_OR_AFRESH}"
            )
        return epoch, 0

    def _resume(self, loader: PreparedLoader, saved: Mapping[str, Any]) -> None:
        # The Trainer counts its end and its learning rate's schedule in steps.
        if (before := saved["samples_per_step"]) != (now := self.get_total_train_batch_size(self.args)):
            raise StateError(
                f"the checkpoint's steps had {before} samples, and these would have {now}. Choose the ranks, the batch "
                f"size and gradient_accumulation_steps so that their product is {before}. {_OR_AFRESH}"
            )
        try:
            loader.load_state_dict(saved["loader"])
        except (NotFoundError, StateError) as error:
            raise type(error)(
                f"{error} The state is 'loader' in the checkpoint's {_STATE_FILE}. {_OR_AFRESH}"
            ) from None
