"""From a batch's numbers to names: indices to samples, and labels to classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._core.schema import brief, refuse_unknown
from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError, NotFoundError

# Their line stays under the 8 KiB that proxies commonly accept.
MOST_SAMPLES_A_REQUEST = 500


def look_up(control: ControlPlane, name: str, version: str, indices: Any) -> list[dict[str, Any] | None]:
    """None for the index -1, which is padding."""
    rows = _integers("indices", indices)
    wanted = sorted(set(rows) - {-1})
    found: dict[int, dict[str, Any]] = {}
    for start in range(0, len(wanted), MOST_SAMPLES_A_REQUEST):
        asked = {"version": version, "indices": ",".join(map(str, wanted[start : start + MOST_SAMPLES_A_REQUEST]))}
        samples = control.json("GET", f"/v1/pipelines/{name}/samples", params=asked)
        found |= {sample["index"]: sample for sample in samples}
    return [found.get(index) for index in rows]


def class_names(description: Mapping[str, Any], labels: Any, column: str | None) -> list[str]:
    if column is not None:
        refuse_unknown("column of class names", [column], description["column_classes"])
    classes = description["classes"] if column is None else description["column_classes"][column]
    if not classes:
        raise NotFoundError(f"the data set of '{description['name']}' has no class names, only numbers.")
    numbers = _integers("labels", labels)
    if strays := [label for label in numbers if not 0 <= label < len(classes)]:
        raise NotFoundError(f"the label {strays[0]} has no name: '{description['name']}' has {len(classes):,} classes.")
    return [classes[label] for label in numbers]


def _integers(what: str, values: Any) -> list[int]:
    """Of a number, a list, or any framework's array on any device."""
    array = np.ravel(values.tolist() if hasattr(values, "tolist") else values)
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentError(f"'{what}' must be integers, not {brief(values)}.")
    return array.tolist()
