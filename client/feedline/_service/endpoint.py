"""How to call one worker."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Self

import grpc

from feedline._service import forks
from feedline._service.credentials import Credentials
from feedline._service.tls import channel_credentials
from feedline.errors import AccessError

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,  # or all channels to one address would share a connection
    "grpc.enable_http_proxy": 0,
    "SingleThreadedUnaryStream": 1,  # a chunk goes to its reader without a second thread between
}


@dataclass(frozen=True)
class Endpoint:
    address: str
    tls_name: str | None = None  # what the worker's certificate must name, or None if it does not use TLS
    credentials: Credentials = field(default_factory=Credentials)

    def __post_init__(self) -> None:
        if self.credentials.tls_only and not self.tls_name:
            raise AccessError(
                f"the control plane uses TLS and the worker at {self.address} does not, so nothing was sent to it. "
                "Start every worker with --tls-cert."
            )

    def channel(self, options: Mapping[str, int] | None = None) -> grpc.Channel:
        forks.begin_use()
        settings = [*_CHANNEL_OPTIONS.items(), *(options or {}).items()]
        if not self.tls_name:
            return grpc.insecure_channel(self.address, settings)
        # The control plane vouches for the name, so a worker's address need not be in its certificate.
        name = f"[{self.tls_name}]" if ":" in self.tls_name else self.tls_name
        named = ("grpc.ssl_target_name_override", name)
        return grpc.secure_channel(self.address, channel_credentials(self.credentials), [*settings, named])

    @property
    def metadata(self) -> list[tuple[str, str]]:
        """To send with every call."""
        return self.credentials.headers

    def pack(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        fields = json.loads(data)
        return cls(**fields | {"credentials": Credentials(**fields["credentials"])})
