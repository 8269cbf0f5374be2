import json
import runpy
import shutil
import sys

import pytest

from feedline.plugin.pytorch import DataLoader
from tests.support import ROOT

pytestmark = pytest.mark.torchvision


def test_the_example_learns_and_resumes(data_root, tmp_path, monkeypatch):
    """In this process, since importing transformers takes longer than the training."""
    import transformers

    model, output = tmp_path / "model", tmp_path / "output"
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic")
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(model)
    transformers.ConvNextImageProcessor().save_pretrained(model)
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(data_root / "train")

    explained, make = [], DataLoader.__init__

    def noting_the_path(loader, *arguments, **options):
        make(loader, *arguments, **options)
        explained.append(loader.explain())

    monkeypatch.setattr(DataLoader, "__init__", noting_the_path)

    def run(*arguments):
        settings = "--epochs=12", "--size=32", "--learning-rate=0.01", f"--model={model}", f"--output={output}"
        monkeypatch.setattr(sys, "argv", ["finetune", str(tmp_path), *settings, *arguments])
        runpy.run_path(str(ROOT / "examples/finetune_huggingface.py"), run_name="__main__")
        return (output / "model.safetensors").read_bytes()

    weights = run()
    assert len(explained) == 2 and all("runs natively" in text for text in explained)
    history = json.loads((output / "checkpoint-48/trainer_state.json").read_text())["log_history"]
    assert len(history) == 12 and history[-1]["eval_accuracy"] > 0.8
    shutil.rmtree(output / "checkpoint-48")
    (output / "model.safetensors").unlink()
    assert run("--resume") == weights
