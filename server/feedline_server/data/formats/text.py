"""The lines of a list or a table, however the text was saved."""

import codecs
import io
import re
from collections.abc import Iterator

from feedline.errors import DataError
from feedline_server.data.storage.roots import Roots

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NOT_TEXT = {
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}
# An extension, or a slash that is not part of a date.
_PATH = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{1,3}\b|^\S*[^\s\d][/\\]\S+$")


def resembles_a_path(text: str) -> bool:
    """Whether a name at the top, which names no file, is a missing sample rather than a heading."""
    return bool(_PATH.search(text))


class Text:
    """Holds the file's bytes, so that it can be gone through more than once with no object for each line."""

    def __init__(self, roots: Roots, path: str, what: str, encoding: str = "utf-8", remedy: str = "") -> None:
        """A byte order mark overrides `encoding`. `remedy` is another way out than saving as UTF-8."""
        self.path = path
        self._data = data = roots.read(path, what)
        self._encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), encoding)
        self._remedy = f"Save {what} as UTF-8{remedy}."
        for mark, kind in _NOT_TEXT.items():
            if data.startswith(mark):
                raise DataError(f"{path} is {kind}, not text. Save {what} as plain UTF-8 text.")

    def __iter__(self) -> Iterator[str]:
        """Each line, ended by a line feed however it was ended."""
        try:
            for number, line in enumerate(io.TextIOWrapper(io.BytesIO(self._data), self._encoding), start=1):
                if "\0" in line:
                    raise DataError(f"{self.where(number)}: it holds zero bytes, so it is not text. {self._remedy}")
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
        except UnicodeError:
            where = self.where(self._undecodable_line())
            raise DataError(f"{where}: this is not {self._encoding.upper()} text. {self._remedy}") from None

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _undecodable_line(self) -> int:
        try:
            self._data.decode(self._encoding)
        except UnicodeDecodeError as error:
            return len(re.findall(r"\r\n|\r|\n", self._data[: error.start].decode(self._encoding, "replace"))) + 1
        return 1
