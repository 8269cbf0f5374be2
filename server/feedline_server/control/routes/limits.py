"""What a request may hold. Each limit is checked before the work that it bounds."""

import json
from collections.abc import AsyncIterator
from typing import TypeVar

import numpy as np
from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from feedline.errors import ArgumentError, LimitError

# Room for `files` with a few million names.
MAX_PIPELINE_BYTES = 256 << 20
# A pipeline needs 5.
MAX_NESTING = 32
# The parser holds the GIL throughout, and three bytes of `[],` cost it twenty times as many of memory.
# These leave 100 lists, objects and keys for each node of the largest graph, and 10 million files with labels.
MAX_STRUCTURE = 1_000_000
MAX_VALUES = 21_000_000

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:,'))

Message = TypeVar("Message", bound=BaseModel)


def stated_length(request: Request) -> int:
    """0 for a chunked body, which states none. The HTTP server has already refused one that is no number."""
    return 0 if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))


async def chunks_of(request: Request, limit: int) -> AsyncIterator[bytes]:
    most = f"{limit >> 20} MiB" if limit >> 20 else f"{limit:,} bytes"
    too_large, length = f"the request is larger than the limit of {most}.", 0
    if stated_length(request) > limit:
        raise LimitError(too_large)
    try:
        async for chunk in request.stream():
            if (length := length + len(chunk)) > limit:
                raise LimitError(too_large)
            yield chunk
    except ClientDisconnect:
        raise ArgumentError("the connection closed before the request was complete.") from None


async def read_message(request: Request, kind: type[Message], limit: int) -> Message:
    """For small bodies, which wait for no other. As a route's parameter, one would be read whatever its size."""
    return parse_message(b"".join([chunk async for chunk in chunks_of(request, limit)]), kind)


def parse_message(text: bytes | str, kind: type[Message]) -> Message:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise RequestValidationError([item | {"loc": ("body", *item["loc"])} for item in error.errors()]) from None


def check_json_extent(body: bytes) -> None:
    """Measure a pipeline's JSON without parsing it. Whether it is valid is left to the parser."""
    punctuation = _punctuation(body)
    brackets = np.frombuffer(punctuation.translate(None, b":,")[: 2 * MAX_STRUCTURE], np.uint8)
    depth = np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0)
    if depth > MAX_NESTING:
        raise ArgumentError(f"the pipeline's JSON is nested too deeply: the limit is {MAX_NESTING} levels.")
    if (structure := sum(map(punctuation.count, b"[{:"))) > MAX_STRUCTURE:
        raise LimitError(
            f"the pipeline's JSON has {structure:,} lists, objects and keys, and the limit is {MAX_STRUCTURE:,}."
        )
    if (values := punctuation.count(b",") + 1) > MAX_VALUES:
        raise LimitError(
            f"the pipeline's JSON has {values:,} values, and the limit is {MAX_VALUES:,}. "
            "Name files in a 'file_list', and give a large constant as an array."
        )


def _punctuation(body: bytes) -> bytes:
    """The brackets, colons and commas that are outside strings."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION), np.uint8)
    quotes = marks == ord('"')
    return marks[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
