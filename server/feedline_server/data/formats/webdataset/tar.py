"""Finds the members of a tar file: V7, ustar, GNU or PAX, and several archives one after another.

`tarfile` takes some 60 µs a member and keeps them all, so this walks the headers in a native loop.
"""

import collections
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numba import int8, int64

from feedline.errors import DataError
from feedline_server.data.listing.shards import LARGEST_WINDOW, Shard
from feedline_server.native.compiling import cached_jit, jit

FILE, HARD_LINK, SYMBOLIC_LINK, SPARSE = range(4)
# A file up to this size comes with its contents, which lie next to its header anyway.
SMALL = 64

# A member's name is text[name:body]. Its link's target, or a small file's contents, is text[body:end].
MEMBER = np.dtype([(field, np.int64) for field in ("kind", "offset", "size", "name", "body", "end")])

_BLOCK = 512
# How much of what lies before a member's bytes names it: its header, and an extended header of one block.
LEAD = 3 * _BLOCK
_NAME_BYTES = 100
_MEMBERS_AT_ONCE, _TEXT_AT_ONCE = 1 << 13, 1 << 19
_MOST_LINKS_IN_A_CHAIN = 8
_MORE, _AT_END_MARKER, _BAD_HEADER, _CUT_SHORT = range(4)
_SIZE, _CHECKSUM, _TYPE, _LINK, _MAGIC, _PREFIX = 124, 148, 156, 157, 257, 345
_HAS_SPARSE_BLOCKS, _HAS_MORE_SPARSE_BLOCKS = 482, 504
_REGULAR, _HARD, _SYMBOLIC, _FIFO, _CONTIGUOUS, _OLD_SPARSE = b"01267S"
_LONG_NAME, _LONG_LINK, _PAX, _SOLARIS_PAX = b"LKxX"
_SLASH, _SPACE, _ZERO = b"/ 0"
_USTAR, _PAX_PATH, _PAX_LINK, _PAX_SIZE, _PAX_SPARSE, _PAX_SPARSE_NAME = (
    np.frombuffer(text, np.uint8)
    for text in (b"ustar\0", b"path=", b"linkpath=", b"size=", b"GNU.sparse.", b"GNU.sparse.name=")
)

_inner = jit()


class Member(NamedTuple):
    kind: int
    offset: int
    size: int
    name: bytes
    body: bytes


class Members(NamedTuple):
    table: np.ndarray  # of MEMBER
    text: np.ndarray

    @staticmethod
    def of(members: Sequence[Member]) -> "Members":
        rows, text = [], bytearray()
        for kind, offset, size, name, body in members:
            rows.append((kind, offset, size, len(text), len(text) + len(name), len(text) + len(name) + len(body)))
            text += name + body
        return Members(np.array(rows, MEMBER), np.frombuffer(text, np.uint8))

    def each(self) -> Iterator[Member]:
        text = self.text.tobytes()
        for kind, offset, size, name, body, end in self.table.tolist():
            yield Member(kind, offset, size, text[name:body], text[body:end])


