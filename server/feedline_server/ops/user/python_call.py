"""What the operators that call Python share: their results' types, and their way to the code."""

import concurrent.futures
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any, NoReturn, Protocol

import numpy as np

from feedline._code.bundle import MOST_PIECES, Bundle
from feedline._core.schema import brief
from feedline._graph.python_function import fitted_layouts
from feedline.errors import ArgumentError, DataError
from feedline_server.graph.context import Batch, PythonTime, SampleError, Task
from feedline_server.graph.declaration import Arg, HostOperator
from feedline_server.graph.ragged import MAX_AXES, Ragged, Spec
from feedline_server.ops.user.base import UserCode
from feedline_server.ops.user.copies import packed, samples_of
from feedline_server.user_code.calls import Call, Context, Request, Row, separate_copies
from feedline_server.user_code.pool.pool import FatalSampleError, Pool
from feedline_server.user_code.served_sources import BatchSourceCall, SampleSourceCall

# Several for each process, since samples differ in length. One for each sample would cost more than a cheap function.
_RUNS_A_PROCESS = 2
# Each has cost several processes, or the whole of the timeout.
MOST_FATAL_TRIALS = 2


class _Reader(Protocol):
    @property
    def shard_id(self) -> int: ...

    def rows_before(self, task: Task, batch_size: int, /) -> np.ndarray: ...


class TypesFound(Exception):
    """Ends the batch of a node that has no `results` yet, and carries them."""

    def __init__(self, results: tuple[Spec, ...]) -> None:
        self.results = results


class NoGoodRowError(SampleError):
    """A node without `results` failed on every row that it was tried on. This is the first."""


