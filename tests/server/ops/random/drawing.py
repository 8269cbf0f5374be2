"""Many values from random operators."""

import numpy as np

import feedline


def draw(*nodes, batch_size=20_000, seed=1, runs=1):
    pipeline = feedline.Pipeline(batch_size, seed=seed)
    pipeline.set_outputs(*nodes)
    batches = [[output.as_array() for output in pipeline.run()] for _ in range(runs)]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
