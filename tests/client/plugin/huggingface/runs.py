"""Tiny training runs that report what they saw. Every rank makes the same calls.

Data sets go to the private service, and pipelines to the one at `url`.
"""

import functools

import torch
import transformers
from torch import distributed, nn

import feedline
from feedline import fn
from feedline.plugin.huggingface import Accelerator, Trainer
from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.huggingface.samples import Numbered

EPOCHS = 2
# The private service shares a version's processes while a loader has it, and they take seconds to start.
_kept = []


def keep(loader):
    loader.close()
    _kept.append(loader)
    return loader


class Mean(nn.Module):
    """Its loss is the mean over the batch."""

    accepts_loss_kwargs = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(3, 3), []

    def forward(self, features, number, labels, num_items_in_batch=None):
        items = len(labels) if num_items_in_batch is None else num_items_in_batch
        if self.training:
            self.seen.append(list(zip(number.tolist(), features[:, 2].tolist(), strict=True)))
        logits = self.layer(features)
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum") / items
        return {"loss": loss, "logits": logits, "number": number}


class Counted(Mean):
    """Its loss is divided by the items of the whole step, as a language model's is."""

    accepts_loss_kwargs = True


@functools.cache
def register(url):
    pipeline = feedline.Pipeline(4, seed=5, output_names=["features", "number", "labels", "unused"])
    keys = ["features", "number", "as_read", "label"]
    pipeline.set_outputs(*fn.readers.dataset(Numbered(), keys=keys, random_shuffle=True))
    feedline.connect(url).register("numbered", pipeline)


def source(url, kind, batch_size, shuffle=True, **options):
    """A Loader is always shuffled."""
    if kind == "dataset":
        return Numbered()
    if kind == "dataloader":
        return keep(DataLoader(Numbered(), batch_size, shuffle, seed=5, **options))
    register(url)
    return feedline.connect(url).loader("numbered", batch_size=batch_size, **{"framework": "torch"} | options)


def arguments(folder, batch_size=4, accumulation=2, cls=transformers.TrainingArguments, **changes):
    settings = {"num_train_epochs": EPOCHS, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "save_steps": 1}
    settings |= {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    settings |= {"gradient_accumulation_steps": accumulation, "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}
    return cls(str(folder), **settings | {"ddp_find_unused_parameters": False} | changes)


def train(url, folder, kind="dataset", resume=None, model=Mean, callbacks=None, service=None, **changes):
    args = arguments(folder, **changes)
    data = source(url, kind, args.train_batch_size)
    trainer = Trainer(model(), args, train_dataset=data, service=service, callbacks=callbacks)
    trainer.train(resume and str(resume))
    if distributed.is_initialized():
        distributed.barrier()  # for the last checkpoint
    return {
        "seen": trainer.model.seen,
        "weights": trainer.model.layer.weight.tolist(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "fetched": trainer.train_loader.stats()["batches"],
        "where": keep(trainer.train_loader).explain() if kind != "loader" else url,
    }


def evaluate(url, folder, kind="dataset", model=Mean, **changes):
    """A loader has another batch size than the Trainer's arguments."""
    args = arguments(folder, **changes)
    data = source(url, kind, 4)

    def metrics(result):
        return {"numbers": sorted(result.predictions[1].tolist()), "labels": result.label_ids.sum()}

    trainer = Trainer(model(), args, eval_dataset=data, compute_metrics=metrics)
    scores, (logits, numbers), labels = trainer.evaluate(), *trainer.predict(data)[:2]
    if kind == "dataset":
        keep(trainer.get_eval_dataloader())
    loss = nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()
    return scores | {"order": numbers.tolist(), "labels": labels.tolist(), "loss": loss}


def accelerated(url, folder, kind, batch_size, resume=None, skips=False):
    """The usual script, which saves after each batch. `resume` is the number of batches that were done."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Mean()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    parallel, optimizer, loader = accelerator.prepare(model, optimizer, source(url, kind, batch_size))
    done, steps, gathered = resume or 0, [], []
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
    for _ in range(done // len(loader), EPOCHS):
        for batch in accelerator.skip_first_batches(loader, done % len(loader)) if skips else loader:
            with accelerator.accumulate(parallel):
                loss = parallel(batch["features"], batch["number"], batch["number"] % 3)["loss"]
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            done += 1
            gathered += accelerator.gather_for_metrics(batch["number"]).tolist()
            if accelerator.sync_gradients:
                steps.append(done)
                if not resume:
                    accelerator.save_state(f"{folder}/{done}")
    accelerator.wait_for_everyone()
    return {"seen": model.seen, "weights": model.layer.weight.tolist(), "steps": steps, "gathered": gathered}


def gather_last_step(batch_size, bad=None):
    """What each way of gathering gives there."""
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(keep(DataLoader(Numbered(bad=bad), batch_size, on_error="skip")))
    for batch in loader:
        numbers = batch["number"]
        results = {
            "rows": accelerator.gather_for_metrics({"nested": [numbers]})["nested"][0].tolist(),
            "objects": accelerator.gather_for_metrics(list(map(str, numbers.tolist()))),
            "repeated": accelerator.gather_for_metrics(
                torch.tensor(accelerator.process_index).repeat(batch_size)
            ).tolist(),
            "scalars": accelerator.gather_for_metrics(torch.tensor(accelerator.process_index)).tolist(),
            "plain": accelerator.gather(numbers).tolist(),
        }
    return results


def gradients_of_last_batches(url, together, passes):
    """Of a loop that takes batches `together`, and makes so many backward passes for each. Each has the gradient 1."""
    accelerator, weight = Accelerator(cpu=True), torch.ones((), requires_grad=True)
    batches = iter(accelerator.prepare(source(url, "dataloader", 2)))
    for _ in range(6 // together):
        gradients = []
        for _ in [next(batches) for _ in range(together)] * passes:
            weight.grad = None
            accelerator.backward(weight * 1)
            gradients.append(weight.grad.item())
    return gradients
