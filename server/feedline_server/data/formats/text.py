"""The lines of a list, a table or an index, however the text was saved."""

import codecs
import functools
import io
import re
from collections.abc import Iterator

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.roots import Roots

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NOT_TEXT = {
    rb"PK\x03\x04": "a workbook or a zip archive",
    rb"\xd0\xcf\x11\xe0": "a workbook",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"PAR1": "a Parquet file",
    rb"\x93NUMPY": "a NumPy array",
    rb".{257}ustar(\0|  \0)": "a tar archive",
}
# Room for a table's cell that holds a mask or an image.
_LONGEST_LINE = 1 << 24
# An extension, or a slash that is not part of a date. Spaces are ruled out once, and not after each slash.
_PATH = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{1,3}\b|^(?=\S*+$)\S*[^\s\d][/\\]\S")


def resembles_a_path(text: str) -> bool:
    """Whether a name at the top, which names no file, is a missing sample rather than a heading."""
    return bool(_PATH.search(text))


def refuse_binary(path: str, start: bytes | bytearray, remedy: str) -> None:
    for mark, kind in _NOT_TEXT.items():
        if re.match(mark, start, re.DOTALL):
            raise DataError(f"{path} is {kind}, not text. {remedy}")


def index_lines(roots: Roots, path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line of a shard's index that is not blank."""
    lines = Text(roots, roots.resolve(path), "the index", errors="replace")  # it quotes names as the shard has them
    return ((number, fields) for number, line in enumerate(lines, start=1) if (fields := line.split()))


class Text:
    """Keeps the bytes that it has read, so that it can be gone through more than once with no object for each line."""

    def __init__(
        self,
        roots: Roots,
        path: str,
        what: str,
        encoding: str = "utf-8",
        remedy: str = "",
        errors: str = "strict",
        longest_line: int = _LONGEST_LINE,
    ) -> None:
        """A byte order mark overrides `encoding`. `remedy` is another way out than saving as UTF-8."""
        self.path = path
        self._what, self._errors, self._longest_line = what, errors, longest_line
        self._contents = Contents(roots, path, what)
        start = self._contents.data
        self._encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding)
        self._remedy = f"Save {what} as UTF-8{remedy}."
        refuse_binary(path, start, f"Name {what} itself, saved as plain UTF-8 text.")

    def __iter__(self) -> Iterator[str]:
        """Each line, ended by a line feed however it was ended."""
        text, longest = io.TextIOWrapper(self._contents.stream(), self._encoding, self._errors), self._longest_line
        try:
            for number, line in enumerate(iter(functools.partial(text.readline, longest + 1), ""), start=1):
                if "\0" in line:
                    raise DataError(f"{self.where(number)}: it holds zero bytes, so it is not text. {self._remedy}")
                if len(line) > longest and line[-1] != "\n":
                    raise DataError(
                        f"{self.where(number)}: {brief(line[:200])} is longer than the limit of {longest:,} characters "
                        f"for a line of {self._what}. Check that this is the right file."
                    )
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
        except UnicodeError:
            where = self.where(self._undecodable_line())
            raise DataError(f"{where}: this is not {self._encoding.upper()} text. {self._remedy}") from None

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _undecodable_line(self) -> int:
        data = self._contents.data
        try:
            data.decode(self._encoding)
        except UnicodeDecodeError as error:
            return len(re.findall(r"\r\n|\r|\n", data[: error.start].decode(self._encoding, "replace"))) + 1
        return 1
