"""readers.caffe and readers.caffe2

Their listings have the fact `kinds`: how each of a record's tensors is stored.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.data.formats.caffe.databases import DATA_FILE, list_values
from feedline_server.data.formats.caffe.records import (
    ENCODED,
    NO_LABEL,
    PIXELS,
    SINGLE,
    SPARSE,
    WEIGHTED,
    Datums,
    Tensors,
    dense_labels,
    spec_of,
)
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import open_shard
from feedline_server.data.order.split import whole_keys
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.fetch.copies import some_of
from feedline_server.ops.readers.order.positions import require_fit

_RECORDS_PROBED = 16
_IMAGE, _LABEL, _WEIGHTS, _BOX = "the image", "the label", "the tensor after the label", "the box"
_IMAGE_DOC = "The bytes of an image file or, from a database of raw pixels, uint8 of shape [height, width, channels]."


class _DatabaseReader(Reader):
    path: list[str] = Arg("str", "The folders of the LMDB databases, on a disk.", required=True, many=True)
    image_available: bool = Arg("bool", "Whether records have an image.", True)

    typed_by_data = True

    def check(self) -> None:
        super().check()
        if not self.path:
            raise ArgumentError("'path' is empty. Give at least one item.")

    def allowed_kinds(self) -> dict[str, tuple[str, ...] | None]:
        """For each of a record's tensors, by what messages call it. None for one that is passed over."""
        raise NotImplementedError

    def kinds_in(self, record: Ragged) -> list[str]:
        raise NotImplementedError

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        listing = list_values(roots, self.path, progress)
        assert listing.packing
        # By a vote, so that one odd record does not decide.
        votes, faults = Counter[tuple[str, ...]](), []
        for index in some_of(len(listing), _RECORDS_PROBED).tolist():
            with open_shard(roots, listing.files, listing.packing.file[index]) as shard:
                record = shard.read(listing.packing.offsets[index], np.empty(listing.sizes[index], np.uint8))
            try:
                self._require_allowed(kinds := self.kinds_in(Ragged.from_dense(record[None])))
                votes[tuple(kinds)] += 1
            except SampleError as error:
                faults.append(f"{listing.name(index)} in {listing.container(index)}: {error}")
        if not votes:
            raise DataError(f"none of the {len(faults)} records tried can be read. " * (len(faults) > 1) + faults[0])
        return replace(listing, facts={"kinds": list(votes.most_common(1)[0][0])})

    def _require_allowed(self, kinds: list[str]) -> None:
        for (name, allowed), kind in zip(self.allowed_kinds().items(), kinds, strict=True):
            if allowed and kind not in allowed:
                raise SampleError(0, f"{name} is {kind}, and must be {' or '.join(allowed)}.")

    def split_keys(self, listing: Listing) -> np.ndarray:
        return whole_keys(listing.names, listing.name_ends)

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        kinds, allowed = listing.facts.get("kinds", ()), self.allowed_kinds()
        require_fit(listing.packing and len(listing.name_ends) and len(kinds) == len(allowed))
        self._kinds = {name: kind for name, kind in zip(allowed, kinds, strict=True) if allowed[name]}
        require_fit(all(kind in (allowed[name] or ()) for name, kind in self._kinds.items()))

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        places = zip(self.listing.containers(indices), indices.tolist(), strict=True)
        return [f"{file.removesuffix(f'/{DATA_FILE}')} at key {self.sample_name(index)}" for file, index in places]


@operator("readers.caffe")
class CaffeReader(_DatabaseReader):
    """Read images and labels from Caffe's LMDB databases. It needs the extra `lmdb`.

    docs/guides/shards.md has the details.
    """

    image = Output(_IMAGE_DOC, only_if="image_available")
    label = Output("Int32 of shape [1], or [0] for a record without one.", only_if="label_available")

    label_available: bool = Arg("bool", "Whether records have a label.", True)

    def check(self) -> None:
        super().check()
        if not (self.image_available or self.label_available):
            raise ArgumentError("it has no output. Set 'image_available' or 'label_available'.")

    def allowed_kinds(self) -> dict[str, tuple[str, ...] | None]:
        return {_IMAGE: (ENCODED, PIXELS)}

    def kinds_in(self, record: Ragged) -> list[str]:
        return [Datums(record).kind()]

    def infer(self) -> tuple[Spec, ...]:
        return (spec_of(self._kinds[_IMAGE]),) * self.image_available + (spec_of("int32"),) * self.label_available

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        datums = Datums(self.fetch(batch))
        images = (datums.images(self._kinds[_IMAGE]),) if self.image_available else ()
        return (*images, datums.labels()) if self.label_available else images


