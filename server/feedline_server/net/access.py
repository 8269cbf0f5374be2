"""Who may call a daemon, and over what."""

import ctypes
import enum
import hashlib
import hmac
from dataclasses import dataclass, field

from feedline._service.credentials import Credentials
from feedline.errors import AccessError, ArgumentError

_PR_SET_DUMPABLE = 4


class Role(enum.Enum):
    READER = enum.auto()  # reads pipelines, lists workers and pulls batches
    OWNER = enum.auto()


@dataclass(frozen=True)
class Access:
    """Each field is the flag of its name. Those from `ca_cert` on are for a worker's calls to its control plane."""

    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    client_ca: str | None = None
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    control_name: str | None = None

    def __post_init__(self) -> None:
        if self.read_token and not self.token:
            raise ArgumentError("--read-token needs --token too, for workers and for those who register pipelines.")
        if self.read_token and self.read_token == self.token:
            raise ArgumentError("--read-token is the same as --token, so it would allow everything. Choose another.")
        if not self.tls_cert and (self.tls_key or self.client_ca):
            raise ArgumentError(f"{'--tls-key' if self.tls_key else '--client-ca'} needs --tls-cert too.")

    def credentials(self) -> Credentials:
        """What a worker shows to its control plane."""
        has_own = self.client_cert or self.client_key
        pair = (self.client_cert, self.client_key) if has_own else (self.tls_cert, self.tls_key)
        return Credentials(self.token, self.ca_cert, *pair, self.control_name)

    def role_of(self, authorization: str | None, daemon: str) -> Role:
        """Judge a call by its Authorization header. `daemon` is how the refusal names this process."""
        if not self.token:
            return Role.OWNER
        scheme, _, shown = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AccessError(
                f"{daemon} needs a token. Set FEEDLINE_TOKEN, pass token= to connect(), or send the header "
                "'Authorization: Bearer TOKEN'."
            )
        for role, token in ((Role.OWNER, self.token), (Role.READER, self.read_token)):
            if token and hmac.compare_digest(_digest(shown.strip()), _digest(token)):
                return role
        raise AccessError(
            f"{daemon} does not accept this token. FEEDLINE_TOKEN or token= must be its --token or --read-token, "
            "and the control plane and every worker need the same two."
        )


def hide_process() -> None:
    """Keep this process's memory and environment, and so its tokens, from other processes of its user."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _digest(token: str) -> bytes:
    # Digests are equally long, so the time of a comparison does not tell the token's length either.
    return hashlib.sha256(token.encode(errors="replace")).digest()
