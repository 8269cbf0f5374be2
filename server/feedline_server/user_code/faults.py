"""Puts what a user's code raised into words."""

import os
import signal
import socket
import traceback
from collections.abc import Callable
from typing import TypeVar

from feedline._core.error_codes import OtherCodeError
from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.graph.context import MismatchError, SampleError

_Result = TypeVar("_Result")
# A status of gRPC is cut off at 800 characters, and the names of the node and the sample come first.
_MOST_CHARACTERS = 400


def described(error: BaseException, module: str) -> str:
    """As in "raised ValueError at blur.py:12: too small". The line is the innermost one in `module`'s package."""
    try:
        message = str(error)[:_MOST_CHARACTERS]
    except Exception:
        message = ""
    return f"raised {type(error).__name__}{_place(error, module)}{': ' * bool(message)}{message}"


def sample_error(row: int, error: BaseException, path: str, module: str) -> SampleError:
    """What the system refuses here, it may allow on another worker, which is then asked about the sample."""
    is_local = isinstance(error, MemoryError | ImportError) or (isinstance(error, OSError) and error.errno)
    return (MismatchError if is_local else SampleError)(row, f"{path} {described(error, module)}")


def describe_exit(status: int) -> str:
    """`status` is negative for a signal."""
    return f"kills a process ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


def missing_module(error: ModuleNotFoundError) -> OtherCodeError:
    """No sample's fault, so nothing is skipped for it."""
    return OtherCodeError(f"its code needs {brief(error.name)}, which {socket.gethostname()} lacks. Install it there.")


def for_whole_batch(call: Callable[[slice], _Result], rows: int, path: str) -> _Result:
    """`call` on all rows. If that raises, the blame goes to the first row on which it raises alike."""
    module = path.partition(":")[0]
    try:
        return call(slice(0, rows))
    except BaseException as error:
        kind, words = (type(error), _place(error, module)), described(error, module)
        if rows == 1:
            raise sample_error(0, error, path, module) from None
    for row in range(rows):
        try:
            call(slice(row, row + 1))
        except BaseException as error:
            if (type(error), _place(error, module)) == kind:
                raise sample_error(row, error, path, module) from None
    raise DataError(f"on a batch of {rows} samples, and on none of them alone, {path} {words}")


def _place(error: BaseException, module: str) -> str:
    by_package = [
        (str(frame.f_globals.get("__name__")).partition(".")[0], f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    theirs = [place for package, place in by_package if package not in ("feedline", "feedline_server", "importlib")]
    own = [place for package, place in by_package if package == module.partition(".")[0]]
    # A partial or a wrapper has a module that is not the user's, whose code is then the first that was entered.
    return "".join(f" at {os.path.basename(place)}" for place in own[-1:] or theirs[:1])
