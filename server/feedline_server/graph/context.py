"""What an operator may know about the batch in hand."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from feedline._core.schema import ENUMS, ArgSchema, Ref
from feedline.errors import ArgumentError
from feedline_server.graph.memo import Memo
from feedline_server.graph.ragged import Extents, Ragged, Spec, Stored
from feedline_server.graph.runs import Runs, Submit

# About a millisecond of copying, so that handing out a run is a small part of it.
_RUN_BYTES = 1 << 23


class SampleError(Exception):
    """One sample cannot be processed. The engine adds the names of the node and the sample."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row
        self.label: str | None = None  # of the node
        self.value: str | None = None  # its first output, since labels need not be unique


class StorageError(SampleError):
    """The storage has failed, or refuses the worker. That says nothing of the sample, so it is never skipped."""


class OutageError(Exception):
    """A store is away, and may come back. `blaming` makes it an UnavailableError.

    It is neither an OSError nor a DataError, so that nothing on the way takes it for a missing or damaged file.
    """


class MountAwayError(StorageError, OutageError):
    """A disk or a mount fails in a way that may pass, and has not done so while the read was retried."""


class MismatchError(SampleError):
    """The file is missing here, or is not what was listed. Another worker may have a sound copy."""


def refuse_rows(bad: np.ndarray, explain: Callable[[int], str]) -> None:
    """Raise SampleError for the first row of `bad` that holds a True."""
    if np.count_nonzero(bad):  # in a fraction of the time of `any`
        row = int(np.argwhere(bad)[0][0])
        raise SampleError(row, explain(row))


def as_single(numbers: Any) -> np.ndarray:
    """A float argument's value. DALI holds these in single precision, which decides where some results round to."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float64).astype(np.float32)


class Skipped(NamedTuple):
    """A bad sample."""

    row: int
    entry: int  # its index in the data set
    reason: str
    is_mismatch: bool = False
    keeps_row: bool = False  # it is an independent reader's, so the row still has the sample that was asked for


class PythonTime(NamedTuple):
    """What one node's calls in a pool took, for one batch."""

    name: str
    waited: float  # the seconds of the host stage
    seconds: float  # those of all processes together
    runs: int  # how many calls the batch was cut into
    processes: int  # the most that the pool has


@dataclass(frozen=True)
class Task:
    """The rows of one batch. With the pipeline's version, this fixes every byte of the result."""

    seed: int
    epochs: np.ndarray  # int64
    positions: np.ndarray  # int64
    mask: np.ndarray  # False for padding
    fed: Mapping[str, Stored] = field(default_factory=dict)  # the data of external sources, by value
    in_listing_order: bool = False  # positions are indices, however the readers shuffle or weight
    is_trial: bool = False  # only its errors count
    skipped: Sequence["Skipped"] = ()  # the rows whose positions are those of stand-ins
    # What each Python function returned for these rows, if they are prepared several times to learn its types.
    returned: dict[str, Any] | None = None
    # For each row, how often its independent readers have passed over a sample. None for never.
    redraws: np.ndarray | None = None
    # Each reader's indices into its listing, once it has worked them out.
    entries: dict[object, np.ndarray] = field(default_factory=dict, init=False)

    def part(self, rows: np.ndarray | list[int]) -> "Task":
        """Some of the rows, as a batch of their own. Not for a task that has been fed."""
        epochs, positions, mask = self.epochs[rows], self.positions[rows], self.mask[rows]
        redraws = None if self.redraws is None else self.redraws[rows]
        return replace(self, epochs=epochs, positions=positions, mask=mask, redraws=redraws, skipped=())

    def first_rows(self) -> np.ndarray:
        """For each row, the first with its epoch and position, which only padding repeats."""
        places = np.stack([self.epochs, self.positions], axis=1)
        _, firsts, numbers = np.unique(places, axis=0, return_index=True, return_inverse=True)
        return firsts[numbers.ravel()]


@dataclass
class Batch:
    """A Task on its way through the host stage."""

    task: Task
    # For `Reader`: reads slices of the rows on threads that may wait for storage. A read returns the seconds it waited.
    read: Callable[[Callable[[slice], float]], None]
    # Call it before allocating bytes whose number a user chose. It raises if the batch grows too large.
    claim: Callable[[int], None]
    # Host bytes for a value that kernels will read. A GPU can fetch them without help from the CPU.
    allocate: Callable[[int], np.ndarray]
    # Starts a function on the threads that run the CPU's kernels. Only for work that outlasts the host stage.
    in_background: Submit
    values: dict[str, Extents] = field(default_factory=dict)
    python_times: list[PythonTime] = field(default_factory=list)
    memo: Memo | None = None  # None where samples are not expected to come again

    def __len__(self) -> int:
        return len(self.task.positions)

    def room_for(self, extents: Extents) -> Ragged:
        """Claimed and allocated."""
        self.claim(extents.nbytes)
        return extents.on_host(self.allocate(extents.nbytes))

    def in_parallel(self, work: Callable[[slice], None], sizes: np.ndarray, run_size: int = _RUN_BYTES) -> None:
        """Call `work` on runs of rows, on the threads of the CPU's kernels. It returns or raises when all have ended.

        `sizes` has each row's amount of work, and a run gets about `run_size` of it. As in a kernel, the row of a
        SampleError counts from the start of its run.
        """

        def run(rows: slice) -> None:
            try:
                work(rows)
            except SampleError as error:
                error.row += rows.start
                raise

        if sizes.sum() < run_size:
            return work(slice(0, len(sizes)))
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // run_size)) + 1
        Runs(self.in_background, run, [0, *starts.tolist(), len(sizes)]).wait()


