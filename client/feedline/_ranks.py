"""Finds out which of how many trainers this one is."""

import os
import sys

from feedline._schema import check_value
from feedline.errors import ArgumentError


def resolve_ranks(rank: int | None, world_size: int | None, reader_shards: int) -> tuple[int, int]:
    if reader_shards > 1:
        if rank not in (None, 0) or world_size not in (None, 1):
            raise ArgumentError(
                f"the reader already cuts the data set into {reader_shards} shards, and ranks would divide it again. "
                "Remove num_shards from the reader, or rank and world_size from the loader."
            )
        return 0, 1
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found = _from_torch() or _from_environment()
        if found is None and rank is None and world_size is not None:
            raise ArgumentError(f"world_size is {world_size}, but nothing says which rank this is. Pass rank too.")
        rank = (found or (0, 1))[0] if rank is None else rank
        world_size = (found or (0, 1))[1] if world_size is None else world_size
    count = check_value("world_size", world_size, "int", minimum=1)
    return check_value("rank", rank, "int", minimum=0, maximum=count - 1), count


def _from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank and not world_size:
        return None
    if not rank or not world_size:
        present, absent = ("RANK", "WORLD_SIZE") if rank else ("WORLD_SIZE", "RANK")
        raise ArgumentError(f"{present} is set and {absent} is not. Set both, or pass rank and world_size.")
    try:
        return int(rank), int(world_size)
    except ValueError:
        raise ArgumentError(f"RANK and WORLD_SIZE must be integers, not {rank!r} and {world_size!r}.") from None
