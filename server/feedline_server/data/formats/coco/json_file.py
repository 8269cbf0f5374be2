"""Loads a COCO annotation file, and reads the fields of its entries as labelling tools spell them."""

import codecs
import contextlib
import json
import math
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.text import refuse_binary
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots

Fields = dict[str, Any]
Id = int | str

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_LONGEST_WORD = 32  # more than "-Infinity" or an escape takes


class CocoFile:
    """Without `masks`, segmentations are dropped as they are parsed."""

    def __init__(self, roots: Roots, path: str, masks: bool) -> None:
        self.path = path
        try:
            self._lists = json.loads(_text(roots, path), object_hook=_pack if masks else _strip)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise DataError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}. Repair it, or export it again.") from None
        if not isinstance(self._lists, dict) or "images" not in self._lists:
            found = f"has the keys {brief(list(self._lists))}" if isinstance(self._lists, dict) else "is not an object"
            raise _no_images(path, found)

    def entries(self, section: str) -> list[Fields]:
        """An absent section has no entries."""
        entries = self._lists.get(section) or []
        if not isinstance(entries, list):
            raise DataError(f"{self.path}: '{section}' must be a list, not {brief(entries)}.")
        return entries

    def place(self, section: str, number: int) -> str:
        """How messages name an entry."""
        entry = self.entries(section)[number]
        known_as = f" (id {brief(entry['id'])})" if isinstance(entry, dict) and "id" in entry else ""
        return f"{self.path}, {section}[{number}]{known_as}"

    def read(self, section: str, number: int, reader: Callable[..., Any], *arguments: Any) -> Any:
        """Call `reader` with an entry and the arguments, and name that entry in its DataError."""
        advance()
        entry = self._lists[section][number]
        try:
            if not isinstance(entry, dict):
                raise DataError(f"an entry must be an object, not {brief(entry)}.")
            return reader(entry, *arguments)
        except DataError as error:
            raise DataError(f"{self.place(section, number)}: {error}") from None

    def ids(self, section: str, key: str) -> Iterator[Id]:
        return (self.read(section, number, id_of, key) for number in range(len(self.entries(section))))

    def index(self, section: str) -> dict[Id, int]:
        """The number of the entry that has each id, in the file's order."""
        numbers: dict[Id, int] = {}
        for number, key in enumerate(self.ids(section, "id")):
            if (first := numbers.setdefault(key, number)) != number:
                raise DataError(
                    f"{self.place(section, number)}: {section}[{first}] has the same id. Give each its own."
                )
        return numbers


def _text(roots: Roots, path: str) -> str:
    """Raises ValueError from the first bytes, if nothing that follows could make them JSON."""
    contents = Contents(roots, path, "the annotation file")
    refuse_binary(path, contents.data, "Name the annotations' JSON file.")
    encoding = json.detect_encoding(bytes(contents.data[:4]))
    if not contents.is_whole:
        start = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(bytes(contents.data))
        try:
            json.loads(start)
        except json.JSONDecodeError as error:
            # The cut causes errors too: near it, or at the quote of a string that it falls in.
            if error.pos < len(start) - _LONGEST_WORD and not error.msg.startswith("Unterminated string"):
                raise
        if start.lstrip().startswith("["):
            raise _no_images(path, "is not an object")
    while contents.read_more():
        pass
    return contents.data.decode(encoding, "surrogatepass")


def _no_images(path: str, found: str) -> DataError:
    return DataError(f"{path} needs a list of 'images', but {found}. Export the data set in the COCO format.")


def _strip(entry: Fields) -> Fields:
    advance()
    entry.pop("segmentation", None)
    return entry


def _pack(entry: Fields) -> Fields:
    """As Python's numbers, the coordinates would take eight times the memory. Faults are reported later."""
    advance()
    with contextlib.suppress(TypeError, OverflowError):
        if isinstance(polygons := entry.get("segmentation"), list):
            entry["segmentation"] = [array("f", polygon) for polygon in polygons]
        elif isinstance(counts := entry.get("counts"), list):
            entry["counts"] = array("I", counts)
    return entry


def refusal(entry: Fields, key: str, rule: str) -> DataError:
    if key not in entry:
        return DataError(f"it needs '{key}', {rule}, and has only {brief(list(entry))}.")
    return DataError(f"'{key}' must be {rule}, not {brief(entry[key])}.")


def whole(value: Any) -> int | None:
    """7, 7.0 and "7" are all 7."""
    if type(value) is int:
        return value
    if (isinstance(value, float) and value.is_integer()) or (isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value)):
        return int(value)
    return None


def as_int32(value: Id, what: str, advice: str) -> int:
    if isinstance(value, str) or not -(2**31) <= value < 2**31:
        raise DataError(f"the {what} {brief(value)} is not an integer of 32 bits. {advice}")
    return value


def singles(values: Any) -> "array[float] | None":
    """A list of finite numbers, which may be written as strings, in single precision."""
    if not isinstance(values, list | array):
        return None
    try:
        result = values if isinstance(values, array) else array("f", map(float, values))
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(sum(result)) else None


def id_of(entry: Fields, key: str) -> Id:
    value = entry.get(key)
    if (number := whole(value)) is not None:
        return number
    if not isinstance(value, str):
        raise refusal(entry, key, "an integer or a string")
    return value


def text_of(entry: Fields, key: str) -> str:
    value = entry.get(key)
    if not isinstance(value, str) or not value or _NOT_TEXT.search(value):
        raise refusal(entry, key, "text")
    return value


def stated_size(image: Fields) -> tuple[int, int]:
    """Height and width, with 0 for one that is absent or makes no sense."""
    height, width = (whole(image.get(key)) or 0 for key in ("height", "width"))
    return height * (0 < height < 2**24), width * (0 < width < 2**24)


def size_of(image: Fields) -> tuple[int, int]:
    size = stated_size(image)
    for key, extent in zip(("height", "width"), size, strict=True):
        if not extent:
            raise refusal(image, key, "the image's number of pixels, for 'ratio' and 'pixelwise_masks'")
    return size


def box_of(annotation: Fields) -> "array[float]":
    box = singles(annotation.get("bbox"))
    if box is None or len(box) != 4:
        raise refusal(annotation, "bbox", "four finite numbers: x, y, width and height")
    return box


def is_crowd(annotation: Fields) -> bool:
    value = annotation.get("iscrowd")
    if value not in (None, 0, 1, "", "0", "1"):
        raise refusal(annotation, "iscrowd", "0 or 1")
    return value in (1, "1")
