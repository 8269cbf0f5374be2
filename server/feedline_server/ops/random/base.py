"""Where every random operator gets its draws."""

import numpy as np

from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import Arg, Operator


class RandomOperator(Operator):
    seed: int = Arg("int", "Replaces the pipeline's seed. Operators with the same `seed` draw alike.", -1, minimum=-1)
    draw_group: str | None = Arg(
        "str", "Beyond DALI: a name. Operators that share it draw alike, from the pipeline's seed."
    )

    # Its place among the graph's random nodes as they were written, so no rewrite can change a draw.
    # A group has the place of its first node.
    ordinal: int

    def sample_keys(self, batch: Batch) -> np.ndarray:
        return self.keys_of(batch.task)

    def keys_of(self, task: Task) -> np.ndarray:
        seed, stream = (task.seed, self.ordinal) if self.seed < 0 else (self.seed, rng.OWN_SEED_STREAM)
        return rng.derive(rng.epoch_keys(seed, stream, task.epochs), task.positions)
