"""reshape, reinterpret, squeeze, expand_dims, per_frame, copy and check_output: new descriptions of the same memory."""

from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Needs, Output, ViewOperator, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import chosen_axes, fitting_layout, layout_with, numbered_axes, shown
from feedline_server.ops.common.convert import round_half_away


class View(ViewOperator):
    data = Input("Any tensors.")
    result = Output("The same memory: nothing is copied.")

    def shapes(self, batch: Batch, *inputs: Any, **_: Any) -> np.ndarray:
        return inputs[0].shapes


@operator("copy")
class Copy(View):
    """Give the input unchanged. No operator writes to its input, so nothing needs to be copied."""

    def infer(self, source: Spec) -> Spec:
        return source


@operator("per_frame")
class PerFrame(View):
    """Name the first axis F, so that filters, warps and colour operators take one of these values for each frame."""

    replace: bool = Arg("bool", "Rename the first axis if it has another name, which is otherwise an error.", False)

    def infer(self, source: Spec) -> Spec:
        if not source.ndim:
            raise ArgumentError("the input is a scalar, so it has no axis of frames.")
        if source.layout[:1] not in ("", "F") and not self.replace:
            raise ArgumentError(f"the input's layout is {source.layout!r}. Pass replace=True to rename its first axis.")
        return replace(source, layout="F" + (source.layout[1:] or "*" * (source.ndim - 1)))


@operator("reshape")
class Reshape(View):
    """Give each sample another shape or layout. The elements keep their number and their order."""

    data = Input("Any tensors.")
    shape_input = Input("In place of `shape`.", optional=True, host_needs=Needs.DATA)

    shape: PerSample = Arg("int", "The new shape. One negative extent takes what is left.", many=True, per_sample=True)
    rel_shape: PerSample = Arg(
        "float",
        "The new extents as multiples of the old ones, rounded. A negative one takes what is left.",
        many=True,
        per_sample=True,
    )
    src_dims: PerSample = Arg(
        "int",
        "For each new axis, the old one whose extent it takes or `rel_shape` multiplies; -1 stands for an extent of 1.",
        many=True,
        per_sample=True,
        minimum=-1,
    )
    layout: str | None = Arg("str", "The new layout. By default it is kept if the number of axes is.")

    dtype: np.dtype | None = None

    def check(self) -> None:
        self.refuse_together("shape", "rel_shape")
        if len(self.node.inputs) > 1:
            if self.shape.given or self.rel_shape.given:
                raise ArgumentError("the shape is given both as an input and as an argument. Give one of them.")
            self.shape = PerSample.of_input("shape_input", self.node.inputs[1])
        elif not {"shape", "rel_shape", "src_dims", "layout", "dtype"} & set(self.node.args):
            raise ArgumentError("it would change nothing. Give 'shape', 'rel_shape', 'src_dims' or 'layout'.")

    def infer(self, *inputs: Spec) -> Spec:
        source = inputs[0]
        if len(inputs) > 1:
            if inputs[1].dtype.kind not in "iu":
                raise ArgumentError(f"the input that gives the shape is {inputs[1].dtype}, and must hold integers.")
            self.shape.supplied_by(inputs[1])
        shapes = self._reshaped(None, source.extents(), source.dtype)
        kept = source.layout if shapes.shape[1] == source.ndim else ""
        layout = fitting_layout(kept if self.layout is None else self.layout, shapes.shape[1])
        return Spec.from_extents(source.dtype if self.dtype is None else self.dtype, shapes, layout)

    def shapes(self, batch: Batch, *inputs: Extents) -> np.ndarray:
        return self._reshaped(batch, inputs[0].shapes.astype(np.float64), inputs[0].dtype)

    def _reshaped(self, batch: Batch | None, old: np.ndarray, dtype: np.dtype) -> np.ndarray:
        growth = 1 if self.dtype is None else dtype.itemsize / self.dtype.itemsize
        count = old.prod(axis=1, keepdims=True) * growth
        asked = self._asked(batch, old, growth)
        free = asked < 0
        refuse_rows(free.sum(axis=1) > 1, lambda row: f"only one extent may be negative, not {shown(asked[row])}.")
        with np.errstate(over="ignore", invalid="ignore"):
            fixed = np.where(free, 1, asked).prod(axis=1, keepdims=True)
            new = np.where(free, np.floor(count / np.maximum(fixed, 1)), asked)
            misfit = np.abs(new.prod(axis=1, keepdims=True) - count) > 0
        as_type = "" if growth == 1 else f" as {self.dtype}"
        refuse_rows(
            misfit,
            lambda row: (
                f"{dtype} of shape {shown(old[row])} has {count[row, 0]:.15g} elements{as_type}, "
                f"which do not fit the shape {shown(asked[row])}."
            ),
        )
        return new

    def _asked(self, batch: Batch | None, old: np.ndarray, growth: float) -> np.ndarray:
        if self.shape.given:
            self.shape.known_length()
            return np.trunc(self.shape.values(batch))
        if self.src_dims.given:
            old = self._picked(batch, old)
        elif not self.rel_shape.given:
            # The last axis takes up a change in the size of the elements.
            return np.concatenate([old[:, :-1], np.floor(old[:, -1:] * growth)], axis=1)
        if not self.rel_shape.given:
            return old
        rank, factors = self.rel_shape.known_length(), self.rel_shape.values(batch)
        if rank == old.shape[1] + 1 and not self.src_dims.given:
            refuse_rows(factors[:, -1] >= 0, lambda row: "an axis that 'rel_shape' adds must have a negative factor.")
            old = np.concatenate([old, np.ones((len(old), 1))], axis=1)
        if rank > old.shape[1] or (self.src_dims.given and rank != old.shape[1]):
            raise ArgumentError(f"'rel_shape' has {rank} factors for {old.shape[1]} axes.")
        return np.where(factors < 0, -1, round_half_away(factors * old[:, :rank]))

    def _picked(self, batch: Batch | None, old: np.ndarray) -> np.ndarray:
        self.src_dims.known_length()
        axes = self.src_dims.values(batch)
        refuse_rows(
            axes >= old.shape[1],
            lambda row: f"'src_dims' is {shown(axes[row])}, but the input has {old.shape[1]} axes.",
        )
        choices = np.concatenate([old, np.ones((len(old), 1))], axis=1)
        return np.where(np.isnan(axes), np.nan, np.take_along_axis(choices, np.nan_to_num(axes).astype(np.int64), 1))


