"""How errors cross HTTP and gRPC: as a type name and a message, under a matching status."""

import contextlib
from collections.abc import Iterator

from feedline import errors

GRPC_ERROR_KEY = "feedline-error"


class BrokenGpuError(errors.UnavailableError):
    """A worker's GPU has failed, and the worker is exiting."""


class BusyError(errors.LimitError):
    """A worker has no room for a loader or a call now, and may have later."""


class OtherCodeError(errors.StateError):
    """A worker's user code is not the version's. Another worker's may be."""


class WorkerArgumentError(errors.ArgumentError):
    """A worker refuses a pipeline that has been registered. Another worker may take it."""


class WorkerDataError(errors.DataError):
    """A worker cannot read the data or start the code. Another worker may."""


@contextlib.contextmanager
def blaming_the_worker() -> Iterator[None]:
    """For work that succeeded when the version was registered, so that a failure says nothing of the version."""
    try:
        yield
    except errors.ArgumentError as error:
        raise WorkerArgumentError(*error.args) from None
    except errors.DataError as error:
        raise WorkerDataError(*error.args) from None


# The HTTP status and the name of the gRPC status code.
_STATUS: dict[type[errors.FeedlineError], tuple[int, str]] = {
    errors.AccessError: (401, "UNAUTHENTICATED"),
    WorkerArgumentError: (422, "INVALID_ARGUMENT"),
    errors.ArgumentError: (422, "INVALID_ARGUMENT"),
    WorkerDataError: (422, "FAILED_PRECONDITION"),
    errors.DataError: (422, "FAILED_PRECONDITION"),
    errors.DeviceError: (500, "INTERNAL"),
    BusyError: (413, "RESOURCE_EXHAUSTED"),
    errors.LimitError: (413, "RESOURCE_EXHAUSTED"),
    errors.NotFoundError: (404, "NOT_FOUND"),
    OtherCodeError: (409, "FAILED_PRECONDITION"),
    errors.StateError: (409, "FAILED_PRECONDITION"),
    errors.TransportError: (409, "FAILED_PRECONDITION"),
    BrokenGpuError: (503, "UNAVAILABLE"),
    errors.UnavailableError: (503, "UNAVAILABLE"),
    errors.FeedlineError: (500, "INTERNAL"),
}
_BY_NAME = {kind.__name__: kind for kind in _STATUS}


def _public_type(error: BaseException) -> type[errors.FeedlineError]:
    return next((kind for kind in _STATUS if isinstance(error, kind)), errors.FeedlineError)


def http_status(error: BaseException) -> int:
    return _STATUS[_public_type(error)][0]


def grpc_status(error: BaseException) -> str:
    return _STATUS[_public_type(error)][1]


def encode_error(error: BaseException) -> tuple[str, str]:
    """Return the type name and the message, as valid UTF-8 even if it quotes a file name that is not."""
    known = isinstance(error, errors.FeedlineError)
    message = str(error) if known else f"internal error ({type(error).__name__}: {error}). The server's log has more."
    return _public_type(error).__name__, message.encode(errors="backslashreplace").decode()


def decode_error(name: str, message: str) -> errors.FeedlineError:
    return _BY_NAME.get(name, errors.FeedlineError)(message)
