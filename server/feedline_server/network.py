"""Addresses and listening sockets, for the control plane and the worker alike."""

import ipaddress
import logging
import socket

from feedline.errors import ArgumentError

log = logging.getLogger("feedline")

WILDCARDS = ("0.0.0.0", "::")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ArgumentError(
            f"cannot listen on {host_and_port(host, port)}: {reason}. Change --host or --port."
        ) from None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("listening on %s without authentication: whoever can reach it can read the data roots", host)
    return listener