@operator("readers.caffe2")
class Caffe2Reader(_DatabaseReader):
    """Read images, labels and more from Caffe2's LMDB databases. It needs the extra `lmdb`.

    docs/guides/shards.md has the details.
    """

    image = Output(_IMAGE_DOC, only_if="image_available")
    label = Output("Int32 or float32 as stored, with one axis. Weights are float32.", only_if="label_type != 4")
    additional = Output("A further tensor's numbers, with one axis.", for_each="additional_inputs")
    box = Output("Int32 of shape [4].", only_if="bbox")
    unused = Output("Empty. DALI has this output too, and programs unpack it.", only_if="label_type == 1 or 3")

    label_type: int = Arg(
        "int",
        "0: one label. 1: the indices of the labels that apply. 2: a vector. 3: indices, and then a tensor of their "
        "weights. 4: no label. With 1 and 3 the output has `num_labels` values.",
        SINGLE,
        minimum=SINGLE,
        maximum=NO_LABEL,
    )
    num_labels: int = Arg("int", "The number of classes, for `label_type` 1 and 3.", 1, minimum=1)
    additional_inputs: int = Arg("int", "How many tensors follow the labels.", 0, minimum=0, maximum=64)
    bbox: bool = Arg("bool", "Whether a box follows those.", False)

    @property
    def _is_sparse(self) -> bool:
        return self.label_type in (SPARSE, WEIGHTED)

    def check(self) -> None:
        super().check()
        if not self.allowed_kinds():
            raise ArgumentError("it has no output. Set 'image_available', or another 'label_type'.")

    def allowed_kinds(self) -> dict[str, tuple[str, ...] | None]:
        kinds: dict[str, tuple[str, ...] | None] = {_IMAGE: (ENCODED, PIXELS)} if self.image_available else {}
        if self.label_type != NO_LABEL:
            kinds[_LABEL] = ("int32", "float32")
        if self.label_type == WEIGHTED:
            kinds[_WEIGHTS] = ("float32",)
        elif self.label_type == SPARSE and (self.additional_inputs or self.bbox):
            kinds[_WEIGHTS] = None  # as in DALI, the weights' place stays free
        kinds |= {f"additional input {i}": ("int32", "int64", "float32") for i in range(self.additional_inputs)}
        return kinds | ({_BOX: ("int32",)} if self.bbox else {})

    def kinds_in(self, record: Ragged) -> list[str]:
        return [tensors.kind() for tensors in Tensors.each_of(record, list(self.allowed_kinds()))]

    def infer(self) -> tuple[Spec, ...]:
        specs = {name: spec_of(kind) for name, kind in self._kinds.items()}
        if self.label_type == SINGLE or self._is_sparse:
            specs[_LABEL] = Spec(specs.pop(_WEIGHTS, specs[_LABEL]).dtype, (self.num_labels if self._is_sparse else 1,))
        if self.bbox:
            specs[_BOX] = replace(specs[_BOX], shape=(4,))
        return (*specs.values(), *[Spec(np.dtype(np.uint8), (0,))] * self._is_sparse)

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        each = Tensors.each_of(self.fetch(batch), list(self.allowed_kinds()))
        found = {one.name: one.take(self._kinds[one.name]) for one in each[::-1] if one.name in self._kinds}
        found = dict(reversed(found.items()))
        if self.label_type == SINGLE:
            counts = found[_LABEL].counts
            refuse_rows(counts != 1, lambda row: f"the record has {counts[row]} labels. Choose another 'label_type'.")
        if self.bbox:
            refuse_rows(found[_BOX].counts != 4, lambda row: f"the box has {found[_BOX].counts[row]} values, not 4.")
        if not self._is_sparse:
            return tuple(found.values())
        found[_LABEL] = dense_labels(found[_LABEL], found.pop(_WEIGHTS, None), self.num_labels, batch.room_for)
        return (*found.values(), Ragged.from_dense(np.empty((len(batch), 0), np.uint8)))
