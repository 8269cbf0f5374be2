"""One rank under torchrun. It trains for two epochs, or resumes or stops on the way, and reports what it saw."""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import distributed, nn

import feedline
from feedline.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy
from tests.support import recipe

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("folder", type=Path)
parser.add_argument("--batch-size", type=int)
parser.add_argument("--stop-after", type=int)
options = parser.parse_args()
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
checkpoint = options.folder / "checkpoint.pt"

loader = feedline.connect(options.url).loader("train", framework="torch", batch_size=options.batch_size)
meeting = f"file://{options.folder}/group-{world_size}"
distributed.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
torch.manual_seed(0)
model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
parallel, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.01)


def batches():
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        yield from loader


seen = []
for batch in batches():
    losses = nn.functional.cross_entropy(parallel(batch["images"].float()), batch[1][:, 0].long(), reduction="none")
    optimizer.zero_grad()
    # Summed over all ranks, so that the result does not depend on how many there are.
    (world_size * (losses * torch.from_numpy(batch.mask)).sum()).backward()
    optimizer.step()
    seen.append(batch.indices[batch.mask].tolist())
    if len(seen) == options.stop_after:
        if rank == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
        break

# As a script written for DALI validates: each rank's pipeline reads a shard.
shard = recipe(name="Reader", shard_id=rank, num_shards=world_size, pad_last_batch=True, batch_size=13)
counts = torch.zeros(4, dtype=torch.int64)
for step in DALIClassificationIterator(
    shard, reader_name="Reader", last_batch_policy=LastBatchPolicy.PARTIAL, service=options.url
):
    distributed.all_reduce(part := step[0]["label"].flatten().bincount(minlength=4))
    counts += part

report = {"seen": seen, "weights": model[2].weight.tolist(), "counts": counts.tolist()}
(options.folder / f"{rank}-of-{world_size}.json").write_text(json.dumps(report))
distributed.destroy_process_group()
