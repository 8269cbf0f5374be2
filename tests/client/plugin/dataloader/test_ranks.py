"""Real ranks, each with a private service."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.plugin.dataloader.comparing import rows
from tests.client.plugin.launching import torchrun, trainer_environment

pytestmark = pytest.mark.frameworks

HERE = Path(__file__).parent


def reports(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def merged(first, second):
    """The rows of two ranks' batches, step by step."""
    return [tuple(row) for batch in itertools.chain(*zip(first, second, strict=True)) for row in batch]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    torchrun(2, HERE / "ranks_script.py", folder := tmp_path_factory.mktemp("ranks"))
    return reports(folder)


def test_two_ranks_read_each_sample_once_and_one_resumes(ranks, shuffled, epochs):
    first, second = ranks
    assert list(map(merged, first["epochs"], second["epochs"])) == epochs[:2]
    assert merged(first["by sampler"], second["by sampler"]) == epochs[1]
    assert list(map(tuple, first["whole"])) == epochs[0]
    loader = shuffled(seed=None)
    loader.load_state_dict(second["state"])
    assert rows(loader) == epochs[2][8:]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("name", "rank 0 reads 'Draws-21', and rank 1 reads 'Draws-22'"),
        ("seed", "rank 0 has .*seed 0.*rank 1 has .*seed 1.*one seed"),
        ("batch size", "batch_size 4.*batch_size 5"),
        ("samples", "seed any random split"),
        ("start", r"start \[2, 8\].*start \[0, 0\].*load_state_dict"),
    ],
)
def test_ranks_that_differ_are_refused(ranks, case, message):
    assert ranks[0][case] is None and re.search(message, ranks[1][case])


def test_a_divided_loader_that_one_rank_reads_alone_is_refused(ranks):
    assert re.search("only 1 of them began.*world_size=1", ranks[0]["alone"])


ENDS_FIRST = """
import os, socket
import torch.distributed as dist
from feedline.plugin.pytorch import DataLoader

listener = socket.create_server(("127.0.0.1", 0))
port, rank = listener.getsockname()[1], int(bool(host := os.fork()))
store = dist.TCPStore("127.0.0.1", port, 2, not rank, master_listen_fd=listener.close() if rank else listener.detach())
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
loader = DataLoader(range(12), 2, num_workers=1)
read = [next(batches := iter(loader))]
if rank:
    assert os.waitpid(host, 0)[1] == 0
print(*(int(number) for batch in (*read, *batches) for number in batch), flush=True)
"""


def test_a_rank_reads_on_when_the_one_that_has_the_groups_store_has_ended():
    said = subprocess.check_output([sys.executable, "-c", ENDS_FIRST], env=trainer_environment(), text=True)
    assert sorted(map(int, said.split())) == list(range(12))


def test_lightning_forks_its_ranks_after_the_loader_is_made(tmp_path, epochs):
    command = [sys.executable, HERE / "lightning_script.py", tmp_path]
    subprocess.run(command, check=True, env=trainer_environment(), cwd=tmp_path)
    assert list(map(merged, *reports(tmp_path))) == epochs[:2]
