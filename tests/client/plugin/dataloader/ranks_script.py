"""One rank under torchrun, with a private service. It writes what it saw to FOLDER/RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DistributedSampler

import feedline
from feedline.plugin._dataloader import agreement
from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.comparing import rows
from tests.client.plugin.dataloader.samples import Draws


def shuffled(dataset=None, **options):
    return DataLoader(**{"dataset": dataset or Draws(), "batch_size": 4, "shuffle": True, "num_workers": 2} | options)


def in_turn(loader):
    """Rank 0 reads all before rank 1 does. Returns this rank's error."""
    error = None
    for turn in range(2):
        try:
            if turn == rank:
                list(loader)
        except feedline.StateError as caught:
            error = str(caught)
        dist.barrier()
    return error


folder = Path(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=int(os.environ["RANK"]), world_size=2)
rank, seen = dist.get_rank(), {}

loader = shuffled(seed=5)
if rank == 0:
    next(iter(loader))
    seen["whole"] = rows(shuffled(seed=5, world_size=1))
seen["epochs"] = [[rows([batch]) for batch in loader] for _ in range(2)]
next(iter(loader))
seen["state"] = loader.state_dict()

sampler = DistributedSampler(Draws(), seed=5)
by_sampler = shuffled(shuffle=None, sampler=sampler)
sampler.set_epoch(1)
seen["by sampler"] = [rows([batch]) for batch in by_sampler]

ranks = {"rank": rank, "world_size": 2}
seen["name"] = in_turn(shuffled(Draws(21 + rank), **ranks))
seen["seed"] = in_turn(shuffled(seed=rank, **ranks))
seen["batch size"] = in_turn(shuffled(batch_size=4 + rank, **ranks))
seen["samples"] = in_turn(shuffled(Draws(scale=1 + rank), **ranks))
half_resumed = shuffled(seed=5, **ranks)
if rank == 0:
    half_resumed.load_state_dict(seen["state"])
seen["start"] = in_turn(half_resumed)

agreement._LATE_RANK_SECONDS = 0.2
seen["alone"] = in_turn(shuffled())

(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
