"""Loads certificates for Python's TLS and for gRPC's, with errors that name the file.

gRPC does not say what is wrong with a file, so Python's `ssl` looks at each one first.
"""

import os
import ssl
from typing import NoReturn

import grpc
import httpx

from feedline._service.credentials import Credentials
from feedline.errors import AccessError, ArgumentError

# gRPC reports a failed handshake as UNAVAILABLE, like a worker that is down, so only its words tell them apart.
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "is not in peer certificate")


def read_pem(path: str, holding: str) -> bytes:
    """`holding` is the end of the label that one of its blocks must have: CERTIFICATE or PRIVATE KEY."""
    try:
        with open(path, encoding="utf-8-sig", errors="ignore") as file:
            text = file.read()
    except OSError as error:
        raise ArgumentError(f"cannot read the {holding.lower()} {path}: {error.strerror}.") from None
    if f"{holding}-----" not in text:
        raise ArgumentError(f"{path} holds no {holding.lower()} in PEM form, which is ASCII text with '-----BEGIN'.")
    return text.encode("ascii", "ignore")


def trust(context: ssl.SSLContext, authorities: str) -> None:
    text = read_pem(authorities, "CERTIFICATE").decode()
    try:
        context.load_verify_locations(cadata=text)
    except ssl.SSLError:
        raise ArgumentError(f"a certificate in {authorities} is damaged. Copy the file again.") from None


def present(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    """Without `key`, it is in the certificate's file."""

    def refuse_to_ask() -> NoReturn:
        raise ArgumentError(f"the key in {key or certificate} has a passphrase. Remove it with `openssl pkey`.")

    read_pair(certificate, key)
    try:
        context.load_cert_chain(certificate, key, refuse_to_ask)
    except ssl.SSLError as error:
        mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        why = "they do not belong together" if mismatch else f"one is damaged or too weak ({error.reason or 'bad PEM'})"
        raise ArgumentError(
            f"cannot use the certificate {certificate} with the key {key or certificate}: {why}."
        ) from None


def read_pair(certificate: str, key: str | None) -> tuple[bytes, bytes]:
    """The key and the certificate, in gRPC's order."""
    chain = read_pem(certificate, "CERTIFICATE")
    return read_pem(key or certificate, "PRIVATE KEY"), chain


def client_context(credentials: Credentials) -> ssl.SSLContext:
    if credentials.ca_cert:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the workers of `serve` trust its own certificate
        trust(context, credentials.ca_cert)
    else:
        context = httpx.create_ssl_context()
    if credentials.client_cert:
        present(context, credentials.client_cert, credentials.client_key)
    return context


def channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials:
    # httpx honours this variable and gRPC does not, which would trust a control plane and not its workers.
    path = credentials.ca_cert or os.environ.get("SSL_CERT_FILE")
    authorities = read_pem(path, "CERTIFICATE") if path else None
    pair = read_pair(credentials.client_cert, credentials.client_key) if credentials.client_cert else ()
    return grpc.ssl_channel_credentials(authorities, *pair)


def untrusted_worker(address: str, details: str) -> AccessError | None:
    """The error to raise, if a gRPC call has failed with these details because of the worker's certificate."""
    if not any(sign in details for sign in _UNTRUSTED):
        return None
    return AccessError(
        f"the certificate of the worker at {address} is not trusted, so nothing was sent to it. It must be in date, "
        f"and signed by an authority in ca_cert= or FEEDLINE_CA_CERT. gRPC says: {details}"
    )