class PythonCall(UserCode, HostOperator):
    """It calls the code in its `pool`. Without one, it calls what it was given by `take` in this process."""

    output_layouts: list[str] | None = Arg(
        "str", "The layouts of the first outputs. In Python a single one is for all.", many=True
    )
    output_dtypes: list[str] | None = Arg("dtype", "Beyond DALI: one type for all outputs, or one for each.", many=True)
    output_ndims: list[int] | None = Arg(
        "int",
        "Beyond DALI: likewise, their numbers of axes. What is not declared is learnt from its first result.",
        many=True,
        minimum=0,
        maximum=MAX_AXES,
    )
    keys: list[str] | None = Arg("str", "Beyond DALI: what to take from each result, an output for each.", many=True)
    timeout: float = Arg(
        "float", "Beyond DALI: in a pool, the seconds until a sample counts as bad.", 30, minimum=0.001
    )
    code: list[str] | None = Arg("str", "In JSON: the SHA-256 of each piece of its uploaded code.", many=True)
    sample_info: int | None = Arg("int", "In JSON: it is a source, and its SampleInfo has this batch size.", minimum=1)
    batch_info: int | None = Arg("int", "In JSON: it is a source of batches of this size, for a BatchInfo.", minimum=1)

    beside: _Reader | None = None  # for a source without an end, the reader that makes the epochs
    pool: Pool | None = None
    bundle: IO[bytes] | Bundle | None = None  # what `code` names, once it has been fetched or made

    @property
    def takes_whole_batches(self) -> bool:
        """If so, one process works on a batch."""
        raise NotImplementedError

    @property
    def is_source(self) -> bool:
        return bool(self.sample_info or self.batch_info)

    @property
    def title(self) -> str:
        """The name of the function, or of the data set's class."""
        return self.path.partition(":")[2].strip("<>")

    def call(self) -> tuple[type[Call], dict[str, Any]]:
        """What calls the code, and its settings."""
        shared = {"path": self.path, "outputs": len(self.node.outputs), "keys": self.keys}
        kind = BatchSourceCall if self.batch_info else SampleSourceCall if self.sample_info else Call
        return kind, shared | {"sample_info": self.batch_info or self.sample_info}

    def check(self) -> None:
        super().check()
        count = len(self.node.outputs)
        if self.keys is not None and len(self.keys) != count:
            raise ArgumentError(f"'keys' has {len(self.keys)} items, and there are {count} outputs.")
        if self.code is not None and not 0 < len(self.code) <= MOST_PIECES:
            raise ArgumentError(f"'code' must name 1 to {MOST_PIECES} pieces, not {len(self.code)}.")
        self._layouts = fitted_layouts(self.output_layouts or [], count)
        self._dtypes, self._ndims = self._for_each_output("output_dtypes"), self._for_each_output("output_ndims")
        for place, (layout, ndim) in enumerate(zip(self._layouts, self._ndims, strict=True)):
            if layout and ndim not in (None, len(layout)):
                raise ArgumentError(f"output {place} has the layout {brief(layout)}, but 'output_ndims' says {ndim}.")
            self._ndims[place] = len(layout) or ndim
        if self.output_dtypes and None not in self._ndims:
            self.results = self._specs(self._dtypes, self._ndims)

    def take(self, code: Any) -> None:
        kind, settings = self.call()
        self._call = kind(code, Context(), **settings)

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Ragged, ...]:
        # A function may return memory that its next call reuses, so none may come before the results are packed.
        with contextlib.nullcontext() if self.pool else self.package.lock:
            rows = self._typed_rows(batch, inputs)
            # Allocated after the results and kept. Otherwise their memory is the top of the heap, which glibc returns
            # to the system when they are freed, and each batch faults it in again.
            self._above_results = None if self.pool else np.empty(rows[-1][0].nbytes, np.uint8)
            specs = enumerate(self.results or ())
            return tuple(packed(batch, spec, [row[place] for row in rows]) for place, spec in specs)

    def _typed_rows(self, batch: Batch, inputs: Sequence[Ragged]) -> list[Row]:
        request, returned, name = self.request(batch, inputs), batch.task.returned, self.node.outputs[0]
        if self.results is None and returned is None:
            self._try_out(batch, request)
        if returned is not None and name in returned:
            rows = self._require_types(returned[name])
        else:
            rows = self.rows(batch, request)
        if returned is not None:
            returned[name] = separate_copies(rows)
        if self.results is None:
            raise self._types_of(rows[0])
        return rows

    def request(self, batch: Batch, inputs: Sequence[Ragged] = ()) -> Request:
        task, samples = batch.task, list(map(samples_of, inputs))
        known = [(spec.dtype.name, spec.ndim) for spec in self.results or ()]
        types = known or list(zip(self._dtypes, self._ndims, strict=True))
        keyed, epochs, indices = task, task.epochs, self._indices(batch)
        if self.beside:  # a source without an end counts on through the reader's epochs, as it does in-process
            epochs, indices = (
                np.zeros_like(epochs),
                self.beside.rows_before(task, self.batch_info or self.sample_info or 1),
            )
            keyed = replace(task, epochs=epochs + self.beside.shard_id, positions=indices)
        if self.batch_info:  # whichever of its rows are wanted, a batch is made with the random key of its first
            keyed = replace(keyed, positions=indices // self.batch_info * self.batch_info)
        rows = self.keys_of(keyed).tolist(), epochs.tolist(), indices.tolist()
        return Request(*rows, samples, types, is_trial=task.is_trial)

    def rows(self, batch: Batch, request: Request) -> list[Row]:
        if not self.pool:
            with self.package.lock, self.package.data_files.calling():
                return self._rows_here(batch, request)
        began, name = time.perf_counter(), self.node.outputs[0]
        runs = 1 if self.takes_whole_batches else min(len(request), _RUNS_A_PROCESS * self.pool.size)
        starts = [len(request) * run // runs for run in range(runs + 1)]
        parts = map(slice, starts, starts[1:])
        calls = [self.pool.submit(name, request.part(rows), self.timeout) for rows in parts]
        rows, seconds = list[Row](), 0.0
        try:
            for run in range(runs):
                reply = calls[run].result()
                rows, seconds = rows + reply.rows, seconds + reply.seconds
        except SampleError as error:
            error.row += len(rows)
            raise
        finally:
            concurrent.futures.wait([call for call in calls if not call.cancel()])
            calls.clear()  # an error and its future would hold each other, and the batch
        batch.python_times.append(PythonTime(self.title, time.perf_counter() - began, seconds, runs, self.pool.size))
        return rows

    def _rows_here(self, batch: Batch, request: Request) -> list[Row]:
        return self._call.rows(request)

    def _indices(self, batch: Batch) -> np.ndarray:
        return batch.task.positions

    def _types_of(self, row: Row) -> TypesFound:
        return TypesFound(self._specs([array.dtype for array in row], [array.ndim for array in row]))

    def _require_types(self, rows: list[Row]) -> list[Row]:
        """For rows that were made before the types were known."""
        checker = Call(None, Context(), self.path) if self.pool else self._call
        types = [(spec.dtype.name, spec.ndim) for spec in self.results or ()]
        return [checker.checked(parts, types, row) for row, parts in enumerate(rows)] if types else rows

    def _try_out(self, batch: Batch, request: Request) -> NoReturn:
        """Raise TypesFound, or else the first row's error."""
        tries = [slice(0, len(request))] * self.takes_whole_batches
        faults: list[Exception] = []
        for rows in [*tries, *(slice(row, row + 1) for row in range(len(request)))]:
            try:
                raise self._types_of(self.rows(batch, request.part(rows))[0])
            except (SampleError, DataError) as error:
                faults.append(error)
            if sum(isinstance(fault, FatalSampleError) for fault in faults) == MOST_FATAL_TRIALS:
                raise DataError(f"on each of the first samples, {faults[-1]}")
        first = faults[0]
        raise NoGoodRowError(first.row, str(first)) if isinstance(first, SampleError) else first

    def _for_each_output(self, name: str) -> list[Any]:
        given, count = getattr(self, name) or [None], len(self.node.outputs)
        if len(given) not in (1, count):
            raise ArgumentError(f"'{name}' has {len(given)} items. Give one, or one for each of 'num_outputs'.")
        return given * (count // len(given))

    def _specs(self, dtypes: Sequence[Any], ndims: Sequence[Any]) -> tuple[Spec, ...]:
        kinds = zip(dtypes, ndims, self._layouts, strict=True)
        return tuple(Spec(np.dtype(dtype), (None,) * ndim, layout) for dtype, ndim, layout in kinds)
