"""What a policy is made of: augmentations with a scale of magnitudes, and the choice among them for each sample."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline import fn
from feedline._core.schema import brief, check_value
from feedline._graph.conditionals.branching import switch
from feedline._graph.conditionals.conversion import call_with_conditionals
from feedline._graph.nodes import DataNode, as_node, at_the_callers_line
from feedline._porting.modules import other_names
from feedline.errors import ArgumentError

__all__ = ["Augmentation", "Policy", "augmentation", "select", "signed_bin"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)


@dataclass(frozen=True, eq=False)
class _SignedBin:
    bin: int | DataNode
    random_sign: DataNode

    def __getitem__(self, index: int) -> "_SignedBin":
        return _SignedBin(self.bin[index] if isinstance(self.bin, DataNode) else self.bin, self.random_sign[index])


def signed_bin(
    magnitude_bin: int | DataNode,
    random_sign: DataNode | None = None,
    seed: int | None = None,
    shape: Sequence[int] | None = None,
) -> _SignedBin:
    """A bin whose magnitude is negated where `random_sign` is 1. By default that is a coin flip of this `shape`."""
    return _SignedBin(
        magnitude_bin,
        fn.random.coin_flip(seed=-1 if seed is None else seed, shape=shape) if random_sign is None else random_sign,
    )


@dataclass(frozen=True, eq=False)
class Augmentation:
    """A function of (samples, parameter) with a scale of magnitudes. The decorator `augmentation` makes one."""

    op: Callable[..., DataNode]
    mag_range: tuple[float, float] | np.ndarray | None = None
    randomly_negate: bool = False
    mag_to_param: Callable[[Any], Any] = np.asarray
    param_device: str = "cpu"
    name: str = ""

    def augmentation(
        self,
        mag_range: tuple[float, float] | np.ndarray | None = None,
        randomly_negate: bool | None = None,
        mag_to_param: Callable[[Any], Any] | None = None,
        param_device: str | None = None,
        name: str | None = None,
    ) -> "Augmentation":
        """A copy with the given settings changed."""
        given: dict[str, Any] = {key: value for key, value in locals().items() if key != "self" and value is not None}
        return replace(self, **given)

    def __call__(
        self,
        data: DataNode,
        *,
        magnitude_bin: int | DataNode | _SignedBin | None = None,
        num_magnitude_bins: int | None = None,
        **kwargs: Any,
    ) -> DataNode:
        """Apply it. Of `kwargs`, the function gets those that it names."""
        with at_the_callers_line(f"the augmentation '{self.name}'"):
            parameter = None if self.mag_range is None else self._parameter(magnitude_bin, num_magnitude_bins)
            taken = {key: value for key, value in kwargs.items() if self._takes(key)}
            try:
                inspect.signature(self.op).bind(data, parameter, **taken)
            except TypeError as error:
                raise ArgumentError(f"{error}.") from None
        return call_with_conditionals(self.op, data, parameter, **taken)

    def _takes(self, keyword: str) -> bool:
        parameters = list(inspect.signature(self.op).parameters.values())[2:]
        return any(one.name == keyword or one.kind is one.VAR_KEYWORD for one in parameters)

    def _parameter(self, chosen: int | DataNode | _SignedBin | None, count: int | None) -> DataNode:
        """Looked up in a table with every bin's parameter, so that no Python runs for a sample."""
        magnitudes = self._magnitudes(count)
        level = chosen.bin if isinstance(chosen, _SignedBin) else chosen
        if not isinstance(level, DataNode):
            level = check_value("magnitude_bin", level, "int", minimum=0, maximum=len(magnitudes) - 1)
            magnitudes = magnitudes[level]
        index = [level] if isinstance(level, DataNode) else []
        if self.randomly_negate:
            magnitudes = np.stack([magnitudes, -magnitudes], axis=-1)
            index.append(chosen.random_sign if isinstance(chosen, _SignedBin) else fn.random.coin_flip())
        parameters = [np.asarray(self.mag_to_param(magnitude)) for magnitude in np.ravel(magnitudes)]
        if len({one.shape for one in parameters}) > 1:
            raise ArgumentError("'mag_to_param' must give one shape for all magnitudes.")
        table = as_node(np.stack(parameters).reshape(np.shape(magnitudes) + parameters[0].shape), "'mag_to_param'")
        return table[tuple(index)] if index else table

    def _magnitudes(self, count: int | None) -> np.ndarray:
        if isinstance(self.mag_range, np.ndarray):
            if count not in (None, len(self.mag_range)):
                raise ArgumentError(f"it has {len(self.mag_range)} magnitudes, but 'num_magnitude_bins' is {count}.")
            return self.mag_range
        if len(ends := check_value("mag_range", self.mag_range, "float", many=True)) != 2:
            raise ArgumentError(f"'mag_range' must be two ends, or an array of every magnitude, not {brief(ends)}.")
        return np.linspace(ends[0], ends[1], check_value("num_magnitude_bins", count, "int", minimum=1), dtype="f4")


