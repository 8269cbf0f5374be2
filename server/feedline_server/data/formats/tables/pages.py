"""The pages of a Parquet column chunk, which pyarrow reads but does not show."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from feedline_server.data.formats.tables.runs import CODECS

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
# Field numbers in PageHeader and in DataPageHeaderV2.
_TYPE, _PLAIN_SIZE, _STORED_SIZE, _V2_HEADER = 1, 2, 3, 8
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7
# The types of Thrift's compact protocol that a page header holds.
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


@dataclass(frozen=True)
class Page:
    offset: int  # of `stored`, in the file
    stored: bytes
    codec: int  # into CODECS
    contents: bytes
    is_dictionary: bool


def read_pages(file: IO[bytes], chunk: Any) -> Iterator[Page]:
    """`chunk` is pyarrow's description. Raises OSError for what is not a page."""
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end, codec = offset + chunk.total_compressed_size, CODECS.index(chunk.compression)
    while offset < end:
        file.seek(offset)
        header = _read_struct(file)
        offset = file.tell() + header[_STORED_SIZE]
        if header[_TYPE] not in (_DATA, _DICTIONARY, _DATA_V2):
            continue
        # In version 2, the levels that mark nulls come first and are never compressed.
        newer = header.get(_V2_HEADER, {})
        levels = newer.get(_DEFINITION_BYTES, 0) + newer.get(_REPETITION_BYTES, 0)
        start = file.seek(levels, io.SEEK_CUR)
        contents = stored = file.read(header[_STORED_SIZE] - levels)
        if own_codec := codec if newer.get(_IS_COMPRESSED, True) and stored else 0:
            contents = decompress(stored, own_codec, header[_PLAIN_SIZE] - levels, asbytes=True)
        yield Page(start, stored, own_codec, contents, header[_TYPE] == _DICTIONARY)


def decompress(stored: Any, codec: int, size: int, asbytes: bool = False) -> Any:
    """Raises OSError for damaged bytes."""
    import pyarrow as pa  # optional, and every worker imports this module

    name = "lz4_raw" if CODECS[codec] == "LZ4" else CODECS[codec].lower()
    try:
        return pa.decompress(stored, size, name, asbytes=asbytes)
    except pa.ArrowInvalid as error:
        raise OSError(str(error)) from None


def _read_struct(file: IO[bytes]) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    number = 0
    while byte := _read_byte(file):
        number, kind = number + (byte >> 4) if byte >> 4 else _read_integer(file), byte & 15
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _read_integer(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file), io.SEEK_CUR)
        elif kind == _STRUCT:
            fields[number] = _read_struct(file)
        else:
            raise OSError(f"a page header has a field of the unknown type {kind}")
    return fields


def _read_integer(file: IO[bytes]) -> int:
    zigzag = _read_varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(file: IO[bytes]) -> int:
    value = shift = 0
    while (byte := _read_byte(file)) & 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift


def _read_byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise OSError("the file ends inside a page header")
    return byte[0]
