"""python first_batches.py URL TRANSPORT PIPELINE...: saves each pipeline's first batch beside its JSON file."""

import sys
from pathlib import Path

import numpy as np

import feedline

url, transport, *files = sys.argv[1:]
client = feedline.connect(url)
for file in map(Path, files):
    client.register(file.stem, feedline.Pipeline.deserialize(filename=file))
    # A new installation compiles its loops for the first batch.
    with client.loader(file.stem, transport=transport, timeout=600) as loader:
        np.savez(file.with_suffix(".npz"), *next(iter(loader)))
