"""The worker's listening end: its service, health checks and reflection."""

import concurrent.futures

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline._transport.chunks import INPUT_CHUNK_BYTES
from feedline_server.net.access import Access
from feedline_server.net.addresses import host_and_port, listen
from feedline_server.net.tls import ServerTls
from feedline_server.worker.rpc.auth import TokenInterceptor
from feedline_server.worker.rpc.service import MAX_LOADERS, MAX_RUNS, SERVICE_NAME, WorkerService

# A loader takes one for its stream and up to four for reads. They are started only when needed.
_CALL_THREADS = 5 * MAX_LOADERS + MAX_RUNS + 16
_GRPC_OPTIONS = {
    "grpc.max_receive_message_length": INPUT_CHUNK_BYTES + 1024,
    "grpc.so_reuseport": 0,  # or two workers could share a port without an error
    # Reclaims the slots of a trainer whose host has vanished, yet allows for one that sits in a debugger.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 600_000,
    "grpc.http2.ping_timeout_ms": 600_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 500,  # loaders ping often, to notice a frozen worker
    "grpc.http2.max_ping_strikes": 0,
}


def check_listening(host: str, port: int, access: Access) -> None:
    """Raise what would stop the server from starting, since gRPC would not say why."""
    listen(host, port, access).close()
    if access.tls_cert:
        ServerTls(access)


class GrpcServer:
    """Serves from the moment it is made until `stop`. `tls_name` is as in a client's Endpoint."""

    def __init__(self, service: WorkerService, host: str, port: int, access: Access) -> None:
        self._health = health.HealthServicer()
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        calls = concurrent.futures.ThreadPoolExecutor(_CALL_THREADS, "feedline-call")
        self._server = grpc.server(
            calls,
            interceptors=[TokenInterceptor(access)],
            options=list(_GRPC_OPTIONS.items()),
            maximum_concurrent_rpcs=_CALL_THREADS,
        )
        service.add_to(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        address, tls = host_and_port(host, port), ServerTls(access) if access.tls_cert else None
        self.tls_name = tls.name if tls else None
        self.port: int = (
            self._server.add_secure_port(address, tls.for_grpc()) if tls else self._server.add_insecure_port(address)
        )
        self._server.start()

    def fail_health_checks(self) -> None:
        self._health.enter_graceful_shutdown()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()
