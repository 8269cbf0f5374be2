"""readers.tfrecord"""

import functools
import math
from typing import Any

import numpy as np

from feedline._core.schema import refuse_unknown
from feedline.errors import ArgumentError
from feedline_server.data.formats.tfrecord.examples import Feature, parse_examples
from feedline_server.data.formats.tfrecord.records import HEADER_BYTES, check_features, list_records
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import find_indices, find_shards
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Ignored, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.readers.records import RecordReader


@operator("readers.tfrecord")
class TFRecordReader(RecordReader):
    """Read features from TFRecord files of `tf.train.Example`s. In Python it returns a dictionary by feature name.

    Neither TensorFlow nor an index is needed, and checksums are verified. docs/guides/shards.md has the details.
    """

    needs_consumers = True

    feature = Output("A string's bytes as uint8, or the numbers as int64 or float32.", for_each="features")

    path: list[str] = Arg(
        "str", "The files, or patterns such as `train-{000..127}.tfrecord` and `train-*`.", required=True, many=True
    )
    features: list[dict[str, Any]] = Arg(
        "feature",
        "What to take from each record. In Python, a dictionary of `tfrecord.FixedLenFeature` and `VarLenFeature`.",
        required=True,
        many=True,
    )
    index_path: list[str] | None = Arg(
        "str", "DALI's index file for each file. Only the records that they list are read.", many=True
    )
    optional_features: list[str] | None = Arg(
        "str", "The features that may be missing from all of the first 1,000 records. Not in DALI.", many=True
    )
    label_feature: str | None = Arg(
        "str", "The int64 feature that is the class label. Listing then reads every record. Not in DALI."
    )
    use_o_direct = Ignored("bool", False)

    def check(self) -> None:
        super().check()
        if not self.path:
            raise ArgumentError("'path' is empty. Give at least one item.")
        refuse_unknown("feature in 'optional_features':", self.optional_features or (), self._features)
        if self.label_feature is not None:
            refuse_unknown("feature in 'label_feature':", [self.label_feature], self._features)
            label = self._features[self.label_feature]
            if label.dtype != "int64" or math.prod(label.shape) != 1:
                raise ArgumentError(f"'label_feature' must hold one int64, and '{label.name}' does not.")

    @functools.cached_property
    def _features(self) -> dict[str, Feature]:
        return {item["name"]: Feature(**item) for item in self.features}

    def infer(self) -> tuple[Spec, ...]:
        return tuple(feature.spec for feature in self._features.values())

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        files = find_shards(roots, self.path)
        indices = find_indices(roots, self.index_path, "index_path", files)
        # Programs share one dictionary of features among data sets, and a name that nothing uses can do no harm.
        unused = [name for name, users in zip(self._features, self.consumers, strict=True) if not users]
        optional = {*(self.optional_features or ()), *unused} - {self.label_feature}
        check_features(roots, files, list(self._features.values()), optional)
        label = None if self.label_feature is None else self._features[self.label_feature]
        return list_records(roots, files, indices, label, progress)

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        assert self.listing.packing
        places = zip(self.listing.containers(indices), self.listing.packing.offsets[indices].tolist(), strict=True)
        return [f"{file} at index {offset - HEADER_BYTES}" for file, offset in places]

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        return tuple(parse_examples(self.fetch(batch), list(self._features.values()), batch.room_for))
