"""Braces and wildcards in the paths of shards and tables."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence

from feedline._core.schema import brief
from feedline.errors import DataError, LimitError
from feedline_server.data.storage.entries import entries_of
from feedline_server.data.storage.roots import Roots

MAX_SHARDS = 250_000
_LONGEST_PATTERN = 4096
_TOKENS = re.compile(r"\{(?P<first>[0-9]{1,18})\.\.(?P<last>[0-9]{1,18})\}|[{},]|[^{},]+")
_WILDCARD = re.compile(r"[*?[]")


def expand(roots: Roots, patterns: Iterable[str]) -> list[str]:
    """The paths that braces and wildcards stand for, spelled as they are. A name that exists is no pattern."""
    paths: list[str] = []
    for pattern in patterns:
        for name in [pattern] if "{" in pattern and roots.is_file(pattern) else _without_braces(pattern):
            paths += _matches(roots, name) if _WILDCARD.search(name) and not roots.is_file(name) else [name]
            if len(paths) > MAX_SHARDS:
                raise _too_many(pattern)
    return paths


def _too_many(pattern: str) -> LimitError:
    return LimitError(f"{brief(pattern)} makes more than the limit of {MAX_SHARDS:,} files. Check its ranges.")


def _without_braces(pattern: str) -> list[str]:
    if len(pattern) > _LONGEST_PATTERN:
        raise LimitError(f"{brief(pattern)} is longer than the limit of {_LONGEST_PATTERN:,} characters.")
    # For each brace that is open: its finished choices, and the spellings so far of the choice in hand.
    levels: list[tuple[list[str], list[str]]] = [([], [""])]

    def append(endings: Sequence[str]) -> None:
        finished, spellings = levels[-1]
        if len(finished) + len(spellings) * len(endings) > MAX_SHARDS:
            raise _too_many(pattern)
        spellings[:] = [start + ending for start in spellings for ending in endings]

    for token in _TOKENS.finditer(pattern):
        finished, spellings = levels[-1]
        if token["first"]:
            append(_numbers(pattern, token["first"], token["last"]))
        elif token[0] == "{":
            levels.append(([], [""]))
        elif token[0] == "," and len(levels) > 1:
            levels[-1] = finished + spellings, [""]
        elif token[0] == "}" and len(levels) > 1:
            levels.pop()
            append(finished + spellings if finished else [f"{{{one}}}" for one in spellings])
        else:
            append([token[0]])
    return levels[0][1] if len(levels) == 1 else [pattern]


def _numbers(pattern: str, first: str, last: str) -> list[str]:
    if abs(int(last) - int(first)) >= MAX_SHARDS:
        raise _too_many(pattern)
    width = max(len(first), len(last)) if any(len(end) > 1 and end[0] == "0" for end in (first, last)) else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def _matches(roots: Roots, pattern: str) -> list[str]:
    parts = pattern.split("/")
    fixed = next(place for place, part in enumerate(parts) if _WILDCARD.search(part))
    start = "".join(f"{part}/" for part in parts[:fixed])
    visited: set[tuple[str, int]] = set()

    def search(folder: str, place: int) -> Iterator[str]:
        part, real = parts[place], roots.resolve(folder)
        is_last = place == len(parts) - 1
        if part == "**":
            if (real, place) in visited:  # links can form a loop
                return
            visited.add((real, place))
        _, files, folders, _ = entries_of(roots, real)
        if is_last:
            yield from (folder + name for name in files if fnmatch.fnmatchcase(name, part))
        elif part in ("**", "", "."):
            yield from search(folder, place + 1)
        for name in folders:
            if part == "**" or (not is_last and fnmatch.fnmatchcase(name, part)):
                yield from search(f"{folder}{name}/", place + (part != "**"))

    if not (found := sorted(search(start, fixed))):
        raise DataError(f"no file matches {pattern}.{what_is_in(roots, start)}")
    return found


def what_is_in(roots: Roots, folder: str) -> str:
    try:
        real = roots.resolve(folder)
        _, files, folders, _ = entries_of(roots, real)
    except DataError as error:
        return f" Nor is there a folder to look in: {error}"
    names = files + [f"{name}/" for name in folders]
    # The last name shows where a range should end.
    there = ", ".join(names if len(names) <= 8 else [*names[:4], f"{len(names) - 6:,} more", *names[-2:]])
    return f" The folder {real} holds {there or 'nothing'}."
