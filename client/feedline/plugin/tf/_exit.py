"""Gets TensorFlow's threads out of Python before the interpreter ends.

tf.data reads ahead on threads of its own. One that is inside Python when the interpreter shuts down never returns,
and the iterator's destructor then waits for it for ever. So at exit, calls under way are waited for, and later ones
end their iterator at once.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

# After a call, TensorFlow's own Python code still runs on that thread.
_QUIET_SECONDS = 0.2
# Python stops its thread pools, then waits for the program's other threads, and only then calls `close`.
_CLOSING_SECONDS = 5.0


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._inside = 0
        self._used = False

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises StopIteration once the interpreter is exiting."""
        with self._changed:
            self._inside, self._used = self._inside + 1, True
        try:
            if not self._closed.is_set():
                return function(*arguments)
        except RuntimeError as error:
            if "shutdown" not in str(error) or not self._closed.wait(_CLOSING_SECONDS):
                raise
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()
        raise StopIteration

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            while self._used and (self._changed.wait(_QUIET_SECONDS) or self._inside):
                pass


gate = _Gate()
# The first finalizer registers the exit hook of them all. It must run after ours, since it stops loaders and runs.
weakref.finalize(gate, int)
atexit.register(gate.close)
os.register_at_fork(after_in_child=lambda: _Gate.__init__(gate))  # the calls under way stayed in the parent
