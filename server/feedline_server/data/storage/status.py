"""What storage says of a file without reading it. Snapshots store times and tags, so their form never changes."""

import hashlib
import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

NO_TIME = -(2**63)

# A tag's last two bits say who gave it. The odd ones follow the contents alone. A web server's may follow the time.
S3_TAG, WEB_TAG, GCS_TAG = 1, 2, 3


class Status(NamedTuple):
    size: int
    time: int = NO_TIME  # of the last modification, in nanoseconds
    tag: int = 0  # a hash of an object's ETag or the like
    inode: int = 0  # 31 bits from a local file's inode and its ctime, which no program can set back


def local_status(found: os.stat_result) -> Status:
    time, inode = found.st_mtime_ns, hash((found.st_ino, found.st_ctime_ns)) % (2**31 - 1) + 1
    return Status(found.st_size, time if 0 <= time < 2**63 else _wrapped(time), 0, inode)


def tag_of(kind: int, text: str | None) -> int:
    if not text:
        return 0
    # A proxy may weaken an ETag, and listings differ from headers in their quotes.
    digest = hashlib.blake2b(text.removeprefix("W/").strip('"').encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) & ~3 | kind


def kind_of(tag: Any) -> Any:
    """Of one tag, or of each in an array."""
    return tag & 3


def follows_contents(tag: Any) -> Any:
    return tag & 1 == 1


def time_of_generation(generation: str | None) -> int:
    """Cloud Storage numbers each upload with its time in microseconds."""
    return _wrapped(int(generation) * 1000) if generation and generation.isdecimal() else NO_TIME


def time_of(text: str | None) -> int:
    """From a date as HTTP or ISO 8601 writes it. It is cut to whole seconds, which is all that a header has."""
    if not text:
        return NO_TIME
    try:
        moment = datetime.fromisoformat(text) if text[0].isdigit() else parsedate_to_datetime(text)
        return _wrapped(int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) * 10**9)
    except (ValueError, OverflowError):
        return NO_TIME


def _wrapped(number: int) -> int:
    """As native code would hold it. A time from Windows may lie in 1601."""
    return (number + 2**63) % 2**64 - 2**63
