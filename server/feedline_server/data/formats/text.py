"""The lines of a list, a table or an index, however the text was saved."""

import codecs
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.storage import gzipped
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.roots import Roots

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_NOT_TEXT = {
    rb"PK\x03\x04": "a workbook or a zip archive",
    rb"\xd0\xcf\x11\xe0": "a workbook",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"\x93NUMPY": "a NumPy array",
    rb".{257}ustar(\0|  \0)": "a tar archive",
}
# Room for a table's cell that holds a mask or an image.
_LONGEST_LINE = 1 << 24
# An extension, or a slash that is not part of a date. Spaces are ruled out once, and not after each slash.
_PATH = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{1,3}\b|^(?=\S*+$)\S*[^\s\d][/\\]\S")
_START_BYTES = 4096
# Past so many lines, a file is worth decompressing ahead, so that a fault is not met only after hours of them.
_MANY_LINES = 50_000
_AS_ZERO = "feedline-zero"
codecs.register_error(_AS_ZERO, lambda error: ("\0", error.end))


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
    """Can be gone through more than once, with no object for each line.

    Attributes:
        start: Its first characters.
        encoding: The codec's own name.
        may_mix_ends: Whether what has been read has both a lone CR and an LF, until `require_like_ends` accepts them.
    """

    def __init__(
        self,
        roots: Roots,
        path: str,
        what: str,
        encoding: str = "utf-8",
        remedy: str = "",
        errors: str = "strict",
        longest_line: int = _LONGEST_LINE,
        unzips: bool = False,
        keeps: bool = True,
    ) -> None:
        """A byte order mark overrides `encoding`. `remedy` is another way out than saving as UTF-8.

        If it `keeps` the file's bytes, storage is read only once.
        """
        self.path = path
        self._what, self._errors, self._longest_line = what, errors, longest_line
        contents = Contents(roots, path, what)
        self._contents = (lambda: contents) if keeps else functools.partial(Contents, roots, path, what, keeps=False)
        self.is_zipped = unzips and contents.data.startswith(gzipped.MAGIC)
        self._is_checked = self._has_like_ends = self.may_mix_ends = False
        start = contents.stream(self.is_zipped).read(_START_BYTES)
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        self.encoding = marked or codecs.lookup(encoding).name.removesuffix("-sig")
        self._remedy = f"Save {what} as UTF-8{remedy}."
        refuse_binary(path, start, f"Name {what} itself, saved as plain UTF-8 text.")
        self.start = start.decode(self.encoding, "replace").lstrip("\ufeff")

    def __iter__(self) -> Iterator[str]:
        """Each line, ended by a line feed however it was ended."""
        return (line.lstrip("\ufeff") for line in self._lines(None))  # files that were joined have a mark each

    def written(self) -> Iterator[tuple[int, str]]:
        """Each line with its own end and any byte order mark, after its offset in the bytes that any gzip holds."""
        offset, is_utf8 = 0, self.encoding == "utf-8"
        for line in self._lines(""):
            yield offset, line
            offset += len(line) if is_utf8 and line.isascii() else self.size_of(line)

    def size_of(self, text: str) -> int:
        """In the file's bytes."""
        return len(text.encode(self.encoding, "replace"))

    @functools.cached_property
    def is_seekable(self) -> bool:
        """Whether a part of it can be decoded alone, which it cannot in an encoding that shifts between scripts."""
        return self.size_of("\u3042\u4e2d" * 2) == 2 * self.size_of("\u3042\u4e2d")

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def require_like_ends(self, rows: Iterable[tuple[int, int]]) -> None:
        """Refuse a file in which lone CRs divide some rows and LFs others, since one kind may be part of a text.

        `rows` has each one's first and last line. CR CR LF, as Python's csv module writes on Windows, counts as an LF.
        """
        lines, last = enumerate(self._lines(""), start=1), 0
        ended: dict[bool, tuple[int, str]] = {}  # the first row's end with an LF, and the first without
        for start, end in rows if self._has_lone_cr() else ():
            if last:
                number, line = next(one for one in lines if one[0] == last)
                blanks = (blank for _, blank in itertools.islice(lines, start - last - 1))
                ended.setdefault(any(one.endswith("\n") for one in itertools.chain([line], blanks)), (number, line))
            if len(ended) == 2:
                number, line = ended[False]
                raise DataError(
                    f"{self.where(number)}: a lone carriage return (CR) follows {brief(line[-80:-1])}, but line "
                    f"{ended[True][0]} ends in a line feed, so it is unclear which of them end rows. Remove the stray "
                    f"one or put quotes around its cell, or save {self._what} with one kind of line end."
                )
            last = end
        self._has_like_ends, self.may_mix_ends = True, False

    def _has_lone_cr(self) -> bool:
        """Outside CR CR LF. This takes far less time than finding the rows."""
        pairs = itertools.pairwise(self._pieces(self._open("replace", "")))
        return any(line[-1] == "\r" and following != "\r\n" for line, following in pairs)

    def _open(self, errors: str, newline: str | None) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._contents().stream(self.is_zipped), self.encoding, errors, newline)

    def _pieces(self, text: io.TextIOWrapper) -> Iterator[str]:
        return iter(functools.partial(text.readline, self._longest_line + 2), "")

    def _lines(self, newline: str | None) -> Iterator[str]:
        longest, text = self._longest_line, self._open(self._errors, newline)
        try:
            for number, line in enumerate(self._pieces(text), start=1):
                if type(ends := text.newlines) is tuple and "\r" in ends:
                    self.may_mix_ends = not self._has_like_ends
                if number == _MANY_LINES and self.is_zipped:
                    self._check_gzip()
                if "\0" in line:
                    raise DataError(f"{self.where(number)}: it holds zero bytes, so it is not text. {self._remedy}")
                if len(line) > longest and len(line.rstrip("\r\n")) > longest:
                    raise DataError(
                        f"{self.where(number)}: {brief(line[:200])} is longer than the limit of {longest:,} characters "
                        f"for a line of {self._what}. Check that this is the right file."
                    )
                yield line
        except UnicodeError:
            name = self.encoding.upper().removesuffix("-LE").removesuffix("-BE")
            raise DataError(
                f"{self.where(self._undecodable_line())}: this is not {name} text. {self._remedy}"
            ) from None

    def _check_gzip(self) -> None:
        if not self._is_checked:
            stream = self._contents().stream(unzipped=True)
            while stream.read(1 << 20):
                pass
            self._is_checked = True

    def _undecodable_line(self) -> int:
        with contextlib.suppress(UnicodeError):
            lines = enumerate(self._pieces(self._open(_AS_ZERO, None)), start=1)
            return next((number for number, line in lines if "\0" in line), 1)
        return 1
