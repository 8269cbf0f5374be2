"""Speaks the worker's protocol directly."""

import contextlib
import queue

import grpc
import pytest

from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub


class Conversation:
    def __init__(self, channel, client, transport=wire.TRANSPORT_SHM):
        self._outbox = queue.SimpleQueue()
        self.answers = WorkerServiceStub(channel).Feed(iter(self._outbox.get, None))
        self.answers.add_callback(lambda: self._outbox.put(None))
        self.send(open=wire.Open(pipeline="train", version=client.describe("train")["version"], transports=[transport]))
        self.opened = next(self.answers).opened
        self.send(start=wire.Start(transport=transport))

    def send(self, **message):
        self._outbox.put(wire.FeedRequest(**message))

    def fetch(self, ticket):
        self.send(fetch=wire.Fetch(ticket=ticket, start=ticket, count=1))

    def ending(self):
        with pytest.raises(grpc.RpcError) as caught:
            list(self.answers)
        return caught.value.code().name, caught.value.details()


def outcome(channel, method, messages):
    """The status and the error type that a call with these bytes ends in."""
    call = channel.stream_stream(f"/feedline.v1.WorkerService/{method}")(iter(messages), timeout=60)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code().name, dict(call.trailing_metadata()).get("feedline-error"), call.details()
