"""Matches the shapes and dtypes declared for a FeedlineDataset with its pipeline's outputs.

What the graph shows is checked when the dataset is made, and the rest on each batch. A structure is handled as a
list of paths to its leaves in written order, since `tf.nest` would sort a dictionary's keys.
"""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline.plugin.tf._sources import Output
from feedline.types import DALIDataType, to_numpy_type

Shape = tuple[int | None, ...]
Path = tuple[Any, ...]


@dataclass(frozen=True)
class _Column:
    """One output, as it was declared. `shape` starts with the batch's axis, unless it omits a batch of one."""

    label: str
    dtype: np.dtype
    shape: Shape | None  # None if not even the number of axes is known
    batch_size: int

    def shape_for(self, came: Shape, error: type[FeedlineError], hint: str = "") -> Shape:
        fitted = came if self.shape is None else _fit(self.shape, came, keep_first=self.batch_size > 1)
        if fitted is None:
            raise error(
                f"{self.label} is declared with the shape {self.shape}, but the pipeline gives {came}. "
                + (hint or "A shape starts with the batch's axis, and None stands for any extent.")
            )
        return fitted

    def require_dtype(self, came: np.dtype, error: type[FeedlineError]) -> None:
        if came != self.dtype:
            raise error(
                f"{self.label} is declared as {self.dtype}, but the pipeline gives {came}. "
                f"Declare tf.{came}, or convert it with fn.cast."
            )


class Signature:
    """`sizes` are the numbers of rows that batches can have, or None if those are not known.

    Messages number the outputs from `first`.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        batch_size: int,
        sizes: set[int] | None,
        shapes: Any,
        dtypes: Any,
        first: int = 0,
    ) -> None:
        self._layout, given_shapes, given_dtypes = _declarations(outputs, shapes, dtypes)
        self._positions = _positions([output.name for output in outputs], list(given_shapes))
        self._columns: dict[Path, _Column] = {}
        rows = max(sizes) if sizes and len(sizes) == 1 else None
        for path, position in self._positions.items():
            output = outputs[position]
            label = f"output {first + position} ('{output.name}')"
            dtype, shape = _as_dtype(given_dtypes[path], label), as_shape(given_shapes[path], label)
            if (dtype := output.dtype if dtype is None else dtype) is None:
                raise ArgumentError(f"the dtype of {label} depends on the inputs. Give output_dtypes.")
            inferred = None if output.shape is None else (rows, *output.shape)
            column = self._columns[path] = _Column(label, dtype, inferred if shape is None else shape, batch_size)
            if output.dtype is None or output.shape is None:
                continue
            column.require_dtype(output.dtype, ArgumentError)
            column.shape_for((max(sizes) if sizes else None, *output.shape), ArgumentError)
            if sizes:
                hint = "That is an epoch's last batch. Declare None as the first extent, or choose another last_batch."
                column.shape_for((min(sizes), *output.shape), ArgumentError, hint)

    @property
    def element_spec(self) -> Any:
        return _rebuild(self._layout, {path: tf.TensorSpec(c.shape, c.dtype) for path, c in self._columns.items()})

    def element(self, arrays: Sequence[np.ndarray]) -> Any:
        """The outputs of one batch, checked, in their declared shapes and structure."""
        leaves = {}
        for path, column in self._columns.items():
            array = arrays[self._positions[path]]
            column.require_dtype(array.dtype, DataError)
            leaves[path] = array.reshape(column.shape_for(array.shape, DataError))  # type: ignore[arg-type]
        return _rebuild(self._layout, leaves)


def _declarations(outputs: Sequence[Output], shapes: Any, dtypes: Any) -> tuple[Any, dict[Path, Any], dict[Path, Any]]:
    """The structure that elements take, and the shape and dtype (or None) declared at each of its leaves."""
    count = len(outputs)
    given_dtypes = {} if dtypes is None else dict(_leaves(dtypes, lambda *_: False))
    # `(None, None)` is one shape with two axes, unless outputs are expected inside it.
    nests = {path[:depth] for path in given_dtypes for depth in range(len(path))} | ({()} if count > 1 else set())

    def is_shape(path: Path, items: Sequence[Any]) -> bool:
        extents = [item for item in items if item is not None]
        return all(isinstance(item, numbers.Number) for item in extents) if extents else path not in nests

    given_shapes = {} if shapes is None else dict(_leaves(shapes, is_shape))
    for argument, value, found in (("output_dtypes", dtypes, given_dtypes), ("output_shapes", shapes, given_shapes)):
        if value is not None and len(found) != count:
            names = [output.name for output in outputs]
            raise ArgumentError(f"{argument} describes {len(found)} outputs, but the dataset has {count}: {names}.")
    if given_dtypes and given_shapes:
        if count == 1:  # where a tuple of one and its item mean the same
            given_shapes = dict(zip(given_dtypes, given_shapes.values(), strict=True))
        if given_shapes.keys() != given_dtypes.keys():
            raise ArgumentError(
                f"output_shapes and output_dtypes must nest alike, but they are {brief(shapes)} and {brief(dtypes)}."
            )
    layout = dtypes if given_dtypes else shapes if given_shapes else None if count == 1 else (None,) * count
    paths = list(given_dtypes or given_shapes or dict(_leaves(layout, lambda *_: False)))
    return layout, {path: given_shapes.get(path) for path in paths}, {path: given_dtypes.get(path) for path in paths}


def _positions(names: Sequence[str], paths: Sequence[Path]) -> dict[Path, int]:
    """A key that is an output's name takes that output. The other leaves take the rest in order."""
    named: dict[Path, int] = {}
    for path in paths:
        if path and path[-1] in names and names.index(path[-1]) not in named.values():
            named[path] = names.index(path[-1])
    rest = (position for position in range(len(names)) if position not in named.values())
    return {path: named[path] if path in named else next(rest) for path in paths}


