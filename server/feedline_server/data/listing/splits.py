"""Notices when the split beside this one, such as train/ beside val/, would give its classes other labels.

Only names show what a sibling is: they must differ in a word for a split, and in little else.
"""

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping

from feedline._core.schema import brief
from feedline.errors import DataError, FeedlineError
from feedline_server.data.storage.entries import first_names, some
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import urls

# The name of each label.
Names = Mapping[int, str]

_WORDS = r"trainval|train(ing)?|(mini)?val|valid(ation)?|test(ing)?|dev|eval(uation)?|hold_?out|fold[-_]?[0-9]+"
_SPLIT = re.compile(rf"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})(set|data)?(?![a-z])")
_LEVELS = 3
_MOST_SIBLINGS = 6


def is_split(name: str) -> bool:
    """Whether the name says nothing but that, as in val2017."""
    return bool(_SPLIT.search(name)) and not _remainder(name)


def split_warnings(roots: Roots, path: str, ours: Names, names_in: Callable[[str], Names], advice: str) -> list[str]:
    """`path` is as written. `names_in` gets a sibling's resolved path, and may fail: that leaves no doubt to name."""
    for sibling in itertools.islice(_siblings(roots, path), _MOST_SIBLINGS if ours else 0):
        with contextlib.suppress(FeedlineError, OSError):
            if difference := _difference(ours, names_in(roots.resolve(sibling))):
                # As it would be written, since workers may have their roots in different places.
                return [f"the labels of {path} disagree with those of {sibling}: {difference}. {advice}"]
    return []


def _siblings(roots: Roots, path: str) -> Iterator[str]:
    """Paths that need not exist."""
    parts = path.rstrip("/").split("/")
    for level in reversed(range(len(parts))[-_LEVELS:]):
        if not (word := _SPLIT.search(own := parts[level])):
            continue
        above, below = "".join(f"{part}/" for part in parts[:level]), "".join(f"/{part}" for part in parts[level + 1 :])
        rest = _remainder(own)
        for name in sorted(_names_in(roots, above), key=lambda name: _remainder(name) != rest):
            other, remainders = _SPLIT.search(name), {rest, _remainder(name)}
            is_alike = len(remainders - {""}) <= 1 and os.path.splitext(name)[1] == os.path.splitext(own)[1]
            if other and other[0].lower() != word[0].lower() and is_alike:
                yield above + name + below.replace(word[0], other[0])


def _names_in(roots: Roots, folder: str) -> list[str]:
    try:
        real = roots.resolve(folder)
        return [] if urls.is_web(real) else first_names(roots, real)
    except DataError:
        return []


def _remainder(name: str) -> str:
    return re.sub(r"[\W\d_]", "", _SPLIT.sub("", os.path.splitext(name)[0])).lower()


def _difference(ours: Names, theirs: Names) -> str:
    """Empty if the splits share no class, or if one only lacks classes without moving a label."""
    here, there = ({_loosely(name): label for label, name in names.items()} for names in (ours, theirs))
    if here.keys().isdisjoint(there):
        return ""
    moved = [
        f"{brief(ours[label])} is {label} here and {there[key]} there"
        for key, label in here.items()
        if there.get(key, label) != label
    ]
    reused = [
        f"{label} is {brief(name)} here and {brief(theirs[label])} there"
        for label, name in ours.items()
        if _loosely(theirs.get(label, name)) != _loosely(name)
    ]
    if not moved and not reused:
        return ""
    only_there = [theirs[label] for key, label in there.items() if key not in here]
    only_here = [ours[label] for key, label in here.items() if key not in there]
    lacks = [f"{who} lacks {some(names)}" for who, names in (("this", only_there), ("that", only_here)) if names]
    return (moved + reused)[0] + f" ({'; '.join(lacks)})" * bool(lacks)


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
