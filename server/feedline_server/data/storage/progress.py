"""Tells slow work on a data set from work that hangs. A listing has a process to itself, so one count serves."""

_steps = 0


def advance() -> None:
    """Call it when storage has answered, or some of the answer has been parsed. Any thread may."""
    global _steps
    _steps += 1


def steps() -> int:
    """Only its changes mean anything."""
    return _steps
