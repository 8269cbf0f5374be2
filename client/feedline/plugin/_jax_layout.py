"""Which devices get which pipeline's batch, and how the batches of a step become one JAX array."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError


class RowParts:
    """The parts that a sharding cuts the batch axis into. Devices along other mesh axes share a part.

    Attributes:
        count: How many there are, over all processes.
        local: This process's devices for each part that it holds, by the part's number, in order.
    """

    def __init__(self, sharding: Any) -> None:
        if not isinstance(sharding, jax.sharding.Sharding):
            raise ArgumentError(f"'sharding' must be a jax.sharding.Sharding, not {brief(sharding)}.")
        self._sharding = sharding
        probe = (len(sharding.device_set),) * max(1, len(getattr(sharding, "spec", ())))
        rows = sharding.shard_shape(probe)[0]
        self.count: int = probe[0] // rows
        local: dict[int, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(probe).items():
            local.setdefault((index[0].start or 0) // rows, []).append(device)
        self.local = dict(sorted(local.items()))

    def first_devices(self, pipelines: int) -> list[Any]:
        """Where each pipeline's batch goes first."""
        if len(self.local) % pipelines:
            raise ArgumentError(
                f"the sharding gives this process {len(self.local)} part(s) of each batch, which {pipelines} "
                "pipelines cannot share evenly. Pass one pipeline, or one for each part."
            )
        return [devices[0] for devices in self.local.values()][:: len(self.local) // pipelines]

    def ranks(self) -> dict[str, int]:
        """A loader's arguments for this process. Processes that hold the same parts must read the same samples."""
        return {"rank": min(self.local) // len(self.local), "world_size": self.count // len(self.local)}

    def join(self, name: str, batches: Sequence[Any]) -> Any:
        _require_one_shape(name, batches)
        cuts = len(self.local) // len(batches)
        rows, odd = divmod(len(batches[0]), cuts)
        shape = (rows * self.count, *batches[0].shape[1:])
        try:
            if odd:
                raise ValueError(f"{len(batches[0])} rows cannot be cut into {cuts} equal parts")
            indices = self._sharding.addressable_devices_indices_map(shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise ArgumentError(
                f"output '{name}' of shape {batches[0].shape} does not fit the sharding: {error}"
            ) from None
        shards = []
        for number, devices in enumerate(self.local.values()):
            batch, start = batches[number // cuts], number % cuts * rows
            for device in devices:
                whole = cuts == 1 and all(axis == slice(None) for axis in indices[device][1:])
                shard = batch if whole else batch[start : start + rows, *indices[device][1:]]
                shards.append(jax.device_put(shard, device))
        return jax.make_array_from_single_device_arrays(shape, self._sharding, shards)


def stack(name: str, batches: Sequence[Any]) -> Any:
    """Along a new first axis, as `jax.pmap` takes them. Batches on devices of their own stay there."""
    _require_one_shape(name, batches)
    devices = [batch.device for batch in batches]
    if len(set(devices)) < len(devices):
        return jax.numpy.stack([jax.device_put(batch, devices[0]) for batch in batches])
    mesh = jax.sharding.Mesh(np.array(devices), ("device",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("device"))
    shape = (len(batches), *batches[0].shape)
    return jax.make_array_from_single_device_arrays(shape, sharding, [batch[None] for batch in batches])


def _require_one_shape(name: str, batches: Sequence[Any]) -> None:
    if len(kinds := sorted({f"{batch.dtype}{list(batch.shape)}" for batch in batches})) > 1:
        raise DataError(f"output '{name}' is {' and '.join(kinds)} in different pipelines. Make them alike.")