def read_members(shard: Shard, look: Callable[[Members, np.ndarray, int], None] | None = None) -> Iterator[Members]:
    """The files and links, some thousands at a time. Each lot is valid until the next is asked for.

    `look` sees them sooner, with the window that holds their headers and its position.
    """
    # One window cannot hold more members than blocks, or more text than bytes.
    table = np.empty(_MEMBERS_AT_ONCE + LARGEST_WINDOW // _BLOCK, MEMBER)
    text = np.empty(_TEXT_AT_ONCE + LARGEST_WINDOW, np.uint8)
    position, count, used, state = 0, 0, 0, _MORE
    while position + _BLOCK <= shard.size:
        window, before = shard.window(position), count
        state, advance, count, used = _walk(window, position, shard.size, table, count, text, used)
        if look:
            look(Members(table[before:count], text[:used]), window, position)
        is_last = position + len(window) == shard.size
        position += advance
        if state == _BAD_HEADER or (not advance and len(window) == LARGEST_WINDOW):
            raise _bad_header(shard, position)
        if state == _CUT_SHORT or (not advance and is_last):
            raise DataError(f"it is cut short: the member at byte {position:,} does not fit. Copy or write it again.")
        if count >= _MEMBERS_AT_ONCE or used >= _TEXT_AT_ONCE:
            yield Members(table[:count], text[:used])
            count = used = 0
    if not position:
        raise _bad_header(shard, position)
    if state != _AT_END_MARKER:
        raise DataError(
            "it lacks the zeros that end a tar file, so it is cut short or its writer was not closed. Copy or write "
            "it again. If you know it to be whole, `truncate -s +1024` adds them."
        )
    yield Members(table[:count], text[:used])


def _bad_header(shard: Shard, position: int) -> DataError:
    if position:
        return DataError(f"the header at byte {position:,} is damaged. Copy or write the file again.")
    if compression := shard.compression():
        return DataError(
            f"it is compressed with {compression}, so a sample cannot be read without all before it. "
            "Store it as a plain .tar file."
        )
    return DataError("it is not a tar file." if shard.size else "it is empty. Copy or write it again.")


def follow_links(shard: Shard, links: Sequence[Member]) -> list[Member]:
    """The member that each link leads to. This reads the headers again, so that they need not all be kept."""
    reached = list(links)
    for _ in range(_MOST_LINKS_IN_A_CHAIN):
        targets = {row: _target(one) for row, one in enumerate(reached) if one.kind in (HARD_LINK, SYMBOLIC_LINK)}
        if not targets:
            return reached
        wanted, named = set(targets.values()), collections.defaultdict(list)
        for members in read_members(shard):
            for member in members.each():
                if (name := posixpath.normpath(member.name)) in wanted:
                    named[name].append(member)
        for row, target in targets.items():
            if not (candidates := named[target]):
                raise _broken_link(links[row])
            # Joined archives may repeat a name, and a link means the one that was written last before it.
            reached[row] = next((one for one in candidates[::-1] if one.offset < reached[row].offset), candidates[0])
    raise _broken_link(links[next(iter(targets))])


def _target(link: Member) -> bytes:
    folder = posixpath.dirname(link.name) if link.kind == SYMBOLIC_LINK else b""
    return posixpath.normpath(posixpath.join(folder, link.body))


def _broken_link(link: Member) -> DataError:
    return DataError(
        f"{os.fsdecode(link.name)} is a link to {os.fsdecode(link.body)}, which is not a file in this archive. "
        "Pack it again with `tar --dereference --hard-dereference`."
    )


def fits_in_a_header(name: bytes) -> bool:
    return len(name) < _NAME_BYTES and name.isascii()


@cached_jit(nogil=True)
def member_after(window: np.ndarray, offset: int, table: np.ndarray, text: np.ndarray) -> int:
    """The row of `table` that gets the file whose bytes begin at `offset`, or -1 if its headers describe none.

    `window` has the LEAD bytes before it, and room for SMALL more.
    """
    none = int64(0)
    is_extended = offset >= LEAD and window[_TYPE] in (_LONG_NAME, _PAX, _SOLARIS_PAX)
    for start in range(0 if is_extended else LEAD - _BLOCK, LEAD, LEAD - _BLOCK):
        last = _walk(window[start:], start, int64(1 << 62), table, none, text, none)[2] - 1
        if last >= 0 and table[last].offset == LEAD and table[last].kind == FILE:
            return last
    return -1


@cached_jit(nogil=True)
def _walk(
    data: np.ndarray, base: int, file_size: int, table: np.ndarray, count: int, text: np.ndarray, used: int
) -> tuple[int, int, int, int]:
    """Add the members whose headers lie wholly in `data`, which starts at `base` in the file.

    Returns why it stopped, how far on the next member starts, and the new `count` and `used`.
    """
    state = _MORE
    start = at = int64(0)  # of the member, and of the header in hand
    name = name_end = link = link_end = at  # where extended headers hold them
    long_size, is_sparse = -1, False
    while at + _BLOCK <= len(data):
        total = signed = 0
        for byte in data[at : at + _BLOCK]:
            total += byte
            signed += int8(byte)
        if not total and at == start:
            state, start, at = _AT_END_MARKER, at + _BLOCK, at + _BLOCK
            continue
        # The sum counts its own field as spaces, and some old writers took the bytes as signed.
        own = -8 * _SPACE
        for byte in data[at + _CHECKSUM : at + _CHECKSUM + 8]:
            own += byte
        checksum, size = _number(data, at + _CHECKSUM, at + _CHECKSUM + 8), _number(data, at + _SIZE, at + _SIZE + 12)
        if size < 0 or (checksum != total - own and checksum != signed - own):
            return _BAD_HEADER, at, count, used
        state, flag, body = _MORE, data[at + _TYPE], at + _BLOCK

        if flag in (_LONG_NAME, _LONG_LINK, _PAX, _SOLARIS_PAX):
            end = body + size
            if end > len(data):
                break
            if flag == _LONG_NAME:
                name, name_end = body, _string_end(data, body, end)
            elif flag == _LONG_LINK:
                link, link_end = body, _string_end(data, body, end)
            else:
                record, has_real_name = body, False
                while record < end and data[record]:  # each is "LENGTH KEY=VALUE\n"
                    length, key = _decimal(data, record, end)
                    key, record = key + 1, record + length
                    if not key < record <= end:
                        return _BAD_HEADER, at, count, used
                    if _starts_with(data, key, record - 1, _PAX_SPARSE):
                        is_sparse = True
                        if _starts_with(data, key, record - 1, _PAX_SPARSE_NAME):
                            name, name_end, has_real_name = key + len(_PAX_SPARSE_NAME), record - 1, True
                    elif _starts_with(data, key, record - 1, _PAX_PATH) and not has_real_name:
                        name, name_end = key + len(_PAX_PATH), record - 1
                    elif _starts_with(data, key, record - 1, _PAX_LINK):
                        link, link_end = key + len(_PAX_LINK), record - 1
                    elif _starts_with(data, key, record - 1, _PAX_SIZE):
                        long_size = _decimal(data, key + len(_PAX_SIZE), record)[0]
            at = end + -end % _BLOCK
            continue

        if flag == _OLD_SPARSE:
            is_sparse, more = True, data[at + _HAS_SPARSE_BLOCKS]
            while more and body + _BLOCK <= len(data):
                more, body = data[body + _HAS_MORE_SPARSE_BLOCKS], body + _BLOCK
            if more:
                break
        size = 0 if _HARD <= flag <= _FIFO else size if long_size < 0 else long_size
        if base + body + size > file_size:
            return _CUT_SHORT, start, count, used
        if size <= SMALL and body + size > len(data):
            break
        if flag in (0, _REGULAR, _CONTIGUOUS, _OLD_SPARSE, _HARD, _SYMBOLIC):
            member = table[count]
            member.kind = HARD_LINK if flag == _HARD else SYMBOLIC_LINK if flag == _SYMBOLIC else SPARSE * is_sparse
            member.offset, member.size, member.name = base + body, size, used
            if name == name_end:
                name, name_end = at, _string_end(data, at, at + _NAME_BYTES)
                # GNU's format keeps times where POSIX's has the prefix.
                if data[at + _PREFIX] and _starts_with(data, at + _MAGIC, body, _USTAR):
                    used = _append(text, used, data, at + _PREFIX, _string_end(data, at + _PREFIX, at + _PREFIX + 155))
                    text[used] = _SLASH
                    used += 1
            member.body = used = _append(text, used, data, name, name_end)
            if flag != _HARD and flag != _SYMBOLIC:
                link, link_end = body, body + (size if size <= SMALL else 0)
            elif link == link_end:
                link, link_end = at + _LINK, _string_end(data, at + _LINK, at + _LINK + _NAME_BYTES)
            member.end = used = _append(text, used, data, link, link_end)
            count += 1
        start = at = body + size + -size % _BLOCK
        name = name_end = link = link_end = at
        long_size, is_sparse = -1, False
    return state, start, count, used


@_inner
def _number(data: np.ndarray, at: int, end: int) -> int:
    """Octal or, after a byte of 128, base 256. -1 if it is neither, or absurd."""
    value = 0
    if data[at] == 128:
        for byte in data[at + 1 : end]:
            if value >> 52:
                return -1
            value = value * 256 + byte
        return value
    while at < end and data[at] == _SPACE:
        at += 1
    while at < end and _ZERO <= data[at] < _ZERO + 8:
        value, at = value * 8 + data[at] - _ZERO, at + 1
    return value if at == end or data[at] == 0 or data[at] == _SPACE else -1


@_inner
def _decimal(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    while at < end and _ZERO <= data[at] < _ZERO + 10 and not value >> 56:
        value, at = value * 10 + data[at] - _ZERO, at + 1
    return value, at


@_inner
def _string_end(data: np.ndarray, at: int, end: int) -> int:
    while at < end and data[at]:
        at += 1
    return at


@_inner
def _starts_with(data: np.ndarray, at: int, end: int, word: np.ndarray) -> bool:
    same = 0
    while same < len(word) and at + same < end and data[at + same] == word[same]:
        same += 1
    return same == len(word)


@_inner
def _append(text: np.ndarray, used: int, data: np.ndarray, at: int, end: int) -> int:
    for i in range(end - at):
        text[used + i] = data[at + i]
    return used + end - at
