"""Who gets a listing after one has failed or stalled. The tests send the heartbeats, and so choose their times."""

import itertools

import pytest

from tests.harness.rest import changed, http_for
from tests.harness.service import Service, eventually

pytestmark = pytest.mark.slow

_NAMES = (f"set{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("leases")) as service, http_for(service) as http:
        yield http


class Listing:
    """A pending version, whose first try the worker "first" has."""

    def __init__(self, http):
        self._http, self._name, self._workers = http, next(_NAMES), {}
        self.register()
        assert self.is_given_to("first")

    def register(self):
        graph = changed(0, args={"file_root": self._name})
        self._version = self._http.put(f"/v1/pipelines/{self._name}", json=graph, params={"wait": 0}).json()["version"]

    def beat(self, worker, memory=None, **progress):
        memory = self._workers[worker] = memory or self._workers.get(worker, 1)
        status = {"address": "", "host": "", "device": "cpu", "device_reason": "", "gpu_uuid": None, "threads": 1}
        listing = {self._version: {"listed": 0, **progress}} if progress else {}
        body = status | {"loaders": 0, "usage": {"memory_budget": memory}, "listing": listing}
        return self._http.put(f"/internal/v1/workers/{worker}", json=body).json()

    def is_given_to(self, worker, **status):
        return bool(self.beat(worker, **status)["list"])

    def is_stopped_on(self, worker, **progress):
        return self.beat(worker, **progress)["stop"] == [self._version]

    def fail(self, worker, error, reason):
        failure = {"worker": worker, "host": "", "error": error, "reason": reason, "is_lost": False}
        self._http.put(f"/internal/v1/versions/{self._version}/failure", json=failure).raise_for_status()

    def describe(self):
        return self._http.get(f"/v1/pipelines/{self._name}").json()

    def close(self):
        self._http.delete(f"/v1/pipelines/{self._name}")
        for worker in self._workers:
            self._http.delete(f"/internal/v1/workers/{worker}")


@pytest.fixture
def listing(http):
    yield (listing := Listing(http))
    listing.close()


def test_a_listing_that_hangs_twice_fails_its_version(listing):
    assert not listing.is_stopped_on("first", stalled=59)
    assert listing.is_stopped_on("first", stalled=60)
    assert "first try" in listing.describe()["reason"] and listing.is_given_to("first")
    assert listing.is_stopped_on("first", stalled=61)
    assert (found := listing.describe())["status"] == "failed"
    assert "failed twice" in found["reason"] and "no progress for 61 s" in found["reason"]


def test_long_work_and_a_stores_outage_are_given_longer(listing):
    assert not listing.is_stopped_on("first", stalled=599, worked=5000)
    assert not listing.is_stopped_on("first", stalled=3000, outage="cannot list s3://b: it answered 503")
    assert (found := listing.describe())["stalled_seconds"] == 3000 and "answered 503" in found["reason"]
    assert listing.is_stopped_on("first", stalled=600, worked=5000)


def test_only_the_first_try_is_handed_over_early(listing):
    listing.beat("second")
    assert listing.is_stopped_on("first", stalled=10)
    assert not listing.is_given_to("first") and listing.is_given_to("second")
    assert not listing.is_stopped_on("second", stalled=59)


def test_a_data_set_is_kept_from_the_worker_on_which_it_hung(listing):
    listing.beat("second")
    assert listing.is_stopped_on("first", stalled=10) and listing.is_given_to("second")
    listing.fail("second", "DataError", "no such folder.")
    listing.register()
    assert not listing.is_given_to("first") and listing.is_given_to("second")


def test_a_lack_of_memory_goes_to_the_largest_worker(listing):
    listing.beat("large", memory=100)
    listing.fail("first", "LimitError", "too large.")
    assert not listing.is_given_to("medium", memory=10) and listing.is_given_to("large")
    listing.fail("first", "DataError", "late news.")
    assert listing.describe()["status"] == "pending"
    listing.fail("large", "LimitError", "too large.")
    assert listing.describe()["reason"] == "too large."


def test_a_lone_workers_refusal_is_final(listing):
    listing.fail("first", "DataError", "no such folder.")
    assert listing.describe()["status"] == "failed"


def test_a_worker_that_leaves_costs_no_try(listing, http):
    http.delete("/internal/v1/workers/first")
    assert eventually(lambda: listing.is_given_to("second"))
    assert listing.is_stopped_on("second", stalled=60) and listing.describe()["status"] == "pending"
