"""Calls the source of a served `external_source`, and notices if its results come to depend on earlier calls.

A registration makes only a few dozen calls. So each process now and then asks again for a row that it made before.
"""

import contextlib
import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

from feedline._core.schema import brief
from feedline._graph.external_source import BatchInfo
from feedline._graph.served_source import HOW_TO_BE_PURE
from feedline.errors import DataError
from feedline_server.graph.context import SampleError
from feedline_server.user_code.calls import Call, Request, Row

# One more call after this many costs 3%.
_CALLS_A_CHECK = 32


@dataclass
class SampleSourceCall(Call):
    def __post_init__(self) -> None:
        self._calls = 0  # since `_earlier` was made
        self._earlier: tuple[Request, str] | None = None  # one row, and its digest

    def rows(self, request: Request) -> list[Any]:
        made = self._made(request)
        if self._earlier and self._calls >= _CALLS_A_CHECK:
            self._require_the_same(*self._earlier)
            self._earlier, self._calls = None, 0
        if made and not self._earlier:
            self._earlier = request.part(slice(0, 1)), _digest(made[0])
        return made

    def sample(self, request: Request, row: int) -> Any:
        self._calls += 1
        return super().sample(request, row)

    def _made(self, request: Request) -> list[Row]:
        return super().rows(request)

    def _require_the_same(self, one: Request, digest: str) -> None:
        with contextlib.suppress(SampleError):  # a failure, which may pass, is no sign of state
            if _digest(self._made(one)[0]) != digest:
                raise DataError(
                    f"{self._origin} gave other data when it was asked again for sample {one.indices[0]:,} of epoch "
                    f"{one.epochs[0]}. It keeps state, or what it reads has changed. {HOW_TO_BE_PURE}"
                )


@dataclass
class BatchSourceCall(SampleSourceCall):
    """Takes the rows from the source's own batches, of `sample_info` samples, wherever a loader's batches begin."""

    def _made(self, request: Request) -> list[Row]:
        size, made = self.sample_info or 1, []
        for _, group in itertools.groupby(range(len(request)), lambda row: self._info(request, row)):
            first, *_ = rows = list(group)
            result, step = self.sample(request, first), request.indices[first] // size
            parts = [self._picked(result, key, first) for key in self.keys] if self.keys else [result]
            wanted = size if self.samples is None else min(size, self.samples - step * size)
            for part in parts:
                if not (isinstance(part, list | tuple) or getattr(part, "shape", None)) or len(part) != wanted:
                    raise SampleError(first, f"{self._origin} must return {wanted} samples here, not {brief(part)}.")
            for row in rows:
                made.append(self.checked([part[request.indices[row] % size] for part in parts], request.types, row))
        return made

    def _info(self, request: Request, row: int) -> BatchInfo:
        return BatchInfo(request.indices[row] // (self.sample_info or 1), request.epochs[row])

    def _call(self, request: Request, row: int) -> Any:
        return self.code(self._info(request, row))


def _digest(row: Row) -> str:
    digest = hashlib.sha256()
    for array in row:
        digest.update(f"{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
