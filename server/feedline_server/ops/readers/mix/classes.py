"""Gives the classes of a mix's sources one numbering, so that a label means the same whatever its source."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.listing.classes import composed
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.coco import CocoReader
from feedline_server.ops.readers.mix.sources import MixSource


@dataclass(frozen=True)
class MixedClasses:
    """Those of one output."""

    names: list[str] = field(default_factory=list)
    # For each source whose labels change, by its number: the new label of each of its own.
    changes: dict[int, np.ndarray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def renumbered(self, source: int, labels: np.ndarray) -> np.ndarray:
        """A label without a class, such as the -1 of a missing one, stays as it is."""
        if (table := self.changes.get(source)) is None:
            return labels
        has_class = (labels >= 0) & (labels < len(table))
        return np.where(has_class, table[(labels * has_class).astype(np.int64)], labels).astype(labels.dtype)


def mix_classes(sources: Sequence[MixSource], output: int) -> MixedClasses:
    """Classes are matched by name. Labels that were chosen stay, and the other names follow them, sorted."""
    origins = [source.outputs[output] for source in sources]
    lists = [reader.classes_of(place) for reader, place in origins]
    if not any(lists):
        return MixedClasses()
    chosen = [n for n, (reader, _) in enumerate(origins) if lists[n] and _are_chosen(reader, lists[n])]
    names = _chosen_names(sources, lists, chosen)
    others = {composed(name): name for own in lists[::-1] for name in own}
    names += sorted(others[name] for name in others.keys() - set(map(composed, names)))
    labels = {composed(name): label for label, name in enumerate(names)}
    tables = {n: np.array([labels[composed(name)] for name in own]) for n, own in enumerate(lists) if n not in chosen}
    changes = {n: table for n, table in tables.items() if (table != np.arange(len(table))).any()}
    numbered = next((source for source, own in zip(sources, lists, strict=True) if not own), None)
    way_out = "Give each source the same 'classes', in label order"
    if not changes:
        named = next(source for source, own in zip(sources, lists, strict=True) if own)
        doubt = (
            f"{numbered}, has labels without names. They are taken to mean the classes of source {named.number}. "
            "Give that reader 'classes', in the order of those labels"
        )
        is_settled = not numbered or any("classes" in reader.node.args for reader, _ in origins)
        return MixedClasses(names, {}, [] if is_settled else [doubt])
    number, table = next(iter(changes.items()))
    old = int(np.argmax(table != np.arange(len(table))))
    change = f"{brief(lists[number][old])} has the label {table[old]}, and not {old} as in {sources[number]}"
    if numbered:
        raise DataError(
            f"its sources' classes differ, so that {change}; and {numbered}, has labels without names. {way_out}."
        )
    for number, table in changes.items():
        own = origins[number].reader.listed_labels(origins[number].output)
        if own is not None and (table.astype(own.dtype) != table).any():
            raise DataError(
                f"{sources[number]}, has {own.dtype} labels, too small for {len(names):,} classes. Widen them."
            )
    return MixedClasses(
        names,
        changes,
        [
            f"its sources' classes differ, so they are matched by name: there are {len(names):,}, and {change}. "
            f"{way_out}, and the readers of other pipelines too"
        ],
    )


def _are_chosen(reader: Reader, names: list[str]) -> bool:
    """Whether the user or the data set has given the labels, and not a sort of the names that happen to occur."""
    return isinstance(reader, CocoReader) or names != sorted(names) or names == reader.node.args.get("classes")


def _chosen_names(sources: Sequence[MixSource], lists: Sequence[list[str]], chosen: Sequence[int]) -> list[str]:
    """A list may be longer than another, or have no name for a label, but must not contradict it."""
    names: dict[int, tuple[str, int]] = {}
    labels: dict[str, tuple[int, int]] = {}
    for number in chosen:
        for label, name in enumerate(lists[number]):
            if not name:
                continue
            other, first = names.setdefault(label, (name, number))
            place, holder = labels.setdefault(composed(name), (label, number))
            if composed(other) != composed(name):
                clash = f"the label {label} is {brief(name)} in {sources[number]}, and {brief(other)} in source {first}"
            elif place != label and holder != number and lists[holder][label : label + 1] != [other]:
                clash = f"{brief(name)} has the label {label} in {sources[number]}, and {place} in source {holder}"
            else:
                continue
            raise DataError(f"{clash}. Give each source the same 'classes', with the names of all, in label order.")
    return [names.get(label, ("", 0))[0] for label in range(max((len(lists[n]) for n in chosen), default=0))]
