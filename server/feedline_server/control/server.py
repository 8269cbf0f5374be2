"""Runs the control plane on a thread, which leaves signals to the command that started it."""

import dataclasses
import socket
import threading
from pathlib import Path

import uvicorn

from feedline._service.rest import ControlPlane
from feedline.errors import AccessError
from feedline_server.control.app import create_app
from feedline_server.control.auth import CertificateAwareProtocol, Guard
from feedline_server.control.db.database import Database
from feedline_server.control.fleet import Fleet
from feedline_server.net.access import Access
from feedline_server.net.addresses import WILDCARDS, host_and_port, listen
from feedline_server.net.tls import ServerTls

_OWN_CALL_SECONDS = 60


class ControlServer:
    """Accepts connections from the moment it is made until `stop`."""

    def __init__(
        self,
        state_dir: Path,
        host: str,
        port: int,
        access: Access | None = None,
        database_url: str | None = None,
        listener: socket.socket | None = None,
    ) -> None:
        """A `listener` is one that is bound to `host` already, and takes the place of `port`."""
        self._access = access = access or Access()
        self._tls = ServerTls(access) if access.tls_cert else None
        listener = listener or listen(host, port, access)
        self._database = Database(state_dir, database_url)
        reachable = dict(zip(WILDCARDS, ("127.0.0.1", "::1"), strict=True)).get(host, host)
        self.url = f"{'https' if self._tls else 'http'}://{host_and_port(reachable, listener.getsockname()[1])}"
        self._fleet = Fleet(self._database)
        config = uvicorn.Config(
            Guard(create_app(self._database, self._fleet, access), access, host),
            http=CertificateAwareProtocol,
            ws="none",
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=10,
        )
        config.load()
        config.ssl = self._tls.context if self._tls else None
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], name="feedline-rest", daemon=True)
        self._thread.start()

    def variables_for_own_workers(self) -> dict[str, str]:
        """The environment with which a child worker joins this control plane, and admits the same callers."""
        access = self._access
        if self._tls:
            # They call an address that the certificate need not name, and its authority may be unknown here.
            access = dataclasses.replace(access, ca_cert=access.ca_cert or access.tls_cert, control_name=self._tls.name)
            try:
                ControlPlane(self.url, _OWN_CALL_SECONDS, access.credentials()).request("GET", "/healthz")
            except AccessError as error:
                raise AccessError(
                    f"this service's own workers could not join it: {error} They show --client-cert, or else "
                    "--tls-cert, and trust --ca-cert, or else --tls-cert."
                ) from None
        settings = {"control": self.url} | dataclasses.asdict(access)
        return {f"FEEDLINE_{name.upper()}": str(value) for name, value in settings.items() if value}

    def worker_ids(self) -> set[str]:
        return {worker["id"] for worker in self._fleet.live_workers()}

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._database.close()
