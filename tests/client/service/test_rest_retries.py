import socket
from types import SimpleNamespace

import pytest

import feedline


def test_a_process_that_is_paused_between_two_tries_gets_the_usual_error(monkeypatch):
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(pauses), sleep=pauses.append)
    for module in ("_service.rest", "_core.deadline"):
        monkeypatch.setattr(f"feedline.{module}.time", clock)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        client = feedline.connect(f"http://127.0.0.1:{refusing.getsockname()[1]}", timeout=30)
        with pytest.raises(feedline.UnavailableError, match=r"cannot reach the service .*refused"):
            client.workers()
    assert pauses
