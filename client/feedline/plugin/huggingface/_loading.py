"""The Trainer's loaders."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer_utils import RemoveColumnsCollator

from feedline._loader.loader import Loader
from feedline.errors import ArgumentError
from feedline.plugin.huggingface._accelerator import LOADERS, Accelerator
from feedline.plugin.huggingface._inputs import ModelInputs
from feedline.plugin.huggingface._prepared import PreparedLoader
from feedline.plugin.pytorch import DataLoader

# What the Trainer's own arguments decide.
_TAKEN_OPTIONS = {
    "batch_size": "per_device_train_batch_size",
    "collate_fn": "data_collator",
    "drop_last": "dataloader_drop_last",
    "num_workers": "dataloader_num_workers",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "sampler": "train_sampling_strategy",
    "seed": "data_seed",
    "service": "service",
    "shuffle": "train_sampling_strategy",
}


class _OwnLoader(NamedTuple):
    loader: DataLoader
    source: object  # equal for an evaluation that may use it again
    held: object  # what `source` has the ids of


class Loading(transformers.Trainer):
    def __init__(
        self, *args: Any, service: Any = None, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._loader_options = dict(loader_options or {})
        for option in self._loader_options.keys() & _TAKEN_OPTIONS.keys():
            raise ArgumentError(f"'loader_options' cannot set '{option}'. Use '{_TAKEN_OPTIONS[option]}'.")
        self._service = service
        self._own_loaders: dict[str, _OwnLoader] = {}  # by their use
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator  # the Trainer has no way to be given one

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> PreparedLoader:
        self._refuse_options(dataset, is_training)
        if isinstance(dataset, LOADERS):
            return self.accelerator.prepare_data_loader(dataset)
        use = f"{description} {dataloader_key}"
        # A loader notices changes to its data set, but of Hugging Face's it has a copy without the unused columns.
        source = id(dataset), getattr(dataset, "_fingerprint", None), id(self.data_collator), batch_size
        earlier = self._own_loaders.get(use)
        if earlier is None or earlier.source != source or is_training:
            loader = self._open(dataset, description, batch_size, sampler_fn, is_training)
            self._own_loaders[use] = _OwnLoader(loader, source, (dataset, self.data_collator))
            if earlier is not None:
                self._close(earlier.loader)
        return self.accelerator.prepare_data_loader(self._own_loaders[use].loader)

    def _open(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None,
        is_training: bool,
    ) -> DataLoader:
        args, collator = self.args, self.data_collator
        if hasattr(dataset, "column_names") and hasattr(dataset, "remove_columns") and hasattr(dataset, "__len__"):
            dataset = self._remove_unused_columns(dataset, description)
        elif collator is transformers.default_data_collator and _gives_pairs(dataset):
            collator = None  # which lets an ImageFolder run natively
        elif args.remove_unused_columns:
            collator = RemoveColumnsCollator(collator, self._accepted_columns())
        # A GPU worker's batches then never pass through the host.
        placement = {"device": args.device} if args.device.type == "cuda" else {}
        return DataLoader(
            dataset,
            batch_size=batch_size,
            sampler=sampler_fn(dataset) if sampler_fn else None,
            collate_fn=collator,
            drop_last=is_training and args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            seed=args.seed if args.data_seed is None else args.data_seed,
            service=self._service,
            **(placement | self._loader_options),
        )

    def _close(self, loader: DataLoader) -> None:
        known = self.accelerator._dataloaders
        known[:] = [other for other in known if getattr(other, "loader", None) is not loader]
        loader.close()

    def _model_inputs(self, prepared: PreparedLoader) -> Callable[[Any], Any]:
        """What makes the model's arguments of this loader's batches."""
        is_collated = not isinstance(prepared.loader, Loader) and not _has_default_collation(prepared.loader)
        accepted = self._accepted_columns() if self.args.remove_unused_columns and not is_collated else None
        label = self.label_names[0] if len(self.label_names) == 1 else "labels"
        named = ModelInputs(getattr(self.model, "main_input_name", "input_ids"), label, accepted)
        return lambda batch: batch if is_collated and isinstance(batch, Mapping) else named(batch)

    def _accepted_columns(self) -> list[str]:
        """Sorted, since they are part of the version, and the Trainer's order differs between processes."""
        self._set_signature_columns_if_needed()
        return sorted(set(self._signature_columns))

    def _refuse_options(self, dataset: Any, is_training: bool) -> None:
        strategy = self.args.train_sampling_strategy
        if strategy not in ("random", "sequential"):
            raise ArgumentError(
                f"train_sampling_strategy='{strategy}' cannot be honoured, since Feedline's order does not depend on "
                "the samples. Use 'random' or 'sequential', or transformers' own Trainer."
            )
        if self.get_tp_size() > 1:
            raise ArgumentError(
                "tensor parallelism needs equal batches on several ranks, and Feedline gives each rank its own. Use "
                "data parallelism only, or transformers' own Trainer."
            )
        if not isinstance(dataset, LOADERS):
            return
        if is_training:
            options = {
                "auto_find_batch_size": self.args.auto_find_batch_size,
                "train_sampling_strategy": strategy != "random",
                "dataloader_drop_last": self.args.dataloader_drop_last
                and self.accelerator.prepare_data_loader(dataset).last_batch != "drop",
            }
            for option in filter(options.get, options):
                raise ArgumentError(
                    f"'{option}' cannot change a loader that is open already. Leave it out and set up the loader as "
                    "you want it, or pass the data set itself."
                )
        has_collator = self.data_collator is not transformers.default_data_collator
        if has_collator and isinstance(dataset, DataLoader) and _has_default_collation(dataset):
            raise ArgumentError(
                "the Trainer's data collator cannot change a loader that is open already. Give it to the DataLoader "
                "as collate_fn, or pass the data set itself."
            )


def _has_default_collation(loader: DataLoader) -> bool:
    return loader.collate_fn is torch.utils.data.default_collate


def _gives_pairs(dataset: Any) -> bool:
    """torchvision's data sets do, and transformers' default collator cannot take those."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    return type(dataset).__module__.startswith("torchvision.")
