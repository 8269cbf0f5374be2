"""Whether gRPC can be trusted in this process, which may be a fork of one that used it.

gRPC prepares for a fork only while no thread is inside it. Otherwise the child's first call may abort the process.
"""

import os
import weakref

from feedline.errors import StateError

# Whatever keeps a thread inside gRPC.
open_calls = weakref.WeakSet[object]()

_is_used = _is_inherited = _is_broken = False


def is_inherited() -> bool:
    """Whether a parent has used gRPC at all. Its threads outlast a call by a moment, so they may have been there."""
    return _is_inherited


def begin_use() -> None:
    global _is_used
    if _is_broken:
        raise StateError(
            "this process is a fork of one in which a loader or a runner was reading, and gRPC does not survive that. "
            "Close those before the fork, or start processes with 'spawn'. A loader works here, without helper=False."
        )
    _is_used = True


def _after_fork() -> None:
    global _is_inherited, _is_broken
    _is_inherited, _is_broken = _is_used, _is_broken or bool(open_calls)


os.register_at_fork(after_in_child=_after_fork)
