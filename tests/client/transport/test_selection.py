"""Opening a connection, and choosing its transport."""

import socket

import pytest

import feedline
from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._service.endpoint import Endpoint
from feedline._transport.base import Transport
from feedline._transport.connection import Connection
from feedline._transport.registry import TRANSPORTS
from feedline.v1 import worker_pb2 as wire
from tests.harness.service import contents


class Added(Transport):
    """It borrows what the worker offers for grpc."""

    name, number, refusal = "added", wire.TRANSPORT_GRPC, None

    def receiver(self, handshake, offer):
        if self.refusal:
            raise feedline.TransportError(self.refusal)
        return TRANSPORTS["grpc"].receiver(handshake, offer)


def test_a_new_transport_is_one_class_and_one_entry(client, two_epochs, monkeypatch):
    monkeypatch.setitem(TRANSPORTS, "shm", added := Added())
    with client.loader("train") as loader:
        assert (loader.transport, contents(loader)) == ("added", two_epochs[0])
    added.refusal = "its port is closed."
    with client.loader("train") as loader:
        assert loader.transport == "tcp"
        assert loader.stats()["transport_reason"].endswith("Not added: its port is closed.")


@pytest.mark.parametrize(("in_helper", "seconds"), [(False, 0.2), pytest.param(True, 5, marks=pytest.mark.slow)])
def test_a_worker_that_never_answers_is_given_up_at_the_deadline(monkeypatch, in_helper, seconds):
    monkeypatch.setattr(timing, "CONNECT_TIMEOUT", 600)  # a helper that was not told would give up after 4 s
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = Endpoint(f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(feedline.UnavailableError, match="did not open a stream in time"):
            Connection(endpoint, wire.Open(), [TRANSPORTS["grpc"]], Deadline(seconds), 60, in_helper=in_helper)
