"""A worker's streams, run in this process so that the test can see inside."""

import contextlib
import queue
import threading
import weakref

import pytest

import feedline
from feedline._service.rest import ControlPlane
from feedline.v1 import worker_pb2 as wire
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.memo import PAGE_BYTES
from feedline_server.worker.memory.budget import Account
from feedline_server.worker.rpc.feed import serve_feed
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.state import WorkerState
from tests.harness.service import eventually
from tests.support import no_garbage_collection


class Streams(contextlib.ExitStack):
    def __init__(self, service, check_batch=lambda *_: None):
        super().__init__()
        self.version = service.client.describe("train")["version"]
        settings = WorkerSettings(socket_dir=service.folder)
        self.state = WorkerState(ControlPlane(service.url, 60), Roots([service.data_root]), None, settings, check_batch)
        self.callback(self.state.close)

    def open(self):
        """A call that fetches one sample, and a queue of the answers."""
        requests, answers = queue.SimpleQueue(), queue.SimpleQueue()
        requests.put(wire.FeedRequest(open=wire.Open(pipeline="train", version=self.version)))
        requests.put(wire.FeedRequest(start=wire.Start(transport=wire.TRANSPORT_GRPC)))
        stream = serve_feed(iter(requests.get, None), self.state)
        next(stream)
        thread = threading.Thread(target=lambda: list(map(answers.put, stream)))
        thread.start()
        self.callback(thread.join)
        self.callback(requests.put, None)

        def fetch(start, suspicion=wire.SUSPICION_UNSPECIFIED):
            requests.put(wire.FeedRequest(fetch=wire.Fetch(ticket=start, start=start, count=1, suspicion=suspicion)))

        return fetch, answers


@pytest.mark.parametrize("guilty", [False, True])
def test_a_batch_in_flight_is_waited_for_and_a_refused_suspect_fails_only_itself(service, guilty):
    checking, verdict_is_in = threading.Event(), threading.Event()

    def check_batch(program, rows, suspicion):
        if suspicion:
            checking.set()
            assert verdict_is_in.wait(60)
            if guilty:
                raise feedline.DataError("poisonous")

    with Streams(service, check_batch) as streams:
        (fetch, answers), (other_fetch, other_answers) = streams.open(), streams.open()
        fetch(0, wire.SUSPICION_HOST)
        assert checking.wait(60)
        other_fetch(0, wire.SUSPICION_HOST)
        with pytest.raises(queue.Empty):
            other_answers.get(timeout=0.05)
        verdict_is_in.set()
        for each in (answers, other_answers):
            answer = each.get(timeout=120)
            assert (answer.HasField("batch"), answer.failure.type) == (not guilty, "DataError" * guilty)
        assert streams.state.usage()["computed_batches"] == streams.state.usage()["cache_hits"] == (not guilty)
        fetch(1)
        assert answers.get(timeout=120).batch.ticket == 1


def test_a_stalled_streams_batches_and_listing_go_without_a_garbage_collection(service):
    with no_garbage_collection():
        with Streams(service) as streams:
            state, (fetch, answers) = streams.state, streams.open()
            for start in range(6):  # two more than it has slots
                fetch(start)
                assert start >= 4 or answers.get(timeout=120)
            eventually(lambda: state.usage()["computed_batches"] == 6)
            with state.versions.using("train", streams.version) as program:
                listing = weakref.ref(program.graph.readers[0].listing.sizes)
            del program
        assert state.versions.unload_oldest() and state.usage()["memory_used"] == 0
        eventually(lambda: listing() is None, 10)


@pytest.mark.parametrize("is_needed", [False, True])
def test_entry_points_count_against_the_budget_until_it_is_needed_or_their_version_goes(service, is_needed):
    with Streams(service) as streams:
        state, (fetch, answers), budget = streams.state, streams.open(), streams.state.memory
        for start in range(4):
            fetch(start)
            assert answers.get(timeout=120).HasField("batch")
    with state.versions.using("train", streams.version) as program:
        assert len(program.memo) > 0 and budget.used > PAGE_BYTES
        if is_needed:
            account = Account()
            budget.require(account, budget.limit - budget.used + PAGE_BYTES // 2, "a loader")
            assert not program.memo.pages
            budget.close(account)
    assert state.versions.unload_oldest() and budget.used == 0
