"""The Loader and the iterators as Lightning's dataloaders."""

import contextlib
import importlib.util
import json
import subprocess
import sys

import pytest
import torch

import feedline
from feedline.plugin.pytorch import DALIGenericIterator, LastBatchPolicy
from tests.client.plugin.iterator_pipelines import numbered
from tests.client.plugin.launching import trainer_environment
from tests.support import ROOT

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def parts():
    from tests.harness.trainers import lightning_ranks

    return lightning_ranks


@pytest.fixture
def fit(parts, client):
    def run(validate=True, resume=None, **options):
        model, trainer = parts.Classifier(), parts.trainer(**options)
        with contextlib.ExitStack() as stack:
            loaders = [stack.enter_context(client.loader("train", framework="torch")) for _ in range(1 + validate)]
            trainer.fit(model, *loaders, ckpt_path=resume)
        return model, trainer

    return run


@pytest.mark.filterwarnings("error:.*infer the `batch_size`")
def test_training_and_validation(fit, two_epochs):
    model, trainer = fit()
    assert model.trained == [[epoch, epoch, step[0]] for epoch in range(2) for step in two_epochs[epoch]]
    sanity, *whole = model.validated
    assert len(sanity) == 16 and [sorted(indices) for indices in whole] == [list(range(53))] * 2
    # The last batch is short, so this mean needs each batch's true size.
    assert trainer.callback_metrics["mean_index"].item() == pytest.approx(26)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "error:.*not resumable")
@pytest.mark.parametrize(
    ("saving", "options", "step"),
    [
        ({"every_n_train_steps": 3}, {}, 3),
        ({"every_n_train_steps": 3}, {"validate": False}, 9),
        ({"every_n_train_steps": 7}, {}, 7),
        ({"every_n_train_steps": 7}, {"validate": False}, 7),
        ({"save_on_train_epoch_end": True}, {}, 7),
        ({"save_on_train_epoch_end": True}, {"validate": False}, 7),
        ({"every_n_train_steps": 3}, {"max_steps": 18}, 9),
        ({"save_on_train_epoch_end": True}, {"limit_train_batches": 3}, 3),
        ({"save_on_train_epoch_end": False}, {}, 7),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 4}, 11),
    ],
    ids=str,
)
def test_resuming_gives_the_same_model(parts, fit, tmp_path, saving, options, step):
    saver = parts.lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    whole, _ = fit(callbacks=[saver], max_epochs=3, **options)
    resumed, _ = fit(resume=tmp_path / f"step={step}.ckpt", max_epochs=3, **options)
    assert resumed.trained == whole.trained[step:]
    assert torch.equal(resumed.layers[2].weight, whole.layers[2].weight)


def test_reloaded_and_shortened_epochs_follow_lightning(parts, client, two_epochs):
    class Reopening(parts.Classifier):
        def train_dataloader(self):
            return client.loader("train", framework="torch")

    model = Reopening()
    parts.trainer(reload_dataloaders_every_n_epochs=1, limit_train_batches=2, limit_val_batches=0).fit(model)
    assert model.trained == [[epoch, epoch, step[0]] for epoch in range(2) for step in two_epochs[epoch][:2]]


without_lightning = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="a GPU host need not have it")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, without_lightning])])
def test_lightning_moves_a_batch(parts, client, device):
    with client.loader("train", framework="torch", ragged="labels") as loader:
        batch = next(iter(loader))
    moved = parts.lightning.pytorch.utilities.move_data_to_device(batch, device)
    assert moved is not batch and moved["images"].device == moved["labels"][0].device == torch.device(device)
    assert torch.equal(moved["images"].cpu(), batch["images"]) and moved.indices is batch.indices


def test_an_iterator_as_a_dataloader(parts, data_root):
    class Noting(parts.Classifier):
        def training_step(self, batch):
            self.trained += batch[0]["n"].flatten().tolist()
            return self.layers[2].weight.sum()

        def validation_step(self, batch):
            self.validated[-1] += batch[0]["n"].flatten().tolist()

    options = {"reader_name": "Reader", "last_batch_policy": LastBatchPolicy.PARTIAL}
    model, loaders = Noting(), [DALIGenericIterator(numbered(data_root, 7, 2), ["n"], **options) for _ in range(2)]
    parts.trainer(num_sanity_val_steps=0).fit(model, *loaders)
    assert (model.trained, model.validated) == (list(range(7)) * 2, [list(range(7))] * 2)


def test_two_ranks_with_loaders_opened_before_fit(service, two_epochs, tmp_path):
    command = [sys.executable, ROOT / "tests/harness/trainers/lightning_ranks.py", service.url, tmp_path]
    subprocess.run(command, check=True, cwd=tmp_path, env=trainer_environment() | {"MASTER_PORT": "1"})
    first, second = (json.loads(path.read_text()) for path in map(tmp_path.joinpath, ["0.json", "1.json"]))
    together = [a[2] + b[2] for a, b in zip(first["trained"], second["trained"], strict=True)]
    assert together == [step[0] for epoch in two_epochs for step in epoch]
    assert sorted(first["validated"][-1] + second["validated"][-1]) == list(range(53))
    assert first["weights"] == second["weights"]


def test_a_launched_rank_does_not_guess_before_the_group_starts(parts, client, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with client.loader("train") as loader:
        for use in (len, iter, lambda loader: loader.rank):
            with pytest.raises(feedline.ArgumentError, match="only once `fit` has begun"):
                use(loader)