def augmentation(
    function: Callable[..., DataNode] | None = None,
    *,
    mag_range: tuple[float, float] | np.ndarray | None = None,
    randomly_negate: bool | None = None,
    mag_to_param: Callable[[Any], Any] | None = None,
    param_device: str | None = None,
    name: str | None = None,
) -> Any:
    """Make an Augmentation of a function `(samples, parameter, **others)` that returns a node.

    Args:
        function: It may use `if` on its nodes.
        mag_range: The first and the last magnitude, between which the bins are evenly spaced; or an array with one
            for each bin. Without it the parameter is None.
        randomly_negate: Negate the magnitude for half of the samples.
        mag_to_param: Turns a magnitude into the parameter, a number or an array. It runs when the graph is defined.
        param_device: Has no effect.
        name: The default is the function's.
    """

    def decorate(op: Callable[..., DataNode]) -> Augmentation:
        base = op if isinstance(op, Augmentation) else Augmentation(op, name=getattr(op, "__name__", repr(op)))
        return base.augmentation(mag_range, randomly_negate, mag_to_param, param_device, name)

    return decorate if function is None else decorate(function)


def select(ops: Sequence[Callable[..., Any]], selected_op_idx: DataNode, *op_args: Any, **op_kwargs: Any) -> Any:
    """`ops[selected_op_idx](*op_args, **op_kwargs)` for each sample. An index out of range takes the last."""
    if not ops:
        raise ArgumentError("there is nothing to select from. Give at least one augmentation.")
    cases = [functools.partial(call_with_conditionals, op, *op_args, **op_kwargs) for op in ops]
    return switch(as_node(selected_op_idx, "'selected_op_idx'"), cases)


class Policy:
    """For AutoAugment. A sub-policy is a sequence of steps: (augmentation, probability, magnitude bin or None)."""

    def __init__(
        self,
        name: str,
        num_magnitude_bins: int,
        sub_policies: Sequence[Sequence[tuple[Augmentation, float, int | None]]],
    ) -> None:
        self.name = name
        with at_the_callers_line(f"the policy '{name}'"):
            self.num_magnitude_bins = check_value("num_magnitude_bins", num_magnitude_bins, "int", minimum=1)
            self.sub_policies = tuple(tuple(map(self._checked, steps)) for steps in sub_policies)
            if not self.sub_policies:
                raise ArgumentError("it has no sub-policies. Give at least one.")

    @property
    def augmentations(self) -> dict[str, Augmentation]:
        """By name."""
        return {step[0].name: step[0] for steps in self.sub_policies for step in steps}

    def _checked(self, step: Any) -> tuple[Augmentation, float, int | None]:
        if not (isinstance(step, tuple | list) and len(step) == 3 and isinstance(step[0], Augmentation)):
            raise ArgumentError(f"a step is (augmentation, probability, magnitude bin), not {brief(step)}.")
        op, chance, level = step
        if op.mag_range is not None:
            level = check_value(f"the bin of {op.name}", level, "int", minimum=0, maximum=self.num_magnitude_bins - 1)
        return op, check_value(f"the probability of {op.name}", chance, "float", minimum=0, maximum=1), level
