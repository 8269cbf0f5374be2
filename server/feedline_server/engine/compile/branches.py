"""The rows of one batch that each branch has."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from feedline_server.engine.compile.scopes import Regroup, Scope, Scopes
from feedline_server.graph.context import SampleError
from feedline_server.graph.declaration import Operator
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents, Ragged, Spec


class Branches:
    """A branch's rows are worked out when first asked for. `values` must hold its predicates by then."""

    def __init__(self, scopes: Scopes, values: Mapping[str, Extents], count: int) -> None:
        self._scopes = scopes
        self._values = values
        self._rows: dict[Scope, np.ndarray] = {(): np.arange(count)}
        self._by_value: dict[str, np.ndarray] = {}

    def rows_for(self, op: Operator) -> np.ndarray:
        """`rows_of` its result. Raises SampleError, with a row of the batch, if a condition of its own is no number."""
        if isinstance(op, Regroup):
            with blaming(op.node.label):
                for piece in op.pieces:
                    self._rows_in(piece.scope)
        return self.rows_of(op.node.outputs[0])

    def rows_of(self, value: str) -> np.ndarray:
        """The batch's rows that it has, in rising order."""
        if value not in self._by_value:
            self._by_value[value] = self._rows_in(self._scopes.of(value))
        return self._by_value[value]

    def within(self, run: slice, value: str) -> slice:
        """Its own rows that lie in a run of the batch's."""
        if len(self._rows) == 1 or len(rows := self.rows_of(value)) == len(self._rows[()]):
            return run
        return slice(*rows.searchsorted((run.start, run.stop)).tolist())

    @contextlib.contextmanager
    def locating(self, value: str) -> Iterator[None]:
        """Turn the row of a SampleError from one of this value's into the batch's."""
        try:
            yield
        except SampleError as error:
            error.row, error.value = int(self.rows_of(value)[error.row]), value
            raise

    def plan(self, op: Regroup, spec: Spec) -> tuple[Regroup, np.ndarray, Extents]:
        """The operator without the pieces that have no rows, since nothing computes those; its params; its result."""
        name = op.node.outputs[0]
        pieces = [piece for piece in op.pieces if len(self._rows_in(piece.scope))]
        own = self.rows_of(name)
        params, shapes = np.empty((len(own), 2), np.int64), np.empty((len(own), spec.ndim), np.int64)
        for place, (value, scope) in enumerate(pieces):
            targets, sources = (rows.searchsorted(self._rows[scope]) for rows in (own, self.rows_of(value)))
            params[targets, 0], params[targets, 1] = place, sources
            shapes[targets] = self._values[value].shapes[sources]
        return Regroup(op.node.label, pieces, name), params, Extents.of(spec, shapes)

    def _rows_in(self, scope: Scope) -> np.ndarray:
        if scope not in self._rows:
            rows, (predicate, equals, holds) = self._rows_in(scope[:-1]), scope[-1]
            if len(rows):
                numbers = self._numbers(predicate, self.rows_of(predicate).searchsorted(rows))
                rows = rows[(numbers != 0 if equals is None else numbers == equals) == holds]
            self._rows[scope] = rows
        return self._rows[scope]

    def _numbers(self, predicate: str, rows: np.ndarray) -> np.ndarray:
        value = self._values[predicate]
        assert isinstance(value, Ragged)
        if value.shapes.shape[1]:
            for row in rows[value.counts[rows] != 1][:1]:
                message = f"the condition has {value.counts[row]} values, but needs 1."
                raise SampleError(int(self.rows_of(predicate)[row]), message)
        return value.data[value.starts[rows]]
