"""One of two ranks under torchrun. It makes all the runs of the tests, since importing transformers is slow."""

import gc
import json
import os
import sys
from pathlib import Path

from torch import distributed

from tests.client.plugin.huggingface import runs

url, folder, one_rank = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
rank = int(os.environ["RANK"])
distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
gc.freeze()  # each run collects garbage
scratch, results = folder / "scratch", {}

for kind in ("dataset", "loader"):
    results[f"train {kind}"] = runs.train(url, folder / kind, kind, batch_size=2)
    for step in (2, 3, 4) if kind == "dataset" else (4,):
        results[f"resume {kind} {step}"] = runs.train(
            url, scratch, kind, folder / kind / f"checkpoint-{step}", batch_size=2
        )
results["from one rank"] = runs.train(url, scratch, resume=one_rank / "checkpoint-1", batch_size=2, service=url)
results["unequal rows"] = runs.train(url, scratch, batch_size=4, accumulation=1)
results["counted"] = runs.train(url, scratch, model=runs.Counted, batch_size=2)

for kind in ("dataset", "dataloader", "loader"):
    for model in (runs.Mean, runs.Counted):
        results[f"evaluate {kind} {model.__name__}"] = runs.evaluate(url, scratch, kind, model, batch_size=2)

for kind in ("dataloader", "loader"):
    results[f"accelerate {kind}"] = runs.accelerated(url, folder / f"accelerate-{kind}", kind, 2)
    for done in (4, 6, 10):
        results[f"accelerate {kind} {done}"] = runs.accelerated(url, folder / f"accelerate-{kind}", kind, 2, done, True)
results["gather"] = [
    runs.gather_last_step(2),
    runs.gather_last_step(4),
    runs.gather_last_step(4, bad=17),
]
results["gradients"] = [runs.gradients_of_last_batches(url, *loop) for loop in ((1, 1), (1, 2), (3, 1))]

(folder / f"{rank}.json").write_text(json.dumps(results))
distributed.destroy_process_group()
