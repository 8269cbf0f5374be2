"""Which proxy the environment names for a URL. The libraries each read the variables in their own way, so none may."""

import errno
import ipaddress
import os
import re
from urllib.parse import quote, unquote_to_bytes, urlsplit

from feedline_server.data.storage.retries import StoreError

_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
# The last "@" ends the login, so a password may hold any character, escaped or not.
_PROXY = re.compile(
    r"(?:(?P<scheme>\w+)://|//)?(?:(?P<login>.*)@)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?/?",
    re.ASCII | re.DOTALL | re.IGNORECASE,
)
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})")
# A cloud's metadata service answers only its own machine, and hands out credentials in the clear.
_METADATA = ("metadata.google.internal", "169.254.0.0/16", "fd00:ec2::/32", "fd20:ce::254")


def proxy_for(url: str) -> str:
    """In libcurl's form, or "" for none. Raises StoreError for a variable that is not a proxy's address."""
    parts = urlsplit(url)
    name, value = _variable(f"{parts.scheme}_proxy", "all_proxy")
    if not value:
        return ""
    host, port = (parts.hostname or "").rstrip("."), parts.port or (443 if parts.scheme == "https" else 80)
    exempt = _variable("no_proxy")[1].lower().replace(",", " ").split()
    return "" if any(_covers(entry, host, port) for entry in (*_METADATA, *exempt)) else _address(name, value)


def proxy_refusal(status: int) -> StoreError:
    advice = "Check the user and password in the worker's proxy variable, or name the store in NO_PROXY"
    return StoreError(errno.EINVAL, f"the proxy refused the request (HTTP {status}). {advice}")


def _variable(*names: str) -> tuple[str, str]:
    """The first that is set to anything."""
    found = ((name, os.environ.get(name, "").strip()) for lower in names for name in (lower, lower.upper()))
    return next((pair for pair in found if pair[1]), ("", ""))


def _covers(entry: str, host: str, port: int) -> bool:
    if with_port := _WITH_PORT.fullmatch(entry):
        return int(with_port[2]) == port and _covers(with_port[1], host, port)
    if entry == "*":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(f".{entry.strip('*.')}")
    try:
        return address in ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False)
    except ValueError:
        return False


def _address(name: str, value: str) -> str:
    found = _PROXY.fullmatch(value)
    scheme = (found["scheme"] or "http").lower() if found else ""
    if not found or scheme not in _SCHEMES or not 0 < int(found["port"] or 1) < 1 << 16:
        # Without the value, in which a password may stand anywhere.
        raise StoreError(
            errno.EINVAL,
            f"{name} is not the address of a proxy. Write it as http://user:password@host:port, or with https, socks4 "
            "or socks5, or name the store in NO_PROXY",
        )
    user_and_password = os.fsencode(found["login"] or "").split(b":", 1)
    login = ":".join(quote(unquote_to_bytes(part), "") for part in user_and_password)
    port = found["port"] or {"http": 80, "https": 443}.get(scheme, 1080)
    return f"{scheme}://{login and login + '@'}{found['host']}:{port}"
