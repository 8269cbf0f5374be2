"""The files and labels of an ImageFolder, or of a Subset of one."""

import operator
import os
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.plugin._torchvision.originals import NotNativeError, is_replacement, loaded, require_unpatched

_FOLDER = "torchvision.datasets.folder"
_LABELS = range(-(2**31), 2**31)


def image_folder(dataset: Any) -> Any:
    """The one inside any Subsets, if it reads its files as `transforms.decode` does."""
    while _is_subset(dataset):
        require_unpatched(dataset)
        dataset = dataset.dataset
    cls = loaded(_FOLDER, "ImageFolder")
    if type(dataset) is not cls:
        relation = "a subclass of" if cls and isinstance(dataset, cls) else "not"
        raise NotNativeError(
            f"The data set is a {type(dataset).__name__}, which is {relation} torchvision's ImageFolder."
        )
    require_unpatched(dataset)
    if dataset.target_transform is not None:
        raise NotNativeError("The ImageFolder has a target_transform.")
    own = {name: loaded(_FOLDER, name) for name in ("default_loader", "pil_loader")}
    if dataset.loader not in own.values() or any(map(is_replacement, own.values(), own)):
        raise NotNativeError("The ImageFolder has a loader other than torchvision's default.")
    if (backend := loaded("torchvision", "get_image_backend")()) != "PIL":
        raise NotNativeError(f"torchvision's image backend is {backend}.")
    if loaded("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"):
        raise NotNativeError("PIL.ImageFile.LOAD_TRUNCATED_IMAGES is set, and workers refuse truncated files.")
    return dataset


def files_and_labels(dataset: Any) -> tuple[list[str], list[int]]:
    """In the order of the data set's indices."""
    files, labels, here = [], [], os.getcwd()
    for index, sample in enumerate(_samples(dataset)):
        path, label = sample if isinstance(sample, tuple | list) and len(sample) == 2 else (None, 0)
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        # default_collate gives another type for any other kind of number.
        if not isinstance(path, str) or type(label) not in (int, np.int64) or int(label) not in _LABELS:
            raise NotNativeError(f"Sample {index} is {brief(sample)}, and not a path with an int of up to 32 bits.")
        # Not abspath, which would take '..' after a link to the wrong folder.
        files.append(path if path.startswith("/") else os.path.join(here, path))
        labels.append(int(label))
    if not files:
        raise NotNativeError("The data set is empty.")
    return files, labels


def _samples(dataset: Any) -> Any:
    if not _is_subset(dataset):
        return dataset.samples
    samples = _samples(dataset.dataset)
    indices = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else dataset.indices
    try:
        return [samples[operator.index(index)] for index in indices]
    except (IndexError, TypeError):
        raise NotNativeError(f"The Subset has indices that are not among its {len(samples):,} samples.") from None


def _is_subset(dataset: Any) -> bool:
    return type(dataset) is loaded("torch.utils.data", "Subset")