@operator("reinterpret")
class Reinterpret(Reshape):
    """Take each sample's bytes as another type, shape or layout. Without a new shape the last axis adapts."""

    dtype: np.dtype | None = Arg("dtype", "The type to take the bytes as.")


@operator("squeeze")
class Squeeze(View):
    """Remove axes of extent 1. A sample without elements may lose any axis, as long as it stays empty."""

    axes: PerSample = Arg("int", "The axes to remove.", many=True, per_sample=True)
    axis_names: str | None = Arg("str", "The axes to remove, by their names.")

    def check(self) -> None:
        self.refuse_together("axes", "axis_names")
        if not self.axes.given and self.axis_names is None:
            raise ArgumentError("give the axes to remove, as 'axes' or 'axis_names'.")

    def infer(self, source: Spec) -> Spec:
        removed = chosen_axes(self.axes, self.axis_names, None, source.ndim, source.layout)
        if removed is None:
            return Spec(source.dtype, (None,) * (source.ndim - self.axes.known_length()))
        layout = "".join(name for axis, name in enumerate(source.layout) if axis not in removed)
        return Spec.from_extents(source.dtype, _without(source.extents(), removed), layout)

    def shapes(self, batch: Batch, source: Extents) -> np.ndarray:
        old = source.shapes
        removed = chosen_axes(self.axes, self.axis_names, batch, old.shape[1], source.layout)
        assert removed is not None
        return _without(old, removed)


def _without(old: np.ndarray, removed: np.ndarray) -> np.ndarray:
    kept = np.ones(old.shape, bool)
    np.put_along_axis(kept, removed, False, 1)
    new = old[kept].reshape(len(old), old.shape[1] - removed.shape[1])
    # Where the graph does not show the other extents, one of them may yet be 0.
    holds_elements = new.prod(axis=1, keepdims=True) > 0
    refuse_rows(
        (np.abs(np.take_along_axis(old, removed, 1) - 1) > 0) & holds_elements,
        lambda row: f"the axes {removed[row].tolist()} of the shape {shown(old[row])} must have the extent 1.",
    )
    return new


@operator("expand_dims")
class ExpandDims(View):
    """Add axes of extent 1."""

    axes: list[int] = Arg("int", "Where the new axes are in the result.", required=True, many=True, minimum=0)
    new_axis_names: str = Arg("str", "A name for each of them. Without names the result has no layout.", "")

    def infer(self, source: Spec) -> Spec:
        numbered_axes(self.axes, source.ndim + len(self.axes))
        layout = "" if self.axes else source.layout
        if self.new_axis_names:
            if len(self.new_axis_names) != len(self.axes):
                raise ArgumentError(f"'new_axis_names' is {self.new_axis_names!r}, for {len(self.axes)} new axes.")
            layout = layout_with(source, dict(zip(self.axes, self.new_axis_names, strict=True)), "new_axis_names")
        return Spec.from_extents(source.dtype, self._expanded(source.extents()), layout)

    def shapes(self, batch: Batch, source: Extents) -> np.ndarray:
        return self._expanded(source.shapes)

    def _expanded(self, old: np.ndarray) -> np.ndarray:
        return np.insert(old, np.sort(np.array(self.axes, np.int64)) - np.arange(len(self.axes)), 1, axis=1)


@operator("check_output", syntax="pipeline_def(output_dtype=..., output_ndim=..., output_layout=...)")
class CheckOutput(View):
    """Give the input unchanged, and refuse the pipeline if it is not what was declared.

    Python spells it with the pipeline's settings `output_dtype`, `output_ndim` and `output_layout`.
    """

    position: int = Arg("int", "Which of the pipeline's outputs this is, for the message.", 0, minimum=0)
    dtype: np.dtype | None = Arg("dtype", "The type that it must have.")
    ndim: int | None = Arg("int", "The number of axes that its samples must have.", minimum=0)
    layout: str | None = Arg("str", "The layout that it must have.")

    def infer(self, source: Spec) -> Spec:
        for key in ("dtype", "ndim", "layout"):
            declared, found = getattr(self, key), getattr(source, key)
            if declared is not None and declared != found:
                raise ArgumentError(
                    f"output {self.position} has the {key} '{found}', but 'output_{key}' declares '{declared}'. "
                    "Change one of them."
                )
        return source
