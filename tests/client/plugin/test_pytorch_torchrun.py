"""Real ranks under torchrun, on gloo."""

import json
import re

import numpy as np
import pytest
import torch

from tests.client.plugin.launching import torchrun

pytestmark = pytest.mark.frameworks


def test_two_ranks_train_and_one_resumes(service, client, tmp_path):
    def run(ranks, *arguments):
        torchrun(ranks, "tests/harness/trainers/torchrun_rank.py", service.url, tmp_path, *arguments)
        return [json.loads((tmp_path / f"{rank}-of-{ranks}.json").read_text()) for rank in range(ranks)]

    # 53 samples in steps of 26: the third leaves rank 1 without one, and the fourth is in the next epoch.
    first, second = run(2, "--batch-size=13", "--stop-after=4")
    (resumed,) = run(1, "--batch-size=26")

    torch.manual_seed(0)
    layer = torch.nn.Linear(12, 4)
    optimizer, order = torch.optim.SGD(layer.parameters(), lr=0.01), []
    with client.loader("train", framework="torch", batch_size=26) as loader:
        for batch in [*loader, *loader]:
            features = torch.nn.functional.adaptive_avg_pool2d(batch[0].float(), 2).flatten(1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(layer(features), batch[1][:, 0].long(), reduction="sum").backward()
            optimizer.step()
            order.append(batch.indices.tolist())

    assert [a + b for a, b in zip(first["seen"], second["seen"], strict=True)] + resumed["seen"] == order
    assert second["seen"][2] == [] and first["weights"] == second["weights"]
    np.testing.assert_allclose(resumed["weights"], layer.weight.detach(), atol=1e-5)
    assert first["counts"] == second["counts"] == resumed["counts"] == [14, 13, 13, 13]


def test_the_example_learns_on_two_ranks(service, tmp_path):
    arguments = (
        "train",
        "--control",
        service.url,
        "--epochs=15",
        "--batch-size=8",
        f"--dist-url=file://{tmp_path}/group",
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", torchrun(2, "examples/train_pytorch.py", *arguments))]
    assert len(losses) == 15 and losses[-1] < losses[0] / 2
