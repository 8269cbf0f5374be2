"""What a client shows to the service, and what it checks the service against."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from feedline.errors import ArgumentError

PathLike = str | os.PathLike[str]

# gRPC drops a call whose headers pass 8 KiB.
_MAX_TOKEN_LENGTH = 4096


@dataclass(frozen=True)
class Credentials:
    """The paths name PEM files. All fields are JSON values, so that they can be handed to a helper process."""

    token: str | None = field(default=None, repr=False)
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    control_name: str | None = None  # what the control plane's certificate must name, if not the host in its URL
    tls_only: bool = False  # the control plane is reached over TLS, so workers must be too

    def __post_init__(self) -> None:
        if self.client_key and not self.client_cert:
            raise ArgumentError("a client key was given without its certificate. Set client_cert (--client-cert) too.")

    @classmethod
    def resolve(
        cls,
        token: str | None = None,
        ca_cert: PathLike | None = None,
        client_cert: PathLike | None = None,
        client_key: PathLike | None = None,
    ) -> Self:
        """What is None comes from its FEEDLINE_* variable. An empty string stands for nothing."""
        token = _token_from_variables() if token is None else token
        return cls(
            None if token == "" else check_token("the token", token),
            _path("ca_cert", ca_cert),
            _path("client_cert", client_cert),
            _path("client_key", client_key),
        )

    @property
    def headers(self) -> list[tuple[str, str]]:
        """For HTTP and gRPC alike."""
        return [("authorization", f"Bearer {self.token}")] if self.token else []


def check_token(what: str, token: Any) -> str:
    """Return it without the line end that a file of secrets leaves. No message quotes it, as httpx's would."""
    if not isinstance(token, str):
        raise ArgumentError(f"{what} must be a str, not {type(token).__name__}.")
    if not re.fullmatch(rf"[!-~]{{1,{_MAX_TOKEN_LENGTH}}}", token := token.strip()):
        raise ArgumentError(
            f"{what} must be 1 to {_MAX_TOKEN_LENGTH:,} ASCII characters without spaces. "
            "`openssl rand -hex 32` makes a good one."
        )
    return token


def token_in_file(what: str, path: PathLike) -> str:
    """`what` is the flag or the variable that names the file."""
    # Anything but a full path may be a token that was given by mistake.
    file = f"{path} ({what})" if os.path.isabs(path) else f"the file that {what} names"
    try:
        with open(os.path.expanduser(path), encoding="ascii", errors="replace") as stream:
            text = stream.read(2 * _MAX_TOKEN_LENGTH)
    except OSError as error:
        raise ArgumentError(f"cannot read a token from {file}: {error.strerror}.") from None
    if not text.strip():
        raise ArgumentError(f"{file} is empty. It must hold a token; `openssl rand -hex 32` makes a good one.")
    return check_token(f"the token in {file}", text)


def _token_from_variables() -> str:
    token, path = os.environ.get("FEEDLINE_TOKEN", ""), os.environ.get("FEEDLINE_TOKEN_FILE")
    if token and path:
        raise ArgumentError("FEEDLINE_TOKEN and FEEDLINE_TOKEN_FILE are both given. Keep one of them.")
    return token_in_file("FEEDLINE_TOKEN_FILE", path) if path else token


def _path(name: str, given: Any) -> str | None:
    path = os.environ.get(f"FEEDLINE_{name.upper()}", "") if given is None else given
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{name} must be the path of a PEM file, not {type(path).__name__}.")
    # Absolute, because it is read again for each connection, and the trainer may change its folder.
    return pem_path(name, path) if path else None


def pem_path(what: str, path: PathLike) -> str:
    if "-----BEGIN" in os.fspath(path):  # an error about a missing file would quote the key
        raise ArgumentError(f"{what} must be the path of a PEM file, not its contents.")
    return os.path.abspath(os.path.expanduser(path))
