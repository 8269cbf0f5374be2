"""Feedline's own traffic takes no proxy from the environment, unless FEEDLINE_PROXY names one."""

import http.server
import threading

import pytest

import feedline
from tests.harness.service import Service, contents
from tests.support import recipe

VARIABLES = [f(f"{name}_proxy") for name in ("http", "https", "all", "grpc") for f in (str.lower, str.upper)]


@pytest.fixture
def proxy():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.calls.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[]")

        do_GET = do_PUT = do_POST = do_CONNECT = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_workers_and_trainers_go_past_the_usual_proxy(proxy, data_root, two_epochs, monkeypatch):
    variables = dict.fromkeys(VARIABLES, proxy.url) | {"no_proxy": "", "NO_PROXY": ""}
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    # An address that only this machine has, and that is not exempt as 127.0.0.1 is.
    with Service(data_root, control_arguments=["--host", "127.0.0.2"], env={"FEEDLINE_TOKEN": "t"}, token="t") as own:
        assert "127.0.0.2" in own.url
        own.add_worker()
        own.client.register("train", recipe(size=96))
        with own.client.loader("train", transport="grpc") as loader:
            assert contents(loader) == two_epochs[0]
    assert not proxy.calls


@pytest.mark.parametrize("value", ["socks5://127.0.0.1:1", "ftp://127.0.0.1:1", "http://[", "127.0.0.1:port", " "])
def test_no_proxy_variable_stops_a_client(value, monkeypatch):
    for variable in (*VARIABLES, "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, value)
    assert feedline.connect("http://127.0.0.2:1").url == "http://127.0.0.2:1"


def test_a_proxy_is_taken_when_it_is_asked_for(proxy, client, monkeypatch):
    monkeypatch.setenv("FEEDLINE_PROXY", proxy.url)
    assert feedline.connect("http://127.0.0.2:1").workers() == []
    assert feedline.connect(client.url).workers()
    assert proxy.calls == ["http://127.0.0.2:1/v1/workers"]


@pytest.mark.parametrize("value", ["socks5://user:secret@127.0.0.1:1", "http://user:secret@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_is_refused_without_its_password(value, monkeypatch):
    monkeypatch.setenv("FEEDLINE_PROXY", value)
    with pytest.raises(feedline.ArgumentError, match="FEEDLINE_PROXY must be") as caught:
        feedline.connect("http://127.0.0.2:1")
    assert "secret" not in str(caught.value)
