"""Sends or receives megabytes over TLS in one call, without the GIL.

Python's `ssl` takes the GIL back after each record of 16 KiB. Beside a thread that is busy in Python, each time costs
5 ms. So once `ssl` has shaken hands and checked the certificates, its connection is read and written through OpenSSL's
buffering BIO, which loops until a request is met.
"""

import _ssl
import ctypes
import functools
import ssl
import sys
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Any, Self

import numpy as np

# From openssl/bio.h.
_BIO_CTRL_FLUSH, _BIO_C_SET_SSL, _BIO_NOCLOSE, _BIO_FLAGS_SHOULD_RETRY = 11, 109, 0, 8
_MOST_BYTES_A_CALL = 1 << 30  # it counts in an int
# Otherwise each record takes two system calls.
_READ_AHEAD_BYTES = 1 << 17
_SIGNATURES: dict[str, list[Any]] = {
    "BIO_f_buffer": [c_void_p],
    "BIO_f_ssl": [c_void_p],
    "BIO_new": [c_void_p, c_void_p],
    "BIO_push": [c_void_p, c_void_p, c_void_p],
    "BIO_ctrl": [c_long, c_void_p, c_int, c_long, c_void_p],
    "BIO_read": [c_int, c_void_p, c_void_p, c_int],
    "BIO_write": [c_int, c_void_p, c_void_p, c_int],
    "BIO_test_flags": [c_int, c_void_p, c_int],
    "BIO_free_all": [None, c_void_p],
    "ERR_clear_error": [None],
    "SSL_set_quiet_shutdown": [None, c_void_p, c_int],
    "SSL_set_read_ahead": [None, c_void_p, c_int],
    "SSL_set_default_read_buffer_len": [None, c_void_p, c_size_t],
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """The OpenSSL that `ssl` uses, or None if this Python hides it, as one that is linked statically may."""
    if sys.implementation.name != "cpython":
        return None
    try:
        found = ctypes.CDLL(getattr(_ssl, "__file__", None))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(found, name)
            function.restype, function.argtypes = result, arguments
        found.OpenSSL_version_num.restype = ctypes.c_ulong
        return found if found.OpenSSL_version_num() == ssl.OPENSSL_VERSION_NUMBER else None
    except (OSError, AttributeError):
        return None


class WholeTransfers:
    """For a blocking socket, which nothing else may read or write from now on."""

    @classmethod
    def over(cls, connection: ssl.SSLSocket) -> Self | None:
        """None if this Python does not allow it."""
        if not (openssl := library()):
            return None
        # CPython keeps the connection between these two, so finding them shows that the layout is the known one.
        owner = connection._sslobj  # type: ignore[attr-defined]
        to_socket, pointer, context = (c_void_p * 3).from_address(id(owner) + object.__basicsize__)
        is_known = (to_socket, context) == (id(weakref.ref(connection)), id(connection.context))
        return cls(openssl, owner, pointer) if is_known and pointer else None

    def __init__(self, openssl: ctypes.CDLL, owner: object, pointer: int) -> None:
        self._openssl, self._owner = openssl, owner
        records, self._bio = openssl.BIO_new(openssl.BIO_f_ssl()), openssl.BIO_new(openssl.BIO_f_buffer())
        if not (records and self._bio):
            raise MemoryError
        openssl.SSL_set_quiet_shutdown(pointer, 1)  # or freeing would write to the socket
        openssl.SSL_set_read_ahead(pointer, 1)
        openssl.SSL_set_default_read_buffer_len(pointer, _READ_AHEAD_BYTES)
        openssl.BIO_ctrl(records, _BIO_C_SET_SSL, _BIO_NOCLOSE, pointer)
        openssl.BIO_push(self._bio, records)

    def receive(self, target: memoryview) -> int:
        """As `recv_into` with MSG_WAITALL."""
        count = self._openssl.BIO_read(self._bio, _address(target), min(len(target), _MOST_BYTES_A_CALL))
        if count < 0:
            self._require_retry()
            raise BlockingIOError
        return count

    def send(self, data: memoryview) -> None:
        while data:
            if (count := self._openssl.BIO_write(self._bio, _address(data), min(len(data), _MOST_BYTES_A_CALL))) > 0:
                data = data[count:]
            else:
                self._require_retry()
        while self._openssl.BIO_ctrl(self._bio, _BIO_CTRL_FLUSH, 0, None) <= 0:
            self._require_retry()

    def close(self) -> None:
        self._openssl.BIO_free_all(self._bio)
        self._openssl.ERR_clear_error()

    def _require_retry(self) -> None:
        """A signal or the socket's timeout ends a call too."""
        if not self._openssl.BIO_test_flags(self._bio, _BIO_FLAGS_SHOULD_RETRY):
            self._openssl.ERR_clear_error()  # or this thread's next use of `ssl` would report it
            raise ConnectionError("the TLS connection has failed")


def _address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
