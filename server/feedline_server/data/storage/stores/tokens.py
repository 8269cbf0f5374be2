"""Says why a service that gives out credentials has given none: in its own words, less any secret that they quote."""

import contextlib
import errno
import html
import json
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote_plus

from feedline_server.data.storage.retries import StoreError, passing
from feedline_server.data.storage.stores.exchange import Exchange

_MOST_READ, _MOST_SHOWN = 1 << 16, 300
_SECRET_FIELD = re.compile("token$|secret|assertion", re.IGNORECASE)
_SECRET_HEADER = re.compile(r"authorization: *(?:\S+ Credential=([^/]+).*|\S+ (.+))|[\w-]*token: *(.+)", re.IGNORECASE)
# A key's id, or a long word that mixes both cases with digits.
_LIKE_A_SECRET = re.compile(r"A[KS]IA\w{12,}|(?<![\w+/=.-])(?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)[\w+/=.-]{40,}")
# STS could not ask the identity provider.
_PASSING_CODES = ("IDPCommunicationError",)


def failure_of(service: str, exchange: Exchange) -> OSError | None:
    if error := exchange.broke_off:
        return type(error)(error.errno, f"{service} gave no credentials: {error.strerror}")
    if exchange.status < 400:
        return None
    status = 429 if exchange.is_throttled else exchange.status
    return refusal(service, status, exchange.body.decode(errors="replace"), _secrets_in(exchange))


def refusal(service: str, status: int, body: str, secrets: Iterable[str] = ()) -> OSError:
    code, message = (_cleaned(text, secrets) for text in _code_and_message(body[:_MOST_READ]))
    answer = f"HTTP {status} {code}".strip() + (message and f": {message}")
    if status in (408, 429) or status >= 500 or code in _PASSING_CODES:
        return passing(f"{service} gave no credentials ({answer})")
    who = "the proxy" if status == 407 else service
    return StoreError(errno.EINVAL, f"{who} refused the worker's credentials ({answer})")


def _code_and_message(body: str) -> tuple[str, str]:
    """As AWS writes them in XML or JSON, as OAuth does, or as Google's APIs do."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        whole = json.loads(body)
        inner = whole["error"] if isinstance(whole.get("error"), dict) else whole
        fields = {name.lower(): value for name, value in inner.items() if isinstance(value, str)}
        code = fields.get("error") or fields.get("status") or fields.get("code", "")
        return code, fields.get("error_description") or fields.get("message", "")
    code, message = (body.partition(f"<{tag}>")[2].partition("<")[0] for tag in ("Code", "Message"))
    return html.unescape(code), html.unescape(message)


def _secrets_in(exchange: Exchange) -> list[str]:
    fields = parse_qsl(exchange.content.decode(errors="replace"))
    secrets = [value.strip() for name, value in fields if _SECRET_FIELD.search(name)]
    secrets += [found[found.lastindex or 0] for found in map(_SECRET_HEADER.fullmatch, exchange.headers) if found]
    return [*secrets, *map(quote_plus, secrets)]


def _cleaned(text: str, secrets: Iterable[str]) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, "…")
    # Further lines repeat the request whose signature was wrong.
    line = _LIKE_A_SECRET.sub("…", text.strip().partition("\n")[0][: 2 * _MOST_SHOWN])
    return "".join(filter(str.isprintable, line))[:_MOST_SHOWN].rstrip(".")
