"""Checks the token of every gRPC call but health checks. Either token will do: no call changes a worker's state."""

import functools
from collections.abc import Callable

import grpc
from grpc_health.v1 import health

from feedline._core.error_codes import GRPC_ERROR_KEY, encode_error, grpc_status
from feedline.errors import AccessError
from feedline_server.net.access import Access

_PROBES = f"/{health.SERVICE_NAME}/"


class TokenInterceptor(grpc.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler], call: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler:
        try:
            if not call.method.startswith(_PROBES):
                self._access.role_of(dict(call.invocation_metadata).get("authorization"), "the worker")
        except AccessError as error:
            # This kind of handler suits every method, and runs without waiting for a message.
            return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, error.with_traceback(None)))
        return continuation(call)


def _refuse(error: AccessError, _: object, context: grpc.ServicerContext) -> None:
    kind, message = encode_error(error)
    context.set_trailing_metadata([(GRPC_ERROR_KEY, kind)])
    context.abort(grpc.StatusCode[grpc_status(error)], message)
