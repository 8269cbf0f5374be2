"""accelerate's `Accelerator`, for Feedline's loaders too."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import accelerate

from feedline._core.schema import check_value
from feedline._loader.loader import Loader
from feedline.errors import ArgumentError, StateError
from feedline.plugin.huggingface._gathering import gather_samples, gather_uneven
from feedline.plugin.huggingface._prepared import Pass, PreparedLoader, SkippingLoader
from feedline.plugin.pytorch import DataLoader

LOADERS = (Loader, DataLoader, PreparedLoader)
_STATE_FILE = "feedline_loaders.json"


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """The loader without the first batches of its epoch. A Feedline loader never computes them."""
    if not isinstance(dataloader, LOADERS):
        return accelerate.skip_first_batches(dataloader, num_batches)
    if not isinstance(dataloader, PreparedLoader):
        raise ArgumentError("the loader has not been prepared. Pass the one that accelerator.prepare returned.")
    return SkippingLoader(dataloader, check_value("num_batches", num_batches, "int", minimum=0))


class Accelerator(accelerate.Accelerator):
    """Takes a Feedline `DataLoader` or `Loader` wherever accelerate's takes PyTorch's `DataLoader`."""

    # It has no attributes of its own, since the Trainer gives this class to an accelerator that exists already.

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        placements: Sequence[bool | None] = [None] * len(args) if device_placement is None else device_placement
        prepared = list(args)
        for position, (item, placement) in enumerate(zip(args, placements, strict=False)):
            if isinstance(item, LOADERS):
                prepared[position] = self.prepare_data_loader(item, placement)
        return super().prepare(*prepared, device_placement=device_placement)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(data_loader, LOADERS):
            return super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        loader = data_loader.loader if isinstance(data_loader, PreparedLoader) else data_loader
        for prepared in self._feedline_loaders():
            if prepared.loader is loader:
                return prepared
        is_placed = self.device_placement if device_placement is None else device_placement
        if not isinstance(data_loader, PreparedLoader):
            data_loader = PreparedLoader(loader, self.device if is_placed else None, self.non_blocking)
        self._check(data_loader)
        self._dataloaders.append(data_loader)
        return data_loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **kwargs: Any) -> Any:
        """A rank that has only a row of padding adds nothing to the gradients."""
        weight = self.loss_weight()
        if current := Pass.active():
            current.note_backward()
        return super().backward(loss if weight == 1 else loss * weight, **kwargs)

    def loss_weight(self) -> float:
        """The factor that `backward` puts on the present batch's loss."""
        if (current := Pass.active()) is None:
            return 1.0
        # A loop may take several batches before it trains on the first, and the weight is the latest one's.
        is_latest = self.sync_gradients if current.is_trainers else current.waiting <= 1
        return current.weight if is_latest else 1.0

    def gather(self, tensor: Any) -> Any:
        """In an epoch's last step, and after it, ranks may hold unequally many rows."""
        current = Pass.active()
        may_be_uneven = current.end_of_dataloader if current else not self.gradient_state.in_dataloader
        return gather_uneven(tensor) if may_be_uneven and self.num_processes > 1 else super().gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Each sample's row once: without padding, and without the stand-ins for bad samples."""
        if (current := Pass.active()) is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        return gather_samples(input_data, current.mask, current.prepared.batch_size, use_gather_object)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        folder = super().save_state(*args, **kwargs)
        each_node = self.project_configuration.save_on_each_node
        if self.is_local_main_process if each_node else self.is_main_process:
            states = [prepared.state_dict() for prepared in self._feedline_loaders()]
            Path(folder, _STATE_FILE).write_text(json.dumps(states))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        # Only a hook is told the folder, if accelerate chooses it.
        with self.register_load_state_pre_hook(lambda _, folder: self._load_places(Path(folder, _STATE_FILE))):
            return super().load_state(*args, **kwargs)

    def _load_places(self, path: Path) -> None:
        if not (loaders := self._feedline_loaders()):
            return
        states = json.loads(path.read_text()) if path.exists() else []
        if len(states) != len(loaders):
            raise StateError(
                f"{path.parent} has the places of {len(states)} Feedline loaders, and {len(loaders)} are prepared. "
                "Prepare the same loaders in the same order. To start them afresh, prepare them after load_state, "
                "and call set_epoch."
            )
        for prepared, state in zip(loaders, states, strict=True):
            prepared.load_state_dict(state)

    def _feedline_loaders(self) -> list[PreparedLoader]:
        return [loader for loader in self._dataloaders if isinstance(loader, PreparedLoader)]

    def _check(self, prepared: PreparedLoader) -> None:
        loader = prepared.loader
        for option in ("split_batches", "dispatch_batches"):
            if getattr(self, option):
                raise ArgumentError(
                    f"{option}=True cannot be honoured, since each rank reads its own batches from Feedline. Leave it "
                    "out, and give the batch size of one rank."
                )
        if self.parallelism_config and self.parallelism_config.non_data_parallel_size > 1:
            raise ArgumentError(
                "tensor, context and sequence parallelism need equal batches on several ranks, and Feedline gives "
                "each rank its own. Use data parallelism only, or PyTorch's DataLoader."
            )
        if (loader.rank, loader.world_size) != (self.process_index, self.num_processes):
            raise ArgumentError(
                f"the loader is rank {loader.rank} of {loader.world_size}, and accelerate's process is "
                f"{self.process_index} of {self.num_processes}. Leave out rank, world_size and a reader's num_shards. "
                "Without GPUs, accelerate joins ranks only with cpu=True, and the Trainer with use_cpu=True."
            )
        if prepared.last_batch == "pad":
            raise ArgumentError("last_batch='pad' would train on copies of a sample. Use 'partial' or 'drop'.")
        if isinstance(loader, Loader) and (framework := loader._rank.options.framework) != "torch":
            raise ArgumentError(f"the loader gives {framework} arrays. Open it with framework='torch'.")
