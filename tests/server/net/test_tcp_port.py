"""What the port of the tcp transport gives to whom. Its server runs in this process."""

import contextlib
import os
import socket
import ssl
import threading

import pytest

from feedline._transport.stripes import MOST_CONNECTIONS
from feedline._transport.tcp.channel import HELLO, READ, WELCOME, Channel
from feedline_server.net.access import Access
from feedline_server.worker.transport import tcp_server
from feedline_server.worker.transport.tcp import TcpTransport
from tests.harness.locked import READ_TOKEN, TOKEN, WRONG_TOKEN, Locked
from tests.harness.service import eventually, feedline_says

DATA = bytes(range(256)) * 64


class Port(contextlib.ExitStack):
    """A server with one stream, which has one segment."""

    def __init__(self, site, tls):
        super().__init__()
        self._site, self._tls = site, tls
        transport = TcpTransport(None)
        access = Access(TOKEN, READ_TOKEN, **(site.server | {"client_ca": site.authority.path} if tls else {}))
        self.callback(tcp_server.TcpServer(transport, socket.create_server(("127.0.0.1", 0)), None, access).stop)
        self.stream = self.enter_context(contextlib.ExitStack())
        self.offer = transport.offer(self, self.stream)
        self.segment = transport.allocate(len(DATA))
        self.segment.target.data[:] = DATA
        self.callback(self.segment.close)

    def connect(self):
        return self.enter_context(socket.create_connection(("127.0.0.1", self.offer.port), 60))

    def join(self, token=READ_TOKEN, secret=None, certificate=None):
        connection = self.connect()
        if self._tls:
            context = ssl.create_default_context(cafile=self._site.authority.path)
            if pair := self._site.tls if certificate is None else certificate:
                context.load_cert_chain(pair["client_cert"], pair["client_key"])
            connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
        channel = self.enter_context(contextlib.closing(Channel(connection)))
        channel.open(60)
        assert channel.read(16) == self.offer.greeting
        header = f"Bearer {token}".encode() if token else b""
        channel.send(HELLO.pack(secret or self.offer.probe.secret, len(header)) + header)
        assert channel.read(1) == WELCOME
        return channel

    def read(self, channel, offset=0, size=None, secret=None):
        size = len(DATA) if size is None else size
        channel.send(READ.pack(secret or self.segment.secret, offset, size))
        return channel.read(min(size, len(DATA)))


def threads():
    return sum(thread.name == "feedline-tcp" for thread in threading.enumerate())


def is_hung_up_on(connection):
    """After the greeting, if one comes."""
    while connection.recv(100):
        pass
    return True


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Locked(tmp_path_factory.mktemp("tcp"))


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def port(request, site):
    with Port(site, request.param) as port:
        yield port
    eventually(lambda: not threads())


def test_either_token_reads_any_range(port):
    for token in (TOKEN, READ_TOKEN):
        channel = port.join(token)
        assert port.read(channel) == DATA and port.read(channel, 4000, 5000) == DATA[4000:9000]


def test_a_caller_needs_a_token_and_the_secret_of_a_stream(port):
    for wrong in ({"token": None}, {"token": WRONG_TOKEN}, {"secret": os.urandom(16)}, {"secret": port.segment.secret}):
        with pytest.raises(ConnectionError):
            port.join(**wrong)


@pytest.mark.parametrize("port", [True], indirect=True)
def test_under_mutual_tls_it_needs_a_certificate_of_the_right_authority(port, site):
    for certificate in ({}, site.stranger.for_client()):
        with pytest.raises(ConnectionError):
            port.join(certificate=certificate)
    plain = port.connect()
    plain.sendall(HELLO.pack(port.offer.probe.secret, 0))
    with contextlib.suppress(ConnectionResetError):
        assert port.offer.greeting not in plain.recv(100)


def test_a_read_outside_a_live_segment_gets_nothing(port):
    for wrong in ({"secret": os.urandom(16)}, {"offset": 1}, {"offset": 2**64 - 1, "size": 2}, {"size": 2**63}):
        with pytest.raises(ConnectionError):
            port.read(port.join(), **wrong)
    channel = port.join()
    port.segment.close()
    with pytest.raises(ConnectionError):
        port.read(channel)


def test_a_stream_has_few_connections_and_they_end_with_it(port):
    channels = [port.join() for _ in range(MOST_CONNECTIONS)]
    with pytest.raises(ConnectionError):
        port.join()
    channels[0].send(READ.pack(port.segment.secret, 0, len(DATA)) * 2000)  # more than sockets hold, and never read
    port.stream.close()
    eventually(lambda: not threads())
    with pytest.raises(ConnectionError):
        port.join()


def test_idle_strangers_hold_little_and_lock_nobody_out(port, monkeypatch):
    monkeypatch.setattr(tcp_server, "_MOST_UNKNOWN_CALLERS", 8)
    monkeypatch.setattr(tcp_server, "_UNKNOWN_SECONDS", 600)
    early = port.join()
    strangers = [port.connect() for _ in range(30)]
    assert all(map(is_hung_up_on, strangers[:22]))
    eventually(lambda: threads() == 1 + 8)
    assert port.read(port.join()) == DATA
    monkeypatch.setattr(tcp_server, "_UNKNOWN_SECONDS", 0)
    assert all(map(is_hung_up_on, strangers)) and port.read(early) == DATA


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--advertise", "host:1,70000"], "HOST:PORT,TCP_PORT, not 'host:1,70000'"),
        (["--tcp-port", "{port}"], "Change --host or --tcp-port"),
    ],
)
def test_a_port_that_cannot_be_is_refused(site, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(port=taken.getsockname()[1]) for flag in flags]
        control = ["--control", f"127.0.0.1:{taken.getsockname()[1]}"]
        assert message in feedline_says("worker", "--data-root", site.data, *control, *flags, status=1)
