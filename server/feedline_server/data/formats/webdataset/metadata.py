"""What `filters` and `group_by` take from the JSON member of each sample in tar shards."""

import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline._core.schema import brief, suggestion
from feedline.errors import DataError
from feedline_server.data.formats.tables.json_lines import field, field_names
from feedline_server.data.formats.webdataset import tar
from feedline_server.data.listing.filters import Filters, Values
from feedline_server.data.listing.shards import Shard

_LARGEST_MEMBER = 64 << 20
_ABSENT = object()


class Metadata:
    """Serves one listing, on all of its threads. `extension` is the JSON member's."""

    def __init__(self, extension: bytes, filters: Filters | None, group_by: str | None) -> None:
        self.extension, self.filters, self.group_by = extension, filters, group_by
        self.keys = list(dict.fromkeys([*(filters.columns if filters else ()), *filter(None, [group_by])]))
        self._unseen = set(self.keys)
        self._example: dict[str, Any] | None = None

    def values_in(self, body: bytes) -> list[Any] | str:
        """The value of each of `keys`, or what is wrong with the member."""
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            return f"is not valid JSON ({error})"
        if not isinstance(document, dict):
            return f"holds {brief(document)}, and not an object with keys"
        self._example = self._example or document
        values = [field(document, key, _ABSENT) for key in self.keys]
        if self._unseen:
            self._unseen.difference_update([k for k, v in zip(self.keys, values, strict=True) if v is not _ABSENT])
        return [None if value is _ABSENT else value for value in values]

    def require_keys(self, shards: str, contents: Callable[[], str]) -> None:
        """After the last shard. `contents` says what members there are."""
        for key in (key for key in self.keys if key in self._unseen):
            argument = "filters" if self.filters and key in self.filters.columns else "group_by"
            others = ' Or group by "size" or "aspect_ratio".' * (argument == "group_by")
            member = f"'{os.fsdecode(self.extension)}' member"
            if self._example is None:
                raise DataError(
                    f"'{argument}' looks for {brief(key)} in each sample's {member}, and {shards} has none. "
                    f"{contents()} For another such as 'meta.json', name it in 'ext'.{others}"
                )
            raise DataError(
                f"'{argument}' names the key {brief(key)}, which no {member} in {shards} has. "
                f"{suggestion(key, list(field_names(self._example)))}{others}"
            )


class ShardMetadata:
    """Each sample's entry in `passed` and `group_keys`, in one shard. A sample without the member has no values."""

    def __init__(self, metadata: Metadata, shard: Shard) -> None:
        self._metadata, self._shard = metadata, shard
        self._read_ahead: dict[int, list[Any] | str] = {}
        self._lots: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def look(self, members: tar.Members, window: np.ndarray, position: int) -> None:
        """Parse members as their headers are found. Coming back later would fetch a store's shard a second time."""
        text, wanted = members.text.data, self._metadata.extension.lower()
        for kind, offset, size, name, body, _ in members.table.tolist():
            extension = text[name:body].tobytes().rpartition(b"/")[2].partition(b".")[2]
            if kind == tar.FILE and extension.lower() == wanted:
                self._read_ahead[offset] = self._parse(offset, size, window[offset - position :][:size])

    def add(self, samples: np.ndarray, files: tar.Members, name_of: Callable[[int], str]) -> None:
        """`files` has the member of each of `samples`."""

        def place(row: int) -> str:
            return f"{name_of(samples[row])}.{os.fsdecode(self._metadata.extension)}"

        found, self._read_ahead = self._read_ahead, {}
        spans = zip(files.table["offset"].tolist(), files.table["size"].tolist(), strict=True)
        rows = [found.get(offset) or self._parse(offset, size, np.zeros(0, np.uint8)) for offset, size in spans]
        for row, values in enumerate(rows):
            if isinstance(values, str):
                raise DataError(f"{place(row)} {values}. Correct it, or take the sample out of the shard.")
        self._lots.append((samples, *self._judge(rows, place)))

    def finish(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of the shard's samples passes the filters, and its group key."""
        passed, keys = np.zeros(count, bool), np.full(count, np.nan)
        if sum(len(samples) for samples, _, _ in self._lots) < count:
            passed[:] = self._judge([[None] * len(self._metadata.keys)], str)[0]
        for samples, own_passed, own_keys in self._lots:
            passed[samples], keys[samples] = own_passed, own_keys
        return passed, keys

    def _parse(self, offset: int, size: int, held: np.ndarray) -> list[Any] | str:
        if size > _LARGEST_MEMBER:
            return f"has {size:,} bytes, and the limit is {_LARGEST_MEMBER >> 20} MiB"
        body = held.tobytes()
        if len(body) < size:  # only the rest, since a step back would cost a store's read-ahead
            body += self._shard.read(offset + len(body), np.empty(size - len(body), np.uint8)).tobytes()
        return self._metadata.values_in(body)

    def _judge(self, rows: Sequence[Any], place: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
        filters, group_by = self._metadata.filters, self._metadata.group_by
        columns = {key: [row[number] for row in rows] for number, key in enumerate(self._metadata.keys)}
        passed = filters.keep(lambda key: Values.of(columns[key]), place) if filters else np.ones(len(rows), bool)
        keys = np.full(len(rows), np.nan)
        for row in np.flatnonzero(passed).tolist() if group_by else ():
            value = columns[group_by or ""][row]
            try:
                keys[row] = math.nan if value is None else len(value) if isinstance(value, str | list) else value
            except (TypeError, OverflowError):
                raise DataError(
                    f"{place(row)}: {brief(group_by)} is {brief(value)}. Group by a number, a text or a list."
                ) from None
        return passed, keys
