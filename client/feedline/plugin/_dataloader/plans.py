"""The two ways to make a data set's batches: as a graph of Feedline's operators, or by its own Python."""

import contextvars
import hashlib
import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from feedline._arrays.batch import Batch
from feedline._code.bundle import Bundle
from feedline._code.decoding import decode
from feedline._core.settings import MAX_QUEUE_DEPTH
from feedline._graph.dataset import collated_batches
from feedline.pipeline import Pipeline
from feedline.plugin._dataloader.order import Order

# Labels and the like are copied, so that a list of them kept for a metric holds none of the worker's slots.
_COPIED_BYTES = 1 << 16
_LEAST_SLOTS = 2

# A data set, or a module that it comes from, may hold its own loader.
is_bundling = contextvars.ContextVar("is_bundling", default=False)


@dataclass(frozen=True)
class Work:
    """What a loader's attributes ask for, as they are at one moment."""

    dataset: Any
    order: Order
    batch_size: int | None
    collate_fn: Callable[..., Any] | None
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    prefetch_factor: int | None
    timeout: float

    @property
    def name(self) -> str:
        """It says little enough to stay the same through edits and runs."""
        entries = len(self.dataset if self.order.indices is None else self.order.indices)
        return f"{re.sub(r'[^A-Za-z0-9_]', '_', type(self.dataset).__name__)[:100]}-{entries}"


@dataclass(frozen=True)
class Plan:
    key: str  # equal for plans that register the same
    outputs: list[Any] = field(repr=False)
    unpack: Callable[[Batch], Any]
    steps: list[str] | None = None  # those of a native plan

    def pipeline(self, batch_size: int, depth: dict[str, int] | None) -> Pipeline:
        pipeline = Pipeline(batch_size, prefetch_queue_depth=depth)
        pipeline.set_outputs(*self.outputs)
        return pipeline


def native_plan(work: Work, checksums: bool | None) -> Plan | str:
    """Or a sentence that says what prevents it."""
    if work.batch_size is None:
        return "batch_size is None."
    if work.collate_fn not in (None, default_collate):
        return "The loader has a collate_fn of its own."
    if "torchvision" not in sys.modules:
        return f"The data set is a {type(work.dataset).__name__}, which is not torchvision's ImageFolder."
    recipe = importlib.import_module("feedline.plugin._torchvision").native_recipe(work.order.entries(work.dataset))
    if isinstance(recipe, str):
        return recipe
    outputs, tensor_class = recipe.outputs(**work.order.reader_options(), checksums=checksums), recipe.tensor_class

    def unpack(batch: Batch) -> list[Any]:
        images, labels = batch
        return [images.as_subclass(tensor_class) if tensor_class else images, labels]

    return Plan(_key(outputs, tensor_class), list(outputs), unpack, recipe.steps)


def python_plan(work: Work) -> Plan:
    entries = work.order.entries(work.dataset)
    parts = {"dataset": entries, "collate_fn": work.collate_fn, "worker_init_fn": work.worker_init_fn}
    parts |= {"is_batched": work.batch_size is not None, "whole": work.dataset}
    token = is_bundling.set(True)
    try:
        bundle = Bundle(parts, f"the {type(work.dataset).__name__}, with its collate_fn and worker_init_fn,")
    finally:
        is_bundling.reset(token)
    limit = {"timeout": work.timeout} if work.timeout else {}
    outputs = [collated_batches(entries, bundle, **work.order.reader_options(), **limit)]
    return Plan(
        _key(outputs, bundle.pieces), outputs, lambda batch: decode(batch[0][0], bundle.own_class, _COPIED_BYTES)
    )


def queue_depth(processes: int, prefetch_factor: int | None) -> dict[str, int]:
    """Finished batches wait in slots, so that the processes go on while the trainer is busy."""
    slots = max(_LEAST_SLOTS, ((prefetch_factor or 2) - 1) * processes)
    return {"cpu_size": min(processes, MAX_QUEUE_DEPTH), "gpu_size": min(slots, MAX_QUEUE_DEPTH)}


def _key(outputs: Any, extra: object) -> str:
    pipeline = Pipeline(1)
    pipeline.set_outputs(*outputs)
    nodes = [{key: value for key, value in node.items() if key != "source"} for node in pipeline.to_dict()["nodes"]]
    return hashlib.sha256(ascii([nodes, extra]).encode()).hexdigest()
