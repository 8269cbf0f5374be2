"""Operators whose outputs' types only a trial on real samples shows. engine/type_probe.py makes that trial."""

from collections.abc import Sequence

from feedline_server.graph.declaration import Operator
from feedline_server.graph.ragged import Spec


class TypedByTrial(Operator):
    """The graph leaves its outputs untyped until it has `results`. Computing without them raises TypesFound."""

    results: tuple[Spec, ...] | None = None

    @property
    def path(self) -> str:
        """What samples must get through, for messages."""
        return self.schema.spelled

    def declared_results(self, inputs: Sequence[Spec]) -> tuple[Spec, ...] | None:
        """The results, if they can be told without data."""
        return self.results

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        assert self.results is not None
        return self.results
