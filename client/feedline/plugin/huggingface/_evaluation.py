"""The Trainer's evaluations and predictions."""

from typing import Any

import numpy as np
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from feedline.errors import ArgumentError, DataError
from feedline.plugin.huggingface._gathering import gather_samples
from feedline.plugin.huggingface._loading import Loading
from feedline.plugin.huggingface._prepared import Pass, PreparedLoader


class Evaluation(Loading):
    _counted_all_ranks = False  # the latest loss was divided by the items of all ranks
    _loss_is_next = False  # to be gathered, repeated for each row of a full batch

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, description, *args, **kwargs)
        _require_whole(dataloader)
        to_inputs, seen = self._model_inputs(dataloader), []

        def note(batch: Any, current: Pass) -> Any:
            seen.append(current.indices[current.mask])
            return to_inputs(batch)

        dataloader.set_epoch(0)  # so that evaluations compare, and a resumed run repeats them
        self.gather_function = self._gather_samples
        earlier, dataloader.convert = dataloader.convert, note
        try:
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        finally:
            dataloader.convert = earlier
        indices = np.concatenate([part for step in zip(*gather_object([seen]), strict=True) for part in step])
        if description == "Prediction":
            _require_each_once(indices, len(dataloader.dataset))
        return self._in_order(output, indices)._replace(num_samples=len(indices))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._counted_all_ranks = False
        loss, *rest = super().prediction_step(*args, **kwargs)
        current = Pass.active()
        if loss is not None and self._counted_all_ranks and current and current.end_of_dataloader:
            # Each rank has a part of the step's loss, which must not be weighted by its rows again.
            loss = self.accelerator.reduce(loss * current.weight, "mean")
        self._loss_is_next = loss is not None
        return loss, *rest

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        self._counted_all_ranks = items is not None and self.args.average_tokens_across_devices
        return items

    def _gather_samples(self, data: Any) -> Any:
        current = Pass.active()
        assert current is not None
        repeats, self._loss_is_next = self.args.eval_batch_size if self._loss_is_next else None, False
        return gather_samples(data, current.mask, repeats, self.args.eval_use_gather_object)

    def _in_order(self, output: Any, indices: np.ndarray) -> Any:
        if (np.diff(indices) >= 0).all() or output.predictions is None:
            return output
        is_joined = self.args.eval_do_concat_batches and not self.args.eval_use_gather_object
        if not is_joined or find_batch_size(output.predictions) != len(indices):
            raise ArgumentError(
                "the loader is shuffled, and its predictions are no arrays with a row for each sample, so they cannot "
                "be put in the data set's order. Evaluate without shuffling."
            )
        order = np.argsort(indices, kind="stable")
        predictions, labels = recursively_apply(
            lambda rows: rows[order], (output.predictions, output.label_ids), test_type=_is_array
        )
        return output._replace(predictions=predictions, label_ids=labels)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _require_whole(prepared: PreparedLoader) -> None:
    if prepared.dataset is None:
        raise ArgumentError(f"pipeline '{prepared.name}' has no reader, so an evaluation would never end.")
    if prepared.last_batch == "drop":
        raise ArgumentError("the loader drops its last batch, so samples would be left out. Evaluate without that.")


def _require_each_once(indices: np.ndarray, samples: int) -> None:
    if len(missing := np.setdiff1d(np.arange(samples), indices)):
        raise DataError(
            f"{len(missing)} of the {samples} samples have no prediction, such as sample {missing[0]}, so the rows "
            "would not match the data set's. Predict without weights or a sampler, and remove bad samples first."
        )
