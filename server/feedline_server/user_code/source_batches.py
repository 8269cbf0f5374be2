"""Makes whole batches of an in-process parallel `external_source`."""

import functools
from dataclasses import dataclass
from typing import Any

from feedline._graph.external_source import SampleInfo, SourceReader
from feedline.errors import DataError
from feedline_server.user_code.calls import Call, Request
from feedline_server.user_code.faults import described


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
