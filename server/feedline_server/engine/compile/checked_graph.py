"""Checks a pipeline as far as its graph allows. This needs no data, so the control plane can do it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from feedline._core.order import Sharding
from feedline._graph.user_code import require_importable
from feedline.errors import ArgumentError, StateError
from feedline_server.data.listing.listing import Listing
from feedline_server.engine.compile.choosing import share_choice
from feedline_server.engine.compile.consumers import assign_consumers
from feedline_server.engine.compile.independence import Pairings, as_declared, as_stored, depends_on_data, set_going
from feedline_server.engine.compile.reader_sync import align, require_equally_many
from feedline_server.engine.compile.scopes import Scopes
from feedline_server.graph.context import SampleError
from feedline_server.graph.declaration import Operator
from feedline_server.graph.document import blaming, parse_document
from feedline_server.graph.ragged import MAX_AXES, Spec, refuse_oversize
from feedline_server.graph.trials import TypedByTrial
from feedline_server.ops import operators
from feedline_server.ops.external_source import ExternalSource
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.by_path import ReadFile
from feedline_server.ops.readers.mix.reader import MixReader
from feedline_server.ops.readers.properties import GetProperty, origin_of
from feedline_server.ops.text.tokenize import Tokenize
from feedline_server.ops.user.base import UserCode
from feedline_server.ops.user.python_call import PythonCall


class CheckedGraph:
    def __init__(self, data: Mapping[str, Any]) -> None:
        classes = operators()
        self.document = parse_document(data, {name: cls.schema for name, cls in classes.items()})
        bound = {node: classes[node.op](node) for node in self.document.nodes}
        ordinals: dict[object, int] = {}
        for drawing in (op for op in bound.values() if isinstance(op, RandomOperator)):
            drawing.ordinal = ordinals.setdefault(drawing.draw_group or drawing, len(ordinals))
        self.random_streams = len(ordinals)
        for op in bound.values():
            with _refusing(op):
                op.check()
        self.operators = [bound[node] for node in self.document.running_order]
        self.scopes = Scopes(self.operators, self.document.outputs)
        used = set(self.operators)
        # In written order, which a stored snapshot relies on.
        readers = [op for op in bound.values() if op in used and isinstance(op, Reader)]
        self.readers = [reader for reader in readers if not isinstance(reader, MixReader)]  # those that list
        self.tokenizers = [op for op in bound.values() if op in used and isinstance(op, Tokenize)]
        self.mix = next((reader for reader in readers[::-1] if isinstance(reader, MixReader)), None)
        if self.mix:
            with blaming(self.mix.node.label):
                self.mix.find_sources(self.operators, self.document.outputs)
        self._mixed = [source.readers for source in self.mix.parts] if self.mix else []
        self.every_row_reader = [reader for reader in readers if not any(reader in own for own in self._mixed)]
        # Those readers, in lists whose samples belong together. Listing may show more of them to be independent.
        self.row_pairings = as_declared(self.every_row_reader)
        self.external_sources = {op.node.outputs[0]: op for op in self.operators if isinstance(op, ExternalSource)}
        self.sharding = self.row_readers[0].sharding if self.readers else Sharding()
        if not depends_on_data(self.row_pairings):
            self.pair_up(self.row_pairings)
        sources = [op for op in self.python_calls if op.is_source]
        if self.readers and not any(isinstance(op, Reader) for op in sources):
            for source in sources:
                source.beside = self.row_readers[0]
        assign_consumers(self.operators, self.document.outputs)
        for op in self.operators:
            if isinstance(op, GetProperty):
                op.origin = origin_of(self.operators, op.node.inputs[0])
        self._untyped = {reader for reader in self.readers if reader.typed_by_data}
        self.specs = self.infer({})

    @property
    def row_readers(self) -> list[Reader]:
        """The first leads the epochs, and a batch's indices are its own. The others are in step with it."""
        return self.row_pairings[0]

    @property
    def pairings(self) -> Pairings:
        """Of the readers that list."""
        return [*self._mixed, *self.row_pairings[bool(self.mix) :]]

    def pair_up(self, row_pairings: Pairings) -> None:
        """Put each one's readers in step, or refuse them."""
        for readers in row_pairings:
            align(readers)
        self.row_pairings = row_pairings
        for readers in self.pairings:
            share_choice(readers)

    def locate(self, entry: int) -> tuple[Reader, int]:
        """After `learn`: the reader that an index is of, and the sample's place in its listing."""
        reader = next(readers[0] for readers in self.row_pairings[::-1] if readers[0].first_entry <= entry)
        return reader, entry - reader.first_entry

    def learn(self, listings: Sequence[Listing]) -> None:
        """Give each reader its listing, and check what only that shows."""
        if len(listings) != (wanted := len(self.readers) + len(self.tokenizers)):
            raise StateError(f"the snapshot lists {len(listings)} readers, and the pipeline has {wanted}.")
        for op, listing in zip(self.tokenizers, listings[len(self.readers) :], strict=True):
            with blaming(op.node.label):
                op.learn(listing)
        found = dict(zip(self.readers, listings, strict=False))
        self.pair_up(as_stored(self.row_pairings, found))
        for readers in self.pairings:
            require_equally_many(readers, [found[reader] for reader in readers])
        for reader, listing in found.items():
            with blaming(reader.node.label):
                reader.learn(listing)
        if self._untyped:
            self._untyped = set()
            self.specs = self.infer({})
        if self.mix:
            with blaming(self.mix.node.label):
                self.mix.learn_sources()
        if self.readers:
            set_going(self.row_pairings)

    @property
    def listings(self) -> list[Listing]:
        """What `learn` was given: the readers', and then one for each tokenizer's file."""
        return [reader.listing for reader in self.readers] + [op.listing for op in self.tokenizers]

    @property
    def user_code(self) -> list[UserCode]:
        return [op for op in self.operators if isinstance(op, UserCode)]

    @property
    def typed_by_trial(self) -> list[TypedByTrial]:
        return [op for op in self.operators if isinstance(op, TypedByTrial)]

    @property
    def file_reads(self) -> list[ReadFile]:
        return [op for op in self.operators if isinstance(op, ReadFile)]

    @property
    def may_read_unlisted(self) -> bool:
        """Whether its results may depend on data that no listing holds."""
        return bool(self.user_code or self.file_reads)

    @property
    def python_calls(self) -> list[PythonCall]:
        return [op for op in self.operators if isinstance(op, PythonCall)]

    @property
    def imported_code(self) -> list[UserCode]:
        """The user code that was not uploaded."""
        return [op for op in self.user_code if "code" not in op.node.args]

    def require_importable_code(self) -> None:
        """As far as the paths show. Only a worker may look for what they name."""
        for op in self.imported_code:
            with blaming(op.node.label):
                require_importable(op.path)

    def with_own_user_code(self) -> Self:
        """A copy, whose user code can be given types while this graph's has none."""
        other = copy.copy(self)
        other.operators = [copy.copy(op) if isinstance(op, TypedByTrial) else op for op in self.operators]
        return other

    def leading_to(self, last: Operator) -> Self:
        """A graph without outputs, of that operator and what it depends on."""
        other, needed = copy.copy(self), set(last.node.outputs)
        for op in reversed(self.operators):
            if not needed.isdisjoint(op.node.outputs):
                needed.update(op.node.reads)
        other.operators = [op for op in self.operators if not needed.isdisjoint(op.node.outputs)]
        other.document = replace(self.document, outputs=[], output_names=[])
        if isinstance(last, Reader) and last not in self.every_row_reader:  # a source is tried on its own samples
            other.mix, other.row_pairings = None, [[last]]
        return other

    def describe_data(self) -> dict[str, Any]:
        """After `learn`. Classes are those of the first of the `row_readers` that has any."""
        listings = [reader.listing for readers in self.row_pairings for reader in readers]
        return {
            "samples": self.row_readers[0].epoch_length if listings else None,
            "sources": self.mix.describe_sources() if self.mix else [],
            "independent": [
                {"readers": [reader.name_in_meta for reader in readers], "samples": len(readers[0].listing)}
                for readers in self.row_pairings[1:]
            ],
            "classes": next((reader.listing.classes for reader in self.row_readers if reader.listing.classes), []),
            "column_classes": {name: names for each in listings[::-1] for name, names in each.column_classes.items()},
            "warnings": [warning for listing in self.listings for warning in listing.warnings],
        }

    def infer(self, fed: Mapping[str, Spec]) -> dict[str, Spec]:
        """Describe every value but those behind an external source not in `fed`, unlisted data or untyped user code."""
        specs = dict(fed)
        for op in self.operators:
            node = op.node
            if isinstance(op, ExternalSource) or op in self._untyped or not all(value in specs for value in node.reads):
                continue
            if isinstance(op, TypedByTrial) and op.results is None:
                continue
            with _refusing(op):
                results = op.describe_outputs(specs)
                for result in results:
                    if result.ndim > MAX_AXES:
                        raise ArgumentError(f"its result would have {result.ndim} axes, and the limit is {MAX_AXES}.")
                    refuse_oversize(result.extents(), result.dtype, "one sample")
            specs.update(zip(node.outputs, results, strict=True))
        return specs

    def describe_outputs(self) -> list[dict[str, Any]]:
        """With None for what is not known yet."""
        specs = map(self.specs.get, self.document.outputs)
        return [
            {"name": name, "dtype": spec.dtype.name, "layout": spec.layout, "shape": list(spec.shape)}
            if spec
            else {"name": name, "dtype": None, "layout": None, "shape": None}
            for name, spec in zip(self.document.output_names, specs, strict=True)
        ]


@contextmanager
def _refusing(op: Operator) -> Iterator[None]:
    """What would fail for every sample is a fault of the graph."""
    with blaming(op.node.label):
        try:
            yield
        except SampleError as error:
            raise ArgumentError(str(error)) from None
