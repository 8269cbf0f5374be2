"""What storage says of a file without reading it. Snapshots store times and tags, so their form never changes."""

import base64
import hashlib
import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

NO_TIME = -(2**63)

# A tag's last two bits say who gave it. The odd ones follow the contents alone. A web server's may follow the time.
S3_TAG, WEB_TAG, GCS_TAG = 1, 2, 3
_PRIME = 2**31 - 1


class Status(NamedTuple):
    """Of one file or, with an array in each field, of several."""

    size: Any
    time: Any = NO_TIME  # of the last modification, in nanoseconds
    tag: Any = 0  # a hash of an object's ETag or the like
    inode: Any = 0  # a local file's `inode_hash`


def local_status(found: os.stat_result) -> Status:
    inode = inode_hash(found.st_dev, found.st_ino, _wrapped(found.st_ctime_ns))
    return Status(found.st_size, _wrapped(found.st_mtime_ns), 0, inode)


def inode_hash(device: int, number: int, ctime: int) -> int:
    """31 bits from an inode's number and its ctime, which no program can set back. Native code runs this too."""
    # An untouched file may get another number on FUSE and SMB, which have no major device number, and on FAT, whose
    # times are coarse.
    if not device & 0xFFF00 or not ctime % 10**7:
        number = 0
    return (ctime % _PRIME + (number & _PRIME) * 48271) % _PRIME + 1


def tag_of(kind: int, text: str | None) -> int:
    if not text:
        return 0
    # A proxy may weaken an ETag, and listings differ from headers in their quotes.
    digest = hashlib.blake2b(text.removeprefix("W/").strip('"').encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) & ~3 | kind


def has_hash_of(status: Status, contents: np.ndarray) -> bool:
    """Whether a bucket's object has just these bytes. False also if S3 got it in parts, or encrypts it with KMS."""
    if len(contents) != status.size or not follows_contents(status.tag):
        return False
    if kind_of(status.tag) == S3_TAG:
        return status.tag == tag_of(S3_TAG, hashlib.md5(contents.data, usedforsecurity=False).hexdigest())
    return status.tag == tag_of(GCS_TAG, base64.b64encode(google_crc32c.value(contents.tobytes()).to_bytes(4)).decode())


def kind_of(tag: Any) -> Any:
    """Of one tag, or of each in an array."""
    return tag & 3


def follows_contents(tag: Any) -> Any:
    return tag & 1 == 1


def has_only_a_generation(status: Status) -> Any:
    """True of an object in Cloud Storage whose answers lack its hash."""
    return (status.tag == 0) & (status.inode == 0) & (status.time != NO_TIME)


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
    return number if 0 <= number < 2**63 else (number + 2**63) % 2**64 - 2**63
