"""A store that throttles: how few requests it has to refuse, and that the rate comes back."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import json
import math
import threading
import time
from email.utils import formatdate

import pytest

from feedline_server.data.storage import progress
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.pace import Pace
from feedline_server.data.storage.stores.store import Read
from feedline_server.graph.context import OutageError
from tests.harness.service import Service, indices
from tests.harness.stores import FakeStore, impatient, no_cloud, store  # noqa: F401
from tests.server.data.storage.samples import Samples
from tests.server.ops.readers.files import listing_of, reader

slow = pytest.mark.slow


class Quota:
    """A token bucket. It is a fault of a FakeStore too."""

    def __init__(self, rate, burst, refuse=None):
        self.rate, self.burst, self._refuse = rate, burst, refuse
        self.served = self.refused = 0
        self._tokens, self._then, self._lock = burst, 0.0, threading.Lock()

    def allows(self, now):
        self._tokens, self._then = min(self.burst, self._tokens + (now - self._then) * self.rate), now
        allowed = self._tokens >= 1
        self._tokens, self.served, self.refused = (
            self._tokens - allowed,
            self.served + allowed,
            self.refused + 1 - allowed,
        )
        return allowed

    def __call__(self, handler):
        with self._lock:
            allowed = self.allows(time.monotonic())
        handler.normal() if allowed else self._refuse(handler)


def send(pace, allows, began, seconds, retry_after=0):
    """On a clock of its own, as fast as the pace and 5,000 requests a second allow."""
    now = began
    while (now := max(now + 0.0002, pace.next_start)) < began + seconds:
        pace.begin(now)
        if not allows(now):
            pace.refuse(now, now, now + 0.0001, retry_after)


@pytest.mark.parametrize(("rate", "burst"), [(100, 100), (100, 2), (20, 20), (1000, 100)])
def test_the_pace_keeps_near_the_quota_and_ends_with_it(rate, burst):
    pace, quota = Pace(), Quota(rate, burst)
    send(pace, quota.allows, 1000, 30)
    assert quota.served > 0.7 * 30 * rate and quota.refused < 0.1 * quota.served
    send(pace, lambda now: True, 1030, 13)
    assert pace.rate(1043) == math.inf


def test_after_a_retry_after_the_pace_takes_up_the_rate_that_was_accepted():
    send(Pace(), (quota := Quota(100, 100)).allows, 1000, 30, retry_after=1)
    assert quota.served > 0.9 * 30 * 100 and quota.refused < 30


def test_one_object_or_a_rare_refusal_slows_nothing():
    pace = Pace()
    for now in range(100):
        pace.begin(now / 100)
        pace.refuse("one", now / 100, now / 100, 0)
    assert pace.rate(1) == math.inf
    count = iter(range(10**6))
    send(pace, lambda now: next(count) % 50 != 49, 2, 3)
    assert pace.rate(5) == math.inf


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ("Retry-After: 7", 7),
        ("retry-after: 0.5", 0.5),
        ("Retry-After: 86400", 60),
        (f"Retry-After: {'9' * 400}", 60),
        ("Date: Mon, 01 Jan 2001 00:00:00 GMT\r\nRetry-After: Mon, 01 Jan 2001 00:00:09 GMT", 9),
        ("Retry-After: Mon, 01 Jan 2001 00:00:09 GMT", 0),
        ("Retry-After: Fri, 31 Dec 9999 23:59:59 GMT", 60),
        *((f"Retry-After: {odd}", 0) for odd in ("", "-5", "soon", "nan", "1.2.3", "\xb2")),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_retry_after_is_read_in_both_forms_within_a_cap(headers, seconds):
    exchange = Exchange("", [])
    exchange.head_lines.append(f"HTTP/1.1 429 No\r\n{headers}\r\n\r\n".encode("latin-1"))
    exchange.finish(None)
    assert exchange.retry_after == seconds


@pytest.mark.parametrize(
    ("scheme", "key", "as_date"),
    [
        ("http", "a.jpg", False),
        *(pytest.param(*case, marks=slow) for case in [("gs", "?", True), ("s3", "?", False), ("s3", "", False)]),
    ],
)
def test_no_request_comes_before_retry_after_is_over(store, scheme, key, as_date):
    times = []

    def refuse(handler):
        times.append(time.monotonic())
        handler.refuse(429, headers={"Retry-After": formatdate(time.time() + 2, usegmt=True) if as_date else "1"})

    url = store.put({"a.jpg": b"1"}, scheme)
    store.fail(key, refuse, lambda handler: (times.append(time.monotonic()), handler.normal()))
    assert len(listing_of(url, file_root=".", **({"files": ["a.jpg"]} if scheme == "http" else {}))) == 1
    assert times[1] - times[0] >= 1


def test_a_long_retry_after_holds_back_all_requests_to_that_server_only(store, impatient):
    with FakeStore() as other:
        roots, closed, sound = Roots(), *(f"{server.put({'a': b'1'})}/a" for server in (store, other))
        store.fail("a", lambda handler: handler.refuse(503, headers={"Retry-After": "50"}))
        for _ in range(2):
            with pytest.raises(OutageError, match="HTTP 503, and to wait 50 s"):
                roots.status(closed)
        assert len(store.requests) == 1 and roots.status(sound).size == 1


@slow
def test_a_store_that_refuses_everything_is_soon_left_alone(store, impatient):
    url = store.put({})
    store.fail("a", 429, forever=True)
    with pytest.raises(OutageError, match="HTTP 429"):
        Roots().stores.fetch([Read(f"{url}/a", start) for start in range(2000)])
    assert len(store.requests) < 600


def test_progress_renews_the_time_for_retries(store, impatient):
    samples = Samples(store.put({str(n): b"1" for n in range(8)}), map(str, range(8)))
    for n in range(8):
        store.fail(str(n), *[500] * n)
    assert samples.read() == [b"1"] * 8


def as_cloud_storage(handler):
    handler.answer(403, json.dumps({"error": {"errors": [{"reason": "userRateLimitExceeded"}]}}).encode())


REFUSALS = {
    "http": lambda handler: handler.refuse(429),
    "s3": lambda handler: handler.refuse(503, "SlowDown"),
    "gs": as_cloud_storage,
}


@slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_throttled_listing_of_a_bucket_finishes_and_reports_progress(store, scheme):
    url, quota = store.put({f"{n}/a.jpg": b"1" for n in range(150)}, scheme), Quota(100, 20, REFUSALS[scheme])
    store.fail("?", quota, forever=True)
    before = progress.steps()
    assert len(listing_of(url, file_root=".")) == 150
    assert 0 < quota.refused < 100 and progress.steps() - before >= quota.served


@slow
def test_a_registration_and_an_epoch_waste_few_requests(store):
    url, quota = store.put({f"{n}.jpg": b"1" for n in range(300)}), Quota(100, 100, REFUSALS["http"])
    for name in store.objects:
        store.fail(name, quota, forever=True)
    with Service(url) as service:
        service.add_worker()
        service.client.register("set", reader(50, files=list(store.objects), checksums=False))
        with service.client.loader("set") as loader:
            assert indices(loader) == list(range(300))
    # A first burst has up to 256 in flight before any answer is back.
    assert 0 < quota.refused < 256 + 0.3 * quota.served
