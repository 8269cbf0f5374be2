"""Lightning forks two ranks after the loader is made. Each writes the samples of its epochs to FOLDER/RANK.json."""

import functools
import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.comparing import rows
from tests.client.plugin.dataloader.samples import Draws

folder = Path(sys.argv[1])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(3, 1), [[], []]

    def training_step(self, batch):
        self.seen[self.current_epoch].append(rows([batch]))
        return self.layer(batch[2]).sum()

    def on_train_end(self):
        (folder / f"{self.global_rank}.json").write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


# PyTorch's TCP store listens on every interface, so the ranks meet in a file.
start_group = torch.distributed.init_process_group
torch.distributed.init_process_group = functools.partial(start_group, init_method=f"file://{folder}/group")
loader = DataLoader(Draws(), 4, shuffle=True, num_workers=2, seed=5)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(devices=2, strategy=DDPStrategy(start_method="fork"), max_epochs=2, **quiet).fit(Model(), loader)