class PerSample:
    """A numeric argument that is either one constant or another node's result."""

    def __init__(self, schema: ArgSchema, value: Any) -> None:
        self.name = schema.name
        self.ref = value.name if isinstance(value, Ref) else None
        self.constant: Any = None if self.ref else value
        self.length: int | None = None  # of the other node's samples, where the graph shows it
        self.spec: Spec | None = None  # of the other node
        self._schema = schema
        self._constant_rows: np.ndarray | None = None  # the last answer of `values`, which cannot be written to
        self._low = -np.inf if schema.minimum is None else schema.minimum
        self._high = np.inf if schema.maximum is None else schema.maximum
        if members := ENUMS.get(schema.kind):
            self._low, self._high = 0, len(members) - 1
            self.constant = self.constant and int(members[self.constant])

    @classmethod
    def of_input(cls, name: str, value: str | None, many: bool = True) -> "PerSample":
        """Numbers that come as an input, which must be declared with Needs.DATA."""
        return cls(ArgSchema(name, "float", "", many=many), value and Ref(value))

    @property
    def given(self) -> bool:
        """Whether there is a value, counting a default other than None or 0."""
        return self.ref is not None or self.constant not in (None, 0)

    def supplied_by(self, spec: Spec) -> None:
        """Check what the graph shows of the node behind `ref`."""
        known = [extent for extent in spec.shape if extent is not None]
        self.length = math.prod(known) if len(known) == spec.ndim else None
        self.spec = spec
        if spec.value is not None:
            self._refuse_out_of_range(Ragged.from_dense(spec.value[None]))
        if not (self._schema.many or self._schema.tensor) and math.prod(known) != 1:
            raise ArgumentError(f"'{self.name}' takes one number for each sample, not the shape {list(spec.shape)}.")

    def known_length(self) -> int:
        """How many items the list has. For one that sets a number of axes, which cannot depend on the data."""
        if self.ref is None:
            return len(self.constant)
        if self.length is None:
            raise ArgumentError(f"the node given for '{self.name}' must have a length that the graph shows.")
        return self.length

    def values(self, batch: Batch | None) -> np.ndarray:
        """float64, with a row for each sample and, for a list, a column for each item.

        Without a batch this is what the graph shows: one row, which is NaN if it depends on the data.
        """
        if self.ref is None:
            rows = 1 if batch is None else len(batch)
            if (kept := self._constant_rows) is None or len(kept) != rows:
                one = np.array(as_single(self.constant) if self._schema.kind == "float" else self.constant, np.float64)
                kept = self._constant_rows = np.broadcast_to(one, (rows, *one.shape))
            return kept
        if batch is None:
            shape = (1, 1 if self.length is None else self.length) if self._schema.many else (1,)
            known = self.spec.value if self.spec else None
            return np.full(shape, np.nan) if known is None else known.astype(np.float64).reshape(shape)
        source = self.ragged(batch)
        counts = source.counts
        wanted = counts[0] if self._schema.many else 1
        refuse_rows(counts != wanted, lambda row: f"'{self.name}' has {counts[row]} values, but needs {wanted}.")
        return source.data.astype(np.float64).reshape((len(batch), wanted) if self._schema.many else len(batch))

    def columns(self, batch: Batch | None, count: int, of_what: str) -> np.ndarray:
        """`values` with `count` columns, for which a single one may stand."""
        values = self.values(batch)
        if values.shape[1] not in (1, count):
            raise ArgumentError(
                f"'{self.name}' has {values.shape[1]} values. Give one, or one for each of the {count} {of_what}."
            )
        return values if values.shape[1] == count else np.broadcast_to(values, (len(values), count))

    def ragged(self, batch: Batch) -> Ragged:
        """The values as they are, for a list whose length may differ between samples."""
        if self.ref is None:
            return Ragged.from_dense(self.values(batch))
        source = batch.values[self.ref]
        assert isinstance(source, Ragged)
        self._refuse_out_of_range(source)
        return source.spread()

    def _refuse_out_of_range(self, source: Ragged) -> None:
        is_bounded = self._low > -np.inf or self._high < np.inf
        if not self._schema.finite or (source.dtype.kind != "f" and not is_bounded):
            return
        bad = ~np.isfinite(source.data) | (source.data < self._low) | (source.data > self._high)
        if bad.any():
            first = int(bad.argmax())
            row = int(np.searchsorted(source.offsets, first, side="right")) - 1
            rule = f"a finite number from {self._low} to {self._high}"
            raise SampleError(row, f"'{self.name}' must be {rule}, not {source.data[first]}.")
