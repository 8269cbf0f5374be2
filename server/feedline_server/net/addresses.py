"""Addresses and listening sockets, for the control plane and the worker alike."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Iterator

from feedline.errors import ArgumentError
from feedline_server.net.access import Access

log = logging.getLogger("feedline")

WILDCARDS = ("0.0.0.0", "::")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, access: Access) -> socket.socket:
    with _explaining(host, port, "--port"):
        if not _is_loopback(host):
            _allow_exposure(host, access)
    return bind(host, port, "--port")


def bind(host: str, port: int, flag: str) -> socket.socket:
    """For a host that `listen` has allowed. `flag` is the one that chose the port."""
    with _explaining(host, port, flag):
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


@contextlib.contextmanager
def _explaining(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise ArgumentError(f"cannot listen on {host_and_port(host, port)}: {why}. Change --host or {flag}.") from None


def _is_loopback(host: str) -> bool:
    """Of every address that the name has, since gRPC listens on them all."""
    found = socket.getaddrinfo(host or WILDCARDS[0], None, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _allow_exposure(host: str, access: Access) -> None:
    if not (access.token or access.insecure):
        raise ArgumentError(
            f"--host {host} without a token would let whoever can reach it read the data roots. Set FEEDLINE_TOKEN or "
            "--token, or pass --insecure if the network is trusted."
        )
    if not (access.token or access.client_ca):
        log.warning("listening on %s without authentication: whoever can reach it can read the data roots", host)
    elif not access.tls_cert:
        log.warning("listening on %s without TLS: tokens and batches cross the network in the clear", host)
