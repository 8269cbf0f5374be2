"""A reader's `classes` argument, and the doubts about labels that it settles."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from feedline._core.schema import brief, suggestion
from feedline.errors import ArgumentError, DataError

_NUMBERED = re.compile(r"([^0-9]*)([0-9]{1,18})(?![0-9])")


def check_classes(classes: Sequence[str] | None) -> None:
    if classes is not None and not classes:
        raise ArgumentError("'classes' is empty. Give at least one item, or leave it out.")
    for name, count in Counter(map(composed, classes or ())).most_common(1):
        if count > 1:
            raise ArgumentError(f"'classes' has {brief(name)} {count} times. Give each class once.")


def are_numerals(classes: Sequence[str]) -> bool:
    """Whether a number in the data is then the name of a class, and not its place."""
    return any(re.fullmatch(r"[-+.,0-9]*[0-9]", name) for name in classes)


class Classes:
    """Gives the labels that the user's list asks for."""

    def __init__(self, names: Sequence[str], first_label: int = 0) -> None:
        self.names = list(names)
        self._labels = {composed(name): label for label, name in enumerate(names, first_label)}
        self._are_numerals = are_numerals(names)

    def find(self, name: str) -> int | None:
        return self._labels.get(composed(name))

    def lacks(self, name: str) -> str:
        """Two sentences for a message."""
        return f"{brief(name)} is not one of 'classes'. {suggestion(name, self.names)}"

    def label(self, written: int | str, where: str) -> int:
        """For a class's name, or for a number that stands for its place."""
        if isinstance(written, str) or self._are_numerals:
            if (label := self.find(str(written))) is None:
                raise DataError(f"{where}: {self.lacks(str(written))}")
            return label
        if not 0 <= written < len(self.names):
            raise DataError(
                f"{where}: the label is {written}, but 'classes' names only the labels 0 to {len(self.names) - 1}. "
                "Correct the label or the list."
            )
        return written


def numbering_warnings(folders: Sequence[str]) -> list[str]:
    """For sorted class folders, if the names of most start alike and go on with a number."""
    parts = {label: part for label, name in enumerate(folders) if (part := _NUMBERED.match(name))}
    if len(parts) < len(folders):  # so names such as 3_musketeers are only names
        parts = {label: part for label, part in parts.items() if part[0] == folders[label]}
    start, count = (Counter(part[1] for part in parts.values()).most_common(1) or [("", 0)])[0]
    if 2 * count <= len(folders):
        return []
    numbers = {label: int(part[2]) for label, part in parts.items() if part[1] == start}
    all_digits = all(folders[label].isdigit() for label in numbers)
    misplaced = [label for label, number in numbers.items() if label != number]
    if late := next((other for one, other in itertools.pairwise(numbers) if numbers[other] < numbers[one]), 0):
        cause = "numbered class folders are sorted as text"
    elif numbers.get(0) == 0 and all_digits and misplaced:
        cause = "numbered class folders are labelled by their place, and a number is missing"
        late = misplaced[0]
    else:
        return []
    advice = "Give 'classes' with the names of all classes, in label order"
    return [f"{cause}, so the folder {brief(folders[late])} has the label {late}. {advice}"]


def without_slips(word: str) -> str:
    """Equal for words that differ only in case, width, spaces or a last full stop."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
