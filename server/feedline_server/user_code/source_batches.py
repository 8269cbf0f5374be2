"""Makes whole batches of an `external_source`: an in-process parallel one, or a served one that returns batches."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from feedline._core.schema import brief
from feedline._graph.external_source import BatchInfo, SampleInfo, SourceReader
from feedline.errors import DataError
from feedline_server.graph.context import SampleError
from feedline_server.user_code.calls import Call, Request
from feedline_server.user_code.faults import described


@dataclass
class BatchSourceCall(Call):
    """Takes the rows from the source's own batches, of `sample_info` samples, wherever a loader's batches begin."""

    def rows(self, request: Request) -> list[Any]:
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


@dataclass
class SourceCall(Call):
    """Its code is a Source. It gives each output's samples, or nothing if the epoch has ended."""

    def rows(self, request: Request) -> list[Any]:
        try:
            return _SeededReader(self, request).read()
        except StopIteration:
            return []


class _SeededReader(SourceReader):
    def __init__(self, call: SourceCall, request: Request) -> None:
        super().__init__(call.code, len(request), request.epochs[0], request.indices[0] // len(request))
        self._call, self._keys = call, request.keys

    def _next(self, info: Any) -> Any:
        row, call = info.idx_in_batch if isinstance(info, SampleInfo) else 0, self._call
        try:
            return call.context.run(row, self._keys[row], functools.partial(super()._next, info))
        except StopIteration:
            raise
        except BaseException as error:
            raise DataError(f"given {info}, {call.path} {described(error, call.module)}") from None
