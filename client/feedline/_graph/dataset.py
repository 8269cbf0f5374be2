"""`fn.readers.dataset`"""

from collections.abc import Sequence
from typing import Any

from feedline._code.bundle import Bundle
from feedline._core.schema import brief
from feedline._graph.nodes import DataNode, add_node, at_the_callers_line
from feedline._graph.python_function import declared_outputs
from feedline._graph.user_code import path_of
from feedline.errors import ArgumentError


def dataset(
    dataset: Any,
    keys: Sequence[str | int] | str | int | None = None,
    *,
    output_layouts: str | Sequence[str] | None = None,
    output_dtypes: Any = None,
    output_ndims: int | Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """Read a map-style data set, such as PyTorch's or Hugging Face's. docs/guides/custom-code.md has the rules.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. It is called in a pool of processes.
        keys: What to take from each sample: a dictionary's keys or a tuple's positions, with a node for each.
            "image.bytes" reaches into a nested dictionary. Without it, the sample is the one output.
        output_layouts: One layout for all outputs, or a list for the first ones.
        output_dtypes: One type for all outputs, or one for each.
        output_ndims: Likewise, their numbers of axes. What is not declared is learnt from the first good sample.
        options: Those of every reader, such as `random_shuffle` and `name`; and `timeout`.
    """
    with at_the_callers_line("fn.readers.dataset"):
        listed = [keys] if isinstance(keys, str | int) else keys
        if listed is not None and not (listed and all(isinstance(key, str | int) for key in listed)):
            raise ArgumentError(f"'keys' must be one or more names or positions, not {brief(keys)}.")
        args = declared_outputs(len(listed or [None]), output_layouts, output_dtypes, output_ndims)
        args |= _described(dataset) | {"keys": listed and list(map(str, listed))}
    results = add_node("readers.dataset", [], options | args)
    first = results[0] if isinstance(results, list) else results
    first._call.code = dataset
    return [first] if isinstance(keys, list | tuple) and len(keys) == 1 else results


def collated_batches(dataset: Any, bundle: Bundle, **options: Any) -> DataNode:
    """A node whose first row is a whole batch, as `encode` writes it.

    `bundle` holds a dictionary of `dataset`, `collate_fn`, `worker_init_fn` and `is_batched`. If a sampler has made
    `dataset` a Subset, `whole` is what `get_worker_info` shows in its place.
    """
    args = declared_outputs(1, None, "uint8", 1) | _described(dataset)
    node = add_node("readers.dataset", [], options | args | {"collate": True})
    node._call.code = bundle
    return node


def _described(dataset: Any) -> dict[str, Any]:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")) or isinstance(dataset, str | type):
        raise ArgumentError(f"the data set must be an object with __len__ and __getitem__, not {brief(dataset)}.")
    if not (samples := len(dataset)):
        raise ArgumentError(f"the {type(dataset).__name__} has no samples.")
    return {"dataset": path_of(dataset), "samples": samples}
