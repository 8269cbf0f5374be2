"""A Lightning module that notes its batches. As a script, it trains on two ranks that Lightning launches."""

import functools
import json
import sys
from pathlib import Path

import lightning
import torch
from torch import nn

import feedline


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        images, labels = batch
        self.trained.append([self.current_epoch, batch.epoch, batch.indices.tolist()])
        return nn.functional.cross_entropy(self.layers(images.float()), labels[:, 0].long())

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += batch.indices[batch.mask].tolist()
        self.log("mean_index", batch.indices.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = {"enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 2} | quiet | checkpoints | options)


if __name__ == "__main__":
    url, folder = sys.argv[1], Path(sys.argv[2])
    # PyTorch's TCP store listens on every interface, so the ranks meet in a file.
    start_group = torch.distributed.init_process_group
    torch.distributed.init_process_group = functools.partial(start_group, init_method=f"file://{folder}/group")
    client, model = feedline.connect(url), Classifier()
    loaders = [client.loader("train", framework="torch", batch_size=4) for _ in range(2)]  # before there is a group
    trainer(devices=2, strategy="ddp").fit(model, *loaders)
    report = {"trained": model.trained, "validated": model.validated, "weights": model.layers[2].weight.tolist()}
    (folder / f"{model.global_rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()  # so that both reports are there when the first rank ends
