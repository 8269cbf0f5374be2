"""Notices labels in a listing that the pipeline's `one_hot` has no place for."""

from collections.abc import Iterator

import numpy as np

from feedline_server.ops.one_hot import OneHot
from feedline_server.ops.readers.base import Reader


def label_range_warnings(reader: Reader) -> Iterator[str]:
    """For a reader that has its listing."""
    for output, consumers in enumerate(reader.consumers):
        encoders = [op for op in consumers if isinstance(op, OneHot) and op.strict is not False]
        if not encoders or (labels := reader.listed_labels(output)) is None:
            continue
        for op in encoders:
            if len(beyond := labels[(labels < 0) | (labels >= op.num_classes)]):
                result = "Their samples are refused" if op.strict else "They give no class"
                otherwise = "" if op.strict else ", or give strict=False if that is meant"
                yield (
                    f"{op.node.label}: 'num_classes' is {op.num_classes}, but {len(beyond):,} of the labels of "
                    f"{reader.node.label} lie outside it, such as {np.max(beyond)}. {result}. "
                    f"Correct 'num_classes' or the labels{otherwise}"
                )
