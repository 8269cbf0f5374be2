"""Finds a table's files, and tells their format."""

import importlib.util
import json
import posixpath
import re
from collections.abc import Iterator, Sequence

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.request import Request
from feedline_server.data.formats.text import Text
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.roots import Roots

CSV, JSON_LINES, PARQUET, ARROW = "a CSV", "a JSON Lines", "a Parquet", "an Arrow"
_MARKS = {b"PAR1": PARQUET, b"ARROW1": ARROW, b"\xff\xff\xff\xff": ARROW}
_EXTENSIONS = {".parquet": PARQUET, ".arrow": ARROW, ".feather": ARROW, ".csv": CSV, ".tsv": CSV}
_EXTENSIONS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), JSON_LINES)
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def format_of(roots: Roots, path: str, request: Request) -> str:
    """By its first bytes, or else by its name, or else by its first text."""
    start = Contents(roots, path, "the table").data
    by_mark = next((kind for mark, kind in _MARKS.items() if start.startswith(mark)), None)
    if kind := by_mark or named_format(path):
        return kind
    return JSON_LINES if _JSON.match(table_text(roots, path, request).start) else CSV


def named_format(path: str) -> str | None:
    return _EXTENSIONS.get(posixpath.splitext(path.lower().removesuffix(".gz"))[1])


def table_text(roots: Roots, path: str, request: Request, keeps: bool = True) -> Text:
    remedy = ", or give 'encoding', such as 'cp1252'"
    return Text(roots, path, "the table", request.encoding, remedy, unzips=True, keeps=keeps)


def require_pyarrow(path: str, kind: str) -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise DataError(
            f"{path} is {kind} file, which needs pyarrow. Run pip install 'feedline[parquet]' on each worker."
        )


def without_folders(roots: Roots, paths: Sequence[str]) -> Iterator[str]:
    """A folder that Hugging Face's `save_to_disk` wrote stands for its files."""
    for path in paths:
        if named_format(path) or not (shards := _noted(roots, path, "state.json", "_data_files", "filename")):
            if not named_format(path) and (splits := _noted(roots, path, "dataset_dict.json", "splits")):
                raise DataError(
                    f"{path} holds a DatasetDict with the splits {', '.join(map(brief, splits[:50]))}. "
                    f"Give the folder of one, as in {posixpath.join(path, splits[0])}."
                )
            yield path
        else:
            yield from (posixpath.join(path, shard) for shard in shards)


def _noted(roots: Roots, folder: str, name: str, key: str, inside: str | None = None) -> list[str]:
    """The names that one of the library's files lists, if the folder has that file."""
    if not roots.is_file(path := posixpath.join(folder, name)):
        return []
    try:
        items = json.loads("".join(Text(roots, roots.resolve(path), "the data set's notes")))[key]
        if names := [str(item[inside] if inside else item) for item in items]:
            return names
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DataError(f"{path} is not as save_to_disk writes it. Save the data set again.") from None
    raise DataError(f"{path} lists nothing under '{key}', so the data set is empty. It needs rows.")