def _leaves(value: Any, is_leaf: Callable[[Path, Sequence[Any]], bool], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not is_leaf(path, value)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, is_leaf, (*path, key))
    else:
        yield path, value


def _rebuild(layout: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """Lists become tuples, because tf.data takes a list for a tensor."""
    if path in leaves:
        return leaves[path]
    if isinstance(layout, Mapping):
        return {key: _rebuild(item, leaves, (*path, key)) for key, item in layout.items()}
    items = [_rebuild(item, leaves, (*path, index)) for index, item in enumerate(layout)]
    return type(layout)(*items) if hasattr(layout, "_fields") else tuple(items)


def _as_dtype(value: Any, label: str) -> np.dtype | None:
    if value is None:
        return None
    try:
        if isinstance(value, DALIDataType):
            return np.dtype(to_numpy_type(value))
        if not isinstance(value, numbers.Number):  # TensorFlow would take a number for a member of its enumeration
            return np.dtype(tf.as_dtype(value).as_numpy_dtype)
    except TypeError:
        pass
    raise ArgumentError(f"the dtype of {label} must be one such as tf.float32, not {brief(value)}.")


def as_shape(value: Any, label: str) -> Shape | None:
    try:
        shape = tf.TensorShape(value)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"the shape of {label} must list extents, each 0 or more or None, not {brief(value)}."
        ) from None
    return None if shape.rank is None else tuple(shape.as_list())


def _fit(declared: Shape, came: Shape, keep_first: bool = False) -> Shape | None:
    """`declared` with its gaps filled from `came`, if the two differ only by extents of 1.

    None in `came` is an extent that is not known yet. With `keep_first` the first axes must match each other, or
    a last batch of one row could change what the axes mean.
    """
    if not declared and not came:
        return ()
    matches = declared and came and (declared[0] is None or came[0] in (None, declared[0]))
    if matches and (rest := _fit(declared[1:], came[1:])) is not None:
        return (came[0], *rest)
    if keep_first:
        return None
    if came and came[0] in (1, None) and (rest := _fit(declared, came[1:])) is not None:
        return rest
    if declared and declared[0] == 1 and (rest := _fit(declared[1:], came)) is not None:
        return (1, *rest)
    return None
