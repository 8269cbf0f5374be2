"""Finds out which of how many trainers this one is."""

import contextlib
import os
import sys
from types import ModuleType

from feedline._core.schema import check_value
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
        found = _announced()
        if found is None and rank is None and world_size is not None:
            raise ArgumentError(f"world_size is {world_size}, but nothing says which rank this is. Pass rank too.")
        rank = (found or (0, 1))[0] if rank is None else rank
        world_size = (found or (0, 1))[1] if world_size is None else world_size
    count = check_value("world_size", world_size, "int", minimum=1)
    return check_value("rank", rank, "int", minimum=0, maximum=count - 1), count


def known_ranks() -> tuple[int, int] | tuple[None, None]:
    """What a launcher or a process group has said so far."""
    with contextlib.suppress(ArgumentError):
        if (found := _announced()) and 0 <= found[0] < found[1]:
            return found
    return None, None


def group_may_follow(rank: int | None, world_size: int | None) -> bool:
    """Whether nothing gives the ranks yet, so that a process group started later should."""
    if rank is not None or world_size is not None or os.environ.get("RANK") or _from_torch():
        return False
    return _launched_by_lightning() if os.environ.get("WORLD_SIZE") else not _from_jax()


def torch_distributed() -> ModuleType | None:
    """That module, if the program has started a process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _announced() -> tuple[int, int] | None:
    return _from_torch() or _from_environment() or _from_jax()


def _launched_by_lightning() -> bool:
    """Its own launcher sets WORLD_SIZE and LOCAL_RANK, but not RANK."""
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    return "LOCAL_RANK" in os.environ and any(package in sys.modules for package in packages)


def _from_jax() -> tuple[int, int] | None:
    jax = sys.modules.get("jax")
    if jax and getattr(jax.distributed, "is_initialized", bool)():  # older releases cannot tell
        return jax.process_index(), jax.process_count()
    return None


def _from_torch() -> tuple[int, int] | None:
    if distributed := torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank and not world_size:
        return None
    if not rank and _launched_by_lightning():
        raise ArgumentError(
            "WORLD_SIZE is set and RANK is not, and Lightning has not started its process group yet. "
            "Use the loader only once `fit` has begun, or pass rank and world_size."
        )
    if not rank or not world_size:
        present, absent = ("RANK", "WORLD_SIZE") if rank else ("WORLD_SIZE", "RANK")
        raise ArgumentError(f"{present} is set and {absent} is not. Set both, or pass rank and world_size.")
    try:
        return int(rank), int(world_size)
    except ValueError:
        raise ArgumentError(f"RANK and WORLD_SIZE must be integers, not {rank!r} and {world_size!r}.") from None
