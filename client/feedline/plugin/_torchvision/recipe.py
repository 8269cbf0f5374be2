"""Decides whether a data set can be a graph, and builds that."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline import fn, transforms, types
from feedline._graph.nodes import DataNode, as_node
from feedline.errors import ArgumentError
from feedline.plugin._torchvision.originals import NotNativeError, loaded, require_unpatched
from feedline.plugin._torchvision.samples import files_and_labels, image_folder
from feedline.plugin._torchvision.steps import STEPS, Call, Translation

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
# What `at_the_callers_line` puts in front of a message.
_CALL_SITE = re.compile(r"^\S+ \([^)]*\): ")


@dataclass(frozen=True)
class Recipe:
    steps: list[str]  # the names of torchvision's classes, in order
    tensor_class: type | None  # of a batch of images, if that is not a plain tensor
    files: list[str] = field(repr=False)  # absolute paths, by the data set's indices
    labels: list[int] = field(repr=False)
    calls: list[Call] = field(repr=False)

    def outputs(self, **reader_options: Any) -> tuple[DataNode, DataNode]:
        """The images and labels that default_collate would stack. The options are those of `fn.readers.file`."""
        files, labels = fn.readers.file(files=self.files, labels=self.labels, **reader_options)
        images = transforms.decode(files)
        for call in self.calls:
            images = call(images)
        return images, fn.cast(fn.squeeze(labels, axes=[0]), dtype=types.INT64)


def native_recipe(dataset: Any) -> Recipe | str:
    """The graph for a data set, or one sentence that says what prevents it."""
    try:
        steps = list(_flattened(image_folder(dataset).transform))
        translation = _translated(steps)
        files, labels = files_and_labels(dataset)
    except NotNativeError as reason:
        return str(reason)
    names = [type(step).__name__ for step in steps]
    return Recipe(names, _tensor_class(translation), files, labels, translation.all_calls())


def _flattened(transform: Any) -> Iterator[Any]:
    if _package_of(transform, "Compose"):
        require_unpatched(transform)
        for step in transform.transforms:
            yield from _flattened(step)
    elif transform is not None:
        yield transform


def _package_of(step: Any, name: str) -> str | None:
    return next((package for package in (_V1, _V2) if type(step) is loaded(package, name)), None)


def _translated(steps: list[Any]) -> Translation:
    translation = Translation()
    for number, step in enumerate(steps, 1):
        name = type(step).__name__
        package = _package_of(step, name) if name in STEPS else None
        if package is None:
            raise NotNativeError(f"Step {number}, {getattr(step, '__name__', name)}, {_why_unknown(step)}.")
        require_unpatched(step)
        translation.is_v2, known = package == _V2, len(translation.calls)
        try:
            STEPS[name](translation, step)
            for call in translation.calls[known:]:
                call(as_node(0, "images"))  # for its checks of the arguments
        # Another release of torchvision may keep a step's settings under other names.
        except (ArgumentError, AttributeError) as error:
            raise NotNativeError(
                f"Step {number}, {name}, has no native form: {_CALL_SITE.sub('', str(error))}"
            ) from None
    if translation.backend == "pil":
        raise NotNativeError("No step turns the PIL images into tensors.")
    if not translation.has_one_size:
        raise NotNativeError("No step gives all images one size, as a crop or a Resize to a height and width does.")
    return translation


def _why_unknown(step: Any) -> str:
    for name in (*STEPS, "Compose"):
        if any(loaded(package, name) in type(step).__mro__ for package in (_V1, _V2)):
            return f"is a subclass of torchvision's {name}"
    return "is not one of torchvision's steps that run natively"


def _tensor_class(translation: Translation) -> type | None:
    """Stacking gives a plain tensor, unless the program has asked torchvision to keep its classes."""
    if not translation.is_tv_image:
        return None
    image = loaded("torchvision.tv_tensors", "Image")
    return image if isinstance(loaded("torch", "stack")([image([[0]])]), image) else None
