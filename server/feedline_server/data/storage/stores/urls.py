"""The one spelling of a URL, by which it is compared with the data roots.

In s3:// and gs:// the key is literal, as in those services' own tools. In http:// and https:// it is percent-encoded.
"""

import re
from urllib.parse import quote, unquote, unquote_to_bytes

from feedline.errors import DataError

# It takes in fsspec's chains, such as "zip::s3://", so that they are refused and not taken for local paths.
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]*://")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_HOST = re.compile(r"([a-z0-9_][a-z0-9._-]*|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_UNESCAPED = "!$&'()*+,;=:@"


def is_url(path: str) -> bool:
    return "://" in path and bool(_SCHEME.match(path))


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def split(url: str) -> tuple[str, str, str]:
    """The scheme, the bucket or host, and the rest without its first slash."""
    scheme, _, rest = url.partition("://")
    place, _, key = rest.partition("/")
    return scheme, place, key


def child(folder: str, name: str) -> str:
    """`name` is a relative path, in which no character is special."""
    return f"{folder.removesuffix('/')}/{quote(_utf8(name), _UNESCAPED + '/') if is_web(folder) else name}"


def canonical(url: str) -> str:
    """Without dots, doubled slashes or a last slash. A refusal does not repeat what may be a secret."""
    scheme, place, key = split(url)
    scheme = scheme.lower()
    if scheme not in ("s3", "gs", *_DEFAULT_PORTS):
        raise DataError(f"{scheme}:// cannot be read. Use a path, or a URL with s3://, gs://, http:// or https://.")
    on_web = scheme in _DEFAULT_PORTS
    if "@" in place or "?" in place or (on_web and "?" in key):
        raise DataError(
            f"a URL with {scheme}:// holds a user name or a query, which would put credentials into the pipeline. "
            "Give the plain URL: a worker uses its own credentials. Write a '?' in a file's name as %3F."
        )
    if on_web:
        place = place.lower().removesuffix(_DEFAULT_PORTS[scheme])
    if not (_HOST if on_web else _BUCKET).fullmatch(place):
        raise DataError(f"a URL with {scheme}:// does not begin with a valid {'host' if on_web else 'bucket'} name.")
    if not key.isascii():
        _utf8(key)
    parts: list[str] = []
    for written in key.split("/"):
        part = _web_part(written, url) if on_web else written
        if part == "..":
            if not parts:
                raise DataError(f"'{url}' leads outside {scheme}://{place}. Give a whole URL instead.")
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return "/".join([f"{scheme}://{place}", *parts])


def _web_part(written: str, url: str) -> str:
    part = quote(unquote_to_bytes(_utf8(written)), _UNESCAPED)
    # Some servers decode twice, take a backslash or %2F for a slash, or drop what follows a semicolon.
    plain = part
    while "%" in plain and plain != (plain := unquote(plain)):
        pass
    if part != ".." and ".." in plain and ".." in re.split(r"[/\\;]", plain):
        raise DataError(f"'{url}' holds a disguised '..', which may lead outside the data roots. Write it plainly.")
    return part


def _utf8(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise DataError(f"{text!a} is not valid Unicode, so it cannot be part of a URL.") from None
