"""The `tokenizers` library, whose interface changed at 1.0, and a bound on what it is given of a long text."""

import functools
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.graph.context import SampleError

# Characters. The library reads all of a text before it truncates, at up to 0.4 s a million.
_SHORTEST_PART, _PART_FOR_A_TOKEN, _LONGEST_PART = 2048, 16, 1 << 20
_SPACE = re.compile(r"\s")
_IDS = operator.attrgetter("ids")


def load_tokenizer(text: str, path: str) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise DataError(
            "it needs the tokenizers library. Run pip install 'feedline[tokenizers]', on each worker if there are any."
        ) from None
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except BaseException as error:
        _require_the_librarys(error)
        raise DataError(
            f"tokenizers {tokenizers.__version__} cannot load {path}: {error}. Save it again, or upgrade the library."
        ) from None


def _require_the_librarys(error: BaseException) -> None:
    """Rust's panics are no Exceptions, and their class cannot be imported."""
    if isinstance(error, MemoryError) or not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
        raise error


class Encoder:
    """Any number of threads may share it. The library leaves the GIL, and spreads a batch over threads of its own."""

    def __init__(self, text: str, path: str, max_length: int, adds_special_tokens: bool, keeps_end: bool) -> None:
        tokenizer, side = load_tokenizer(text, path), "left" if keeps_end else "right"
        self._max_length, self._keeps_end = max_length, keeps_end
        self._part = max(_SHORTEST_PART, _PART_FOR_A_TOKEN * max_length)
        if (special := len(tokenizer.encode("", add_special_tokens=adds_special_tokens))) >= max_length:
            raise ArgumentError(
                f"'max_length' is {max_length}, and {path} adds {special} special tokens to each text. Give more."
            )
        if hasattr(tokenizer, "enable_truncation"):
            tokenizer.enable_truncation(max_length, direction=side)
            encode = tokenizer.encode_batch_fast  # which leaves out the offsets
        else:
            import tokenizers

            truncation = vars(tokenizers)["Truncation"](max_length, direction=side)
            encode = functools.partial(tokenizer.encode_batch, truncation=truncation)
        self._encode = functools.partial(encode, add_special_tokens=adds_special_tokens)

    @property
    def longest_whole(self) -> int:
        """The most characters of a text that always go to the library as they are."""
        return 2 * self._part

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids one after another, and how many each text has. Raises SampleError."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        for row in np.flatnonzero(sizes > self.longest_whole).tolist():
            texts[row] = self._deciding_part(row, texts[row])
        ids = self._ids(texts, range(len(texts)))
        counts = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(itertools.chain.from_iterable(ids), np.int64, counts.sum()), counts

    def _ids(self, texts: list[str], rows: Sequence[int]) -> list[list[int]]:
        try:
            return list(map(_IDS, self._encode(texts)))
        except BaseException as error:
            _require_the_librarys(error)
            if len(texts) == 1:
                raise SampleError(rows[0], f"the tokenizer fails on its text: {error}") from None
        return [self._ids([text], [row])[0] for text, row in zip(texts, rows, strict=True)]

    def _deciding_part(self, row: int, text: str) -> str:
        """A part with the tokens of the whole: twice as much gives the same, and has a word's end after it."""
        size, limit = self._part, max(_LONGEST_PART, self._part)
        while 2 * size < len(text):
            part, double = (text[-n:] if self._keeps_end else text[:n] for n in (size, 2 * size))
            if size == limit or _SPACE.search(double[:size] if self._keeps_end else double[size:]):
                ids, more = self._ids([part, double], [row, row])
                if len(ids) == self._max_length and ids == more:
                    return part
            if size == limit:
                raise SampleError(
                    row,
                    f"its text has {len(text):,} characters, and {limit:,} of them are too few to tell its "
                    f"{self._max_length} tokens. Take out its blanks or overlong words, or shorten it.",
                )
            size = min(4 * size, limit)
        return text
