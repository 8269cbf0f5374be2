"""Gives the categories of a COCO annotation file their labels, and names the doubts about those."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.coco.json_file import CocoFile, Fields, Id, as_int32, id_of, text_of
from feedline_server.data.listing.classes import Classes
from feedline_server.data.listing.splits import Names, split_warnings
from feedline_server.data.storage.roots import Roots

BACKGROUND = "background"
# `classes` has an item for every label up to the highest.
_MOST_CLASSES = 100_000
# How much is read at each end of a sibling's file. Tools write the categories first or last, or have small files.
_WINDOW = 4 << 20
_CATEGORIES = re.compile(r'"categories"\s*:\s*(?=\[)')


def after_background(classes: Sequence[str]) -> Sequence[str]:
    """The classes of the labels from 1. A description's list names label 0 too."""
    return classes[1:] if classes[0] == BACKGROUND else classes


class Labels:
    def __init__(self, file: CocoFile, classes: Sequence[str] | None, keeps_ids: bool) -> None:
        self._file, self._keeps_ids = file, keeps_ids
        self._given = Classes(after_background(classes), 1) if classes else None
        self._names = {key: file.read("categories", n, _name_of) for key, n in file.index("categories").items()}
        self._labels: dict[Id, int | None] = {key: label for label, key in enumerate(self._names, 1)}
        if self._given:
            self._labels = {key: self._given.find(name) for key, name in self._names.items()}
            names_zero = classes and classes[0] == BACKGROUND
            self._labels |= {
                key: self._labels[key] or 0 for key, name in self._names.items() if names_zero and name == BACKGROUND
            }

    def of(self, category: Id) -> int:
        if self._keeps_ids:
            return as_int32(category, "'category_id'", "Turn 'avoid_class_remapping' off.")
        if (label := self._labels.get(category)) is not None:
            return label
        if self._given and category in self._names:
            raise DataError(f"its category {self._given.lacks(self._names[category])}")
        known = brief(list(self._names))
        raise DataError(f"its 'category_id', {brief(category)}, is not among the 'categories', {known}. Add it.")

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        names = self._names
        if not self._keeps_ids:
            return [BACKGROUND, *(self._given.names if self._given else names.values())]
        labels = [key for key in names if isinstance(key, int) and 0 <= key < _MOST_CLASSES]
        return [names.get(label, "") for label in range(max(labels, default=-1) + 1)] * (len(labels) == len(names))

    def warnings(self, roots: Roots, path: str) -> list[str]:
        """`path` is the file's, as written."""
        if self._given:
            return []
        instead = " in place of 'avoid_class_remapping'" * self._keeps_ids

        def names_in(sibling: str) -> Names:
            return self._by_label({id_of(one, "id"): _name_of(one) for one in _categories_of(roots, sibling)})

        advice = f"Give both readers the same 'classes'{instead}"
        return self._disorder() + split_warnings(roots, path, self._by_label(self._names), names_in, advice)

    def _by_label(self, names: dict[Id, str]) -> Names:
        if self._keeps_ids:
            return {key: name for key, name in names.items() if isinstance(key, int)}
        return dict(enumerate(names.values(), 1))

    def _disorder(self) -> list[str]:
        numbers = [key for key in self._names if isinstance(key, int) and not self._keeps_ids]
        for early, late in itertools.pairwise(numbers):
            if late < early:
                return [
                    f"{self._file.path}: the categories are not in the order of their ids, and labels follow the "
                    f"file's order, so {brief(self._names[late])} has the label {self._labels[late]}. "
                    "Give 'classes', or avoid_class_remapping=True"
                ]
        return []


def _name_of(entry: Fields) -> str:
    return text_of(entry, "name") if entry.get("name") and isinstance(entry["name"], str) else str(entry["id"])


def _categories_of(roots: Roots, path: str) -> list[Fields]:
    """Without parsing the whole file, which may be a hundred times the size of ours. Empty if they are not found."""
    size = roots.status(path).size
    windows = [(0, size)] if size <= 2 * _WINDOW else [(0, _WINDOW), ((size - _WINDOW) & ~3, _WINDOW + 3)]
    with io.BufferedReader(roots.open(path)) as file:
        encoding = json.detect_encoding(file.read(4))
        for start, length in windows:
            file.seek(start)
            text = file.read(length).decode(encoding, "replace")
            for key in itertools.islice(_CATEGORIES.finditer(text), 100):
                with contextlib.suppress(ValueError, RecursionError):
                    found: list[Any] = json.JSONDecoder().raw_decode(text, key.end())[0]
                    if found and all(isinstance(entry, dict) and "id" in entry for entry in found):
                        return found
    return []
