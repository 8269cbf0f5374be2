"""The worker's protocol, spoken directly."""

import contextlib
import gc
import os
import random
import socket
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from feedline._service.endpoint import Endpoint
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub
from feedline_server.worker.rpc.service import MAX_LOADERS
from tests.harness.service import contents, eventually
from tests.harness.wire import Conversation, outcome
from tests.support import no_garbage_collection, recipe


@pytest.fixture
def channel(service):
    with Endpoint(service.address).channel() as opened:
        yield opened


def claim(path, secret):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(secret)
        return socket.recv_fds(connection, 1, 1)[1]


def test_health_and_reflection(channel):
    name = "feedline.v1.WorkerService"
    assert name in ProtoReflectionDescriptorDatabase(channel).get_services()
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
    assert answer.status == answer.SERVING


def test_a_held_slot_is_never_reused_and_credits_are_bounded(channel, client):
    talk = Conversation(channel, client)
    slots = []
    for ticket in range(4):
        talk.fetch(ticket)
        slots.append(next(talk.answers).batch.slot)
    assert sorted(slots) == [0, 1, 2, 3]
    talk.fetch(4)
    talk.send(release=wire.Release(slot=2))
    assert next(talk.answers).batch.slot == 2
    for ticket in range(talk.opened.credits + 1):
        talk.fetch(5 + ticket)
    assert talk.ending() == ("RESOURCE_EXHAUSTED", "a fetch came without a credit: only 4 may be unanswered.")


def test_a_secret_buys_one_sealed_descriptor(channel, client):
    talk = Conversation(channel, client)
    talk.fetch(0)
    secret, path = next(talk.answers).batch.segment.secret, talk.opened.socket_path
    assert claim(path, bytes(16)) == []
    (descriptor,) = claim(path, secret)
    with contextlib.closing(os.fdopen(descriptor)), pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)
    assert claim(path, secret) == []


def test_reads_stay_within_their_segment(channel, client):
    talk = Conversation(channel, client, wire.TRANSPORT_GRPC)
    talk.fetch(0)
    segment = next(talk.answers).batch.segment
    for secret, offset, code in ((segment.secret, 1, "INVALID_ARGUMENT"), (bytes(16), 0, "NOT_FOUND")):
        with pytest.raises(grpc.RpcError) as caught:
            list(WorkerServiceStub(channel).Read(wire.ReadRequest(secret=secret, offset=offset, size=segment.size)))
        assert caught.value.code().name == code


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"fetch": wire.Fetch(start=50, count=4)}, "positions end at 53"),
        ({"fetch": wire.Fetch()}, "needs 1 to"),
        ({"release": wire.Release(slot=1)}, "does not hold it"),
        ({"start": wire.Start()}, "cannot follow"),
        ({}, "empty or no FeedRequest"),
        ({"fetch": wire.Fetch(start=2**64 - 1, count=2)}, "positions end at 53"),
        ({"fetch": wire.Fetch(count=1, epoch=2**64 - 1)}, "an epoch that does not exist"),
        ({"fetch": wire.Fetch(count=1, rest=[wire.Positions(start=50, length=4)])}, "positions end at 53"),
        ({"fetch": wire.Fetch(count=1, rest=[wire.Positions(length=53)] * 20_000)}, "not 1,060,001"),
        ({"fetch": wire.Fetch(padding=2**32 - 1)}, "needs 1 to 1,048,576 rows"),
        ({"fetch": wire.Fetch(count=1, suspicion=7)}, "does not know suspicion 7"),
    ],
)
def test_a_message_that_breaks_the_protocol_ends_its_stream(channel, client, message, words):
    talk = Conversation(channel, client)
    talk.send(**message)
    code, details = talk.ending()
    assert code == "INVALID_ARGUMENT" and words in details


def request(**message):
    return wire.FeedRequest(**message).SerializeToString()


