"""The trainer's end of the tcp transport."""

import concurrent.futures
import contextlib
import itertools
import random
import signal
import socket
import ssl
import threading

import pytest

import feedline
from feedline._core import timing
from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from feedline._transport import selection
from feedline._transport.base import Handshake, NoAnswerError
from feedline._transport.registry import TRANSPORTS
from feedline._transport.tcp import openssl
from feedline._transport.tcp.channel import Channel
from feedline.v1 import worker_pb2 as wire
from tests.harness.certificates import Authority
from tests.harness.ports import free_port
from tests.harness.service import contents
from tests.support import recipe


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("tcp") / "authority")
    (serving := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
        *authority.for_server("server", "127.0.0.1").values()
    )
    return serving, ssl.create_default_context(cafile=authority.path)


@pytest.fixture(params=["plain", "tls", "tls without the library"])
def ends(request, contexts, monkeypatch):
    """A worker's channel and a trainer's."""
    if request.param == "tls without the library":
        monkeypatch.setattr(openssl, "library", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far = listener.accept()[0]
    if request.param != "plain":
        far = contexts[0].wrap_socket(far, server_side=True, do_handshake_on_connect=False)
        near = contexts[1].wrap_socket(near, server_hostname="127.0.0.1", do_handshake_on_connect=False)
    with contextlib.closing(Channel(far)) as worker, contextlib.closing(Channel(near)) as trainer:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(Channel.open, (worker, trainer)))
        yield worker, trainer


def test_bytes_arrive_whole_however_they_are_cut(ends):
    def pieces(draw):
        edges = [0]
        while edges[-1] < len(data):
            edges.append(min(len(data), edges[-1] + draw.choice([1, 31, 4096, 4097, 16384, 50_000, 700_000])))
        return list(itertools.pairwise(edges))

    (worker, trainer), data = ends, random.Random(0).randbytes(8 << 20)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        sent = threads.submit(lambda: [worker.send(data[start:end]) for start, end in pieces(random.Random(1))])
        assert b"".join(trainer.read(end - start) for start, end in pieces(random.Random(2))) == data
        sent.result()


@pytest.mark.parametrize("ends", ["plain", "tls"], indirect=True)
def test_megabytes_take_one_call_and_so_no_gil(ends, monkeypatch):
    (worker, trainer), calls, receive = ends, [], Channel._receive
    monkeypatch.setattr(Channel, "_receive", lambda *arguments: calls.append(receive(*arguments)) or calls[-1])
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(worker.send, bytes(8 << 20))
        trainer.read(8 << 20)
    assert calls == [8 << 20]


@pytest.mark.parametrize("fault", ["silence", "hang-up", "cancel"])
def test_a_read_that_cannot_finish_fails(ends, fault):
    worker, trainer = ends
    worker.send(bytes(20_000))
    if fault == "silence":
        trainer.allow_silence(0.1)
    else:
        threading.Timer(0.05, (worker if fault == "hang-up" else trainer).shut_down).start()
    with pytest.raises(TimeoutError if fault == "silence" else OSError):
        trainer.read(50_000)


@pytest.mark.parametrize(("says", "error"), [(b"SSH-2.0-something else\r\n", "another program"), (b"", "timed out")])
def test_another_program_on_the_port_gets_no_token(monkeypatch, says, error):
    def listen():
        with listener.accept()[0] as caller, contextlib.suppress(ConnectionResetError):
            caller.sendall(says)
            return caller.recv(100)

    if not says:
        monkeypatch.setattr(timing, "CONNECT_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener, concurrent.futures.ThreadPoolExecutor() as threads:
        heard = threads.submit(listen)
        offer = wire.Offer(port=listener.getsockname()[1], greeting=bytes(16), probe=wire.Segment(secret=bytes(16)))
        handshake = Handshake(Endpoint("127.0.0.1:1", None, Credentials("a-token")), 60, wire.Opened(), bytearray)
        with pytest.raises(feedline.TransportError, match=error) as caught:
            TRANSPORTS["tcp"].receiver(handshake, offer)
        assert not heard.result() and isinstance(caught.value, NoAnswerError) == (not says)


def test_where_the_port_is_closed_auto_takes_grpc_and_says_why(own_service, two_epochs, monkeypatch):
    port, closed = free_port(), free_port()
    own_service.add_worker("cpu", "--port", port, "--advertise", f"127.0.0.1:{port},{closed}")
    own_service.client.register("train", recipe(size=96))
    monkeypatch.setattr(selection, "TRANSPORTS", {name: TRANSPORTS[name] for name in ("tcp", "grpc")})
    with own_service.client.loader("train") as loader:
        assert (loader.transport, contents(loader)) == ("grpc", two_epochs[0])
        assert f"Not tcp: the worker cannot be reached at 127.0.0.1:{closed}" in loader.stats()["transport_reason"]
    with pytest.raises(feedline.TransportError, match=r"'tcp' does not work .*--tcp-port"):
        own_service.client.loader("train", transport="tcp")


def test_the_memory_of_dropped_batches_is_used_again_and_that_of_kept_ones_is_not(client):
    client.register("large", recipe(size=301, batch_size=4))
    with client.loader("large", transport="tcp") as loader:
        row = next(iter(loader))[0][1]
        want = row.tobytes()
        blocks = [batch[0].base.base.obj for _ in range(2) for batch in loader if len(batch.mask) == 4]
        assert row.tobytes() == want and len(set(map(id, blocks))) < len(blocks) * 2 / 3


def test_a_broken_connection_sends_the_trainer_no_sigpipe(client, two_epochs):
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append("SIGPIPE"))
    try:
        with client.loader("train", transport="tcp") as loader:
            broken = loader._fetcher._pool.nearest
            broken.connection._receiver.cancel()
            assert contents(loader) == two_epochs[0] and "broke off" in str(broken.ending)
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


def test_only_tls_that_would_take_the_gil_gets_a_helper(monkeypatch):
    def gets_one(tls_name):
        return TRANSPORTS["tcp"].wants_helper(Endpoint("127.0.0.1:1", tls_name), 1 << 30)

    assert not gets_one("worker")
    monkeypatch.setattr(openssl, "library", lambda: None)
    assert gets_one("worker") and not gets_one(None)
