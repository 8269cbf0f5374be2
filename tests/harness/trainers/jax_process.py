"""One of two JAX processes with a device each. It prints its part of a first batch, and the whole batch's shape."""

import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline
from feedline.plugin.jax import DALIGenericIterator

url, address, number = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_collectives_implementation", None)  # none is used, and they would listen on the network
jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
mesh = Mesh(np.array(jax.devices()), ("data",))
divided, replicated = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())

with feedline.connect(url).loader("train", framework="jax", device=divided) as loader:
    batch = next(iter(loader))
report = {"loader": [batch.indices.tolist(), batch["labels"].shape]}
for name, sharding in (("divided", divided), ("replicated", replicated)):
    with DALIGenericIterator("train", ["images", "labels"], sharding=sharding, service=url) as iterator:
        labels = next(iterator)["labels"]
    report[name] = [np.ravel(labels.addressable_data(0)).tolist(), labels.shape]
print(json.dumps(report))