@pytest.mark.parametrize(
    ("method", "message", "code", "words"),
    [
        ("Feed", b"\xff\xff\xff", "INVALID_ARGUMENT", "empty or no FeedRequest"),
        ("Feed", b"\x0a\x03\x0a\x01\xff", "INVALID_ARGUMENT", "empty or no FeedRequest"),  # a name that is not UTF-8
        ("Feed", request(fetch=wire.Fetch()), "INVALID_ARGUMENT", "expected 'open'"),
        ("Feed", request(open=wire.Open(pipeline="../workers")), "INVALID_ARGUMENT", "cannot name a pipeline"),
        ("Feed", request(open=wire.Open(pipeline="train", version="a" * 10**4)), "NOT_FOUND", "has no version"),
        ("Feed", request(open=wire.Open(transports=range(10**4))), "RESOURCE_EXHAUSTED", "10,000 transports"),
        ("Feed", bytes(2**21), "RESOURCE_EXHAUSTED", "larger than max"),
        ("Read", b"\xff\xff\xff", "INVALID_ARGUMENT", "expected a ReadRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_first_message_is_refused(channel, method, message, code, words):
    status, _, details = outcome(channel, method, [message])
    assert status == code and words in details


def test_damaged_conversations_end_in_a_refusal_and_disturb_nobody(service, channel, two_epochs):
    draw, version, logged = random.Random(0), service.client.describe("train")["version"], len(service.worker.log)
    sound = [
        request(open=wire.Open(pipeline="train", version=version, transports=[wire.TRANSPORT_SHM])),
        request(start=wire.Start(transport=wire.TRANSPORT_SHM)),
        request(fetch=wire.Fetch(ticket=1, seed=2**63, epoch=2, start=3, count=4, padding=1, pad_position=5)),
        request(cancel=wire.Cancel()),
        request(release=wire.Release(slot=1)),
    ]
    kinds = set()
    with service.client.loader("train") as loader:
        batches = iter(loader)
        got = contents([next(batches)])
        for _ in range(150):
            messages = list(map(bytearray, sound[: draw.randint(1, len(sound))]))
            at = draw.randrange(len(messages[-1]))
            messages[-1][at : at + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
            kinds.add(outcome(channel, "Feed", map(bytes, messages))[:2])
        assert got + contents(batches) == two_epochs[0]
    refusals = {("INVALID_ARGUMENT", "ArgumentError"), ("NOT_FOUND", "NotFoundError")}
    assert refusals <= kinds <= refusals | {("OK", None), ("FAILED_PRECONDITION", "TransportError")}
    assert "Traceback" not in service.worker.log[logged:]


def test_the_largest_numbers_in_a_fetch_give_a_batch(channel, client):
    talk = Conversation(channel, client)
    talk.send(fetch=wire.Fetch(ticket=2**64 - 1, seed=2**64 - 1, epoch=2**62, start=52, count=1))
    assert next(talk.answers).batch.ticket == 2**64 - 1


@pytest.mark.slow
def test_a_stream_past_the_limit_is_refused_until_another_ends(own_service):
    own_service.add_worker()
    own_service.client.register("train", recipe())
    with Endpoint(own_service.address).channel() as channel:
        talks = [Conversation(channel, own_service.client) for _ in range(MAX_LOADERS)]
        with pytest.raises(grpc.RpcError, match="already serves 256 loaders") as caught:
            Conversation(channel, own_service.client)
        assert caught.value.code().name == "RESOURCE_EXHAUSTED"
        talks.pop().answers.cancel()
        eventually(lambda: outcome(channel, "Feed", [])[0] == "OK")
        talks[0].fetch(0)
        assert next(talks[0].answers).HasField("batch")


@pytest.mark.slow
def test_calls_past_the_workers_threads_are_refused_and_not_queued(own_service):
    own_service.add_worker()
    ended = threading.Event()
    with Endpoint(own_service.address).channel() as channel:
        read = channel.stream_stream("/feedline.v1.WorkerService/Read")
        try:
            silent = [read(iter(ended.wait, True)) for _ in range(6 * MAX_LOADERS)]
            eventually(lambda: any(call.done() and call.code().name == "RESOURCE_EXHAUSTED" for call in silent))
        finally:
            ended.set()
        eventually(lambda: outcome(channel, "Feed", [])[0] == "OK")


def test_a_closed_loader_leaves_no_call_for_python_to_finalize_at_exit(client):
    def calls():
        return {id(item) for item in gc.get_objects() if issubclass(type(item), grpc.Call)}

    gc.collect()
    with no_garbage_collection():
        before = calls()
        with client.loader("train", transport="shm") as loader:
            next(iter(loader))
            assert calls() - before
        assert not calls() - before
