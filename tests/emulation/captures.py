"""Which calls break the capture of a CUDA graph in the global mode, as PyTorch makes them. No graph is recorded."""

import threading

# For each stream that is capturing, whether its capture still stands.
valid = {}


class _Thread(threading.local):
    is_relaxed = False


thread = _Thread()


class CaptureError(RuntimeError):
    pass


def begin(stream):
    valid[stream] = True


def end(stream):
    if not valid.pop(stream):
        raise CaptureError("cudaErrorStreamCaptureInvalidated")


def conflicting_call():
    """One that no mode allows: a wait for the whole context, or for a captured event."""
    if valid:
        valid.update(dict.fromkeys(valid, False))
        raise CaptureError("cudaErrorStreamCaptureUnsupported")


def unsafe_call():
    """One that allocates, frees or waits."""
    if not thread.is_relaxed:
        conflicting_call()
