"""A daemon's end of TLS, checked when it starts so that a bad certificate is not left for trainers to find."""

import contextlib
import ssl
from typing import Any

import grpc

from feedline._service.tls import present, read_pair, read_pem, trust
from feedline.errors import ArgumentError
from feedline_server.net.access import Access


class ServerTls:
    """Attributes:
    context: For HTTP. It checks a client's certificate, but leaves it to the guard to demand one.
    name: A name that the certificate is good for.
    """

    def __init__(self, access: Access) -> None:
        assert access.tls_cert
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        present(self.context, access.tls_cert, access.tls_key)
        self.name = _name_in(self.context, access.tls_cert)
        self._pair = read_pair(access.tls_cert, access.tls_key)
        self._client_ca: bytes | None = None
        if access.client_ca:
            trust(self.context, access.client_ca)
            self.context.verify_mode = ssl.CERT_OPTIONAL
            self._client_ca = read_pem(access.client_ca, "CERTIFICATE")

    def for_grpc(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([self._pair], self._client_ca, require_client_auth=bool(self._client_ca))


def _name_in(context: ssl.SSLContext, certificate: str) -> str:
    try:
        names = _as_a_client_sees(context, certificate).get("subjectAltName", ())
    except ssl.SSLError as error:
        why = getattr(error, "verify_message", error.reason)
        raise ArgumentError(f"no client would accept the certificate {certificate}: {why}. Get a new one.") from None
    for wanted in ("DNS", "IP Address"):
        for kind, name in names:
            if kind == wanted:
                return name.replace("*", "feedline")
    raise ArgumentError(f"the certificate {certificate} names no host. Get one with a subjectAltName.")


def _as_a_client_sees(server: ssl.SSLContext, certificate: str) -> dict[str, Any]:
    """Shake hands in memory, which checks the dates and the purpose, and is how `ssl` gives a certificate's fields."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    trust(client, certificate)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert() or {}
