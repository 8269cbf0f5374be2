"""Data sets behind URLs: what may be read, what arrives, and what happens when a store fails."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import io
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest

import feedline
from feedline_server.data.listing import named_files
from feedline_server.data.listing.named_files import list_named
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.entries import entries_of
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import connections
from feedline_server.graph.context import MismatchError, OutageError, StorageError
from feedline_server.ops.readers.fetch.cache import FileCache
from feedline_server.ops.readers.fetch.sources import CheckedSource
from tests.harness.certificates import Authority
from tests.harness.stores import KEY_ID, SECRET, FakeStore, impatient, no_cloud, redirect, store  # noqa: F401
from tests.server.data.storage.samples import ODD_NAMES, Samples
from tests.server.ops.readers.files import Files, entries, listing_of, reader, write

pytestmark = pytest.mark.usefixtures("no_cloud")

slow = pytest.mark.slow
BUCKETS = [pytest.param("s3", marks=slow), pytest.param("gs", marks=slow)]
every_scheme = pytest.mark.parametrize("scheme", ["http", *BUCKETS])
every_bucket = pytest.mark.parametrize("scheme", BUCKETS)

OUTSIDE = "outside the worker's data roots"
BLOB = np.random.default_rng(0).bytes(200_000)


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        ("", "s3://bucket/a"),
        ("x//./y/../z%20 ?/", "s3://bucket/a/x/z%20 ?"),
        ("../a/x", "s3://bucket/a/x"),
        ("S3://bucket/a/x", "s3://bucket/a/x"),
        ("gs://other/x", "gs://other/x"),
        ("https://HOST.test:443/set/a b", "https://host.test/set/a%20b"),
        ("https://host.test/%73et/x/%2e%2E/a%20b%2fc", "https://host.test/set/a%20b%2Fc"),
    ],
)
def test_a_url_has_one_spelling(path, resolved):
    roots = Roots(["s3://bucket/a/", "gs://other", "https://host.test/set"])
    assert roots.resolve(path) == roots.resolve(resolved) == resolved


@pytest.mark.parametrize(
    ("path", "message"),
    [
        *((path, OUTSIDE) for path in ("..", "../ab", "s3://bucket/ab/x", "s3://bucket/a/../b", "s3://bucket-2/a")),
        *((path, OUTSIDE) for path in ("gs://bucket/a/x", "/etc/passwd", "/", "http://host.test/set/x")),
        *((f"https://host.test{rest}", OUTSIDE) for rest in (":8/set/x", ".evil/set", "/set2", "/set/%2e%2e/x")),
        *((f"https://host.test/set/{up}x", "disguised") for up in ("..%2f", "%252e%252e/", "..\\", "..;/")),
        ("../../other/a", "leads outside s3://bucket"),
        ("simplecache::s3://bucket/a/x", "simplecache::s3:// cannot be read"),
        ("zip://x::s3://bucket/a/y", "zip:// cannot be read"),
        ("file:///etc/passwd", "file:// cannot be read"),
        ("https://host.test#/set/x", "valid host"),
        ("s3:///a", "valid bucket"),
        ("\ud800", "not valid Unicode"),
        ("https://me:hush@host.test/set/x", "credentials"),
        ("https://host.test/set/x?signature=hush", "credentials"),
        ("s3://me:hush@bucket/a/x", "credentials"),
    ],
    ids=ascii,
)
def test_no_url_leads_outside(path, message):
    roots = Roots(["s3://bucket/a", "https://host.test/set"])
    with pytest.raises(feedline.DataError, match=message) as caught:
        roots.resolve(path)
    assert "hush" not in str(caught.value) and not roots.is_file(path)


def test_a_worker_reads_only_its_own_roots_whoever_made_the_listing(store, tmp_path):
    url = store.put({"in/a": b"1", "out/a": b"2"})
    for name in (f"{url}/out/a", str(write(tmp_path, "a") / "a")):
        samples = Samples(url, ["in/a"])
        listing = list_named(Roots(), "/", [("here", name, 0)], lambda _: None)
        samples.listing, samples.source = listing, CheckedSource(Roots([f"{url}/in"]), f"{url}/in", listing)
        store.requests.clear()
        assert samples.error(OUTSIDE) == (MismatchError, 0) and not store.requests


def test_a_root_that_cannot_be_used(monkeypatch):
    with pytest.raises(feedline.ArgumentError, match=r"data root.*ftp:// cannot be read"):
        Roots(["ftp://host.test/set"])
    for library, url, extra in (("s3fs", "s3://b", "s3"), ("gcsfs", "gs://b", "gcs")):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(feedline.ArgumentError, match=rf"pip install 'feedline\[{extra}\]'"):
            Roots([url])
        with pytest.raises(feedline.DataError, match=rf"pip install 'feedline\[{extra}\]'"):
            reader(file_root=url).build()


@every_scheme
def test_odd_names_and_sizes_arrive_exactly(store, scheme):
    files = {name: name.encode() for name in ODD_NAMES} | {"empty": b"", "large": BLOB}
    assert Files([store.put(files, scheme)], list(files) * 3).read() == list(files.values()) * 3


def test_a_list_mixes_urls_with_local_files(store, tmp_path):
    url = store.put({"a b.jpg": b"far", "caf\xe9/b.jpg": b"spelled"})
    write(tmp_path, "near.jpg")
    (tmp_path / "list.txt").write_text(f"path,label\n{url}/a%20b.jpg,1\nnear.jpg,2\n")
    store.objects["list.txt"] = f"path,label\ncafe\u0301\\b.jpg,3\n{tmp_path}/near.jpg,4\n".encode()
    for path, want in ((tmp_path / "list.txt", [b"far", b"near.jpg"]), (f"{url}/list.txt", [b"spelled", b"near.jpg"])):
        assert [sample.tobytes() for sample in reader(2, file_list=path).run()[0]] == want


def test_cached_samples_are_not_fetched_again(store):
    files = Files([store.put({"a": b"1", "b": b"22"})], ["a", "b"], FileCache(1 << 20))
    assert files.prepare(0, 1).storage_seconds > 0
    store.requests.clear()
    assert files.read() == [b"1", b"22"] and [request.key for request in store.requests] == ["b"]
    assert files.read() == [b"1", b"22"] and len(store.requests) == 1


def test_requests_are_in_flight_together_up_to_a_limit_on_kept_connections(store, monkeypatch):
    monkeypatch.setattr(connections, "MOST_IN_FLIGHT", 20)
    url, together = store.put({str(n): b"%d" % n for n in range(40)}), threading.Barrier(20, timeout=60)
    for name in store.objects:
        store.fail(name, lambda handler: (together.wait(), handler.normal()), forever=True)
    assert Samples(url, store.objects).read() == list(store.objects.values())
    assert len(store.requests) == 80 and len({request.port for request in store.requests}) == 20


@every_scheme
@pytest.mark.parametrize("manner", ["normal", "whole", "whole_in_chunks", "from_earlier"])
def test_ranges_are_right_whatever_the_server_sends(store, scheme, manner):
    parts = [(0, 10), (70_001, 50_000), (199_999, 1), (200_000, 0), (5, 0), (0, 200_000)]
    store.fail("shard", manner, forever=True)
    samples = Samples(store.put({"shard": BLOB}, scheme), ["shard"], parts)
    assert samples.read() == [BLOB[start : start + size] for start, size in parts]


@pytest.mark.parametrize(("manner", "start"), [("from_later", 5), ("whole", 17 << 20)])
def test_a_server_that_cannot_give_a_range_is_refused(store, manner, start):
    samples = Samples(store.put({"shard": bytes(start + 100)}), ["shard"], [(start, 10)])
    store.fail("shard", manner, forever=True)
    assert samples.error("does not honour Range") == (StorageError, 0)


@every_scheme
def test_passing_errors_are_retried(store, scheme):
    faults = [500, (503, "SlowDown"), 429, 408, "reset", "cut_short", "less_than_asked"]
    url = store.put({str(n): BLOB[n:] for n in range(len(faults) + 1)}, scheme)
    store.fail("0", 503, "reset")
    samples = Samples(url, store.objects)
    store.requests.clear()
    for n, fault in enumerate(faults):
        store.fail(str(n), fault, fault)
    assert samples.read() == list(store.objects.values())
    assert [sum(request.key == name for request in store.requests) for name in store.objects] == [3] * len(faults) + [1]


@slow
def test_a_stalled_request_is_made_again_and_a_silent_server_is_given_up(store, monkeypatch, impatient):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    monkeypatch.setattr(connections, "MOST_IN_FLIGHT", 2)
    samples = Samples(store.put({"a": b"1"}), ["a"] * 40)
    store.fail("a", "stall")
    assert samples.read() == [b"1"] * 40
    store.fail("a", "stall", forever=True)
    store.requests.clear()
    assert samples.error("did not answer in time")[0] is OutageError and len(store.requests) < 20


@slow
def test_a_slow_answer_is_not_a_stalled_one(store, monkeypatch):
    def trickle(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(BLOB))
        for at in range(0, len(BLOB), 10_000):
            handler.wfile.write(BLOB[at : at + 10_000])
            store.closing.wait(0.15)

    monkeypatch.setattr(connections, "STALL_SECONDS", 2)
    samples = Samples(store.put({"a": BLOB}), ["a"])
    store.fail("a", trickle)
    assert samples.read() == [BLOB] and len(store.requests) == 2


@every_scheme
def test_a_bad_sample_is_told_from_a_failed_store(store, scheme, impatient):
    samples = Samples(store.put({"a": b"1", "b": b"22", "c": b"3"}, scheme), "abc")
    for content in (b"", b"2", b"222"):
        store.objects["b"] = content
        assert samples.error(f"had 2 bytes when it was listed and has {len(content)} now") == (MismatchError, 1)
    del store.objects["b"]
    assert samples.error("/b: No such file") == (MismatchError, 1)
    store.fail("c", 503, forever=True)
    assert samples.error("/c: .*HTTP 503.*still after 0.1 s") == (OutageError, None)
    store.fail("a", 503, forever=True)
    store.fail("c", 403, forever=True)
    assert samples.error(r"access was refused \(HTTP 403") == (StorageError, 2)


def test_a_server_that_is_down_is_not_taken_for_a_missing_file(no_cloud, impatient):
    with FakeStore() as server:
        url = server.put({})
    roots = Roots([url])
    for attempt in (lambda: Samples(url, ["a"]), lambda: roots.is_file("a"), lambda: Contents(roots, f"{url}/a", "it")):
        with pytest.raises(OutageError, match=r"no connection .* trying again\.$"):
            attempt()


def test_redirects_are_followed_only_inside_the_roots(store):
    url = store.put({"in/a": b"1", "in/moved": b"2", "out/a": b"3"})
    samples = Samples(f"{url}/in", ["a"])
    store.fail("in/a", redirect("moved?signature=hush", 307))
    assert samples.read() == [b"2"]
    for location, message in (
        ("../out/a?signature=hush", f"redirects to {url}/out/a, {OUTSIDE}"),
        (f"{url}/out//../in/a", "other than a plain HTTP URL"),
        ("s3://bucket/a", "other than a plain HTTP URL"),
        ("a", "more than 5 times"),
    ):
        store.fail("in/a", redirect(location), forever=True)
        assert samples.error(message) == (StorageError, 0)
    assert not any(request.key.startswith("out") for request in store.requests)
    store.fail("in/a", redirect("../out/a"), forever=True)
    assert reader(files=[f"{url}/in/a"]).run()[0].at(0).tobytes() == b"3"


@pytest.mark.parametrize("scheme", ["http", BUCKETS[0]])
def test_a_certificate_must_be_trusted(no_cloud, tmp_path, scheme):
    authority, variable = Authority(tmp_path), "SSL_CERT_FILE" if scheme == "http" else "AWS_CA_BUNDLE"
    with FakeStore(authority.issue("store", "127.0.0.1")) as server:
        no_cloud.setenv("AWS_ENDPOINT_URL", server.endpoint)
        url = server.put({"a": BLOB}, scheme)
        with pytest.raises(feedline.DataError, match=variable):
            Samples(url, ["a"])
        no_cloud.setenv(variable, authority.path)
        assert Samples(url, ["a"]).read() == [BLOB]


def test_a_web_server_cannot_be_listed(store):
    with pytest.raises(feedline.DataError, match=r"HTTP has no way to list a folder.*'file_list'.*\{000\.\.099\}"):
        listing_of(store.put({"cat/a.jpg": b"1"}), file_root=".")


@pytest.mark.parametrize("scheme", ["local", "http", *BUCKETS])
def test_a_missing_file_is_reported_with_what_is_there(store, tmp_path, monkeypatch, scheme):
    names = ["cat/a.JPG", "cat/b.jpg", "cat/.hidden"]
    root = write(tmp_path, *names) if scheme == "local" else store.put(dict.fromkeys(names, b"1"), scheme)

    def refusal(*files):
        with pytest.raises(feedline.DataError) as caught:
            listing_of(root, files=list(files))
        return str(caught.value)

    message = refusal("cat/b.jpg", "cat/a.jpg", "cat/c.jpg")
    assert f"files[1]: cannot read {root}/cat/a.jpg: No such file" in message and ". 2 of the named files" in message
    if scheme != "http":
        assert message.endswith(f"{root}/cat holds b.jpg, a.JPG.")
        assert refusal("train/cat/b.jpg").endswith(f"{root} holds cat.")
    monkeypatch.setattr(named_files, "_AT_ONCE", 2)
    assert "files[2]: " in (message := refusal("cat/b.jpg", "cat/b.jpg", *"xyz")) and "At least 2 of" in message


@every_scheme
def test_an_open_object_behaves_as_a_file(store, scheme):
    content, random = BLOB * 60, np.random.default_rng(1)
    roots = Roots([url := store.put({"a": content, "empty": b""}, scheme)])
    with roots.open(f"{url}/a") as file, io.BytesIO(content) as model:
        assert file.read(9 << 20) == model.read(9 << 20)
        for _ in range(30):
            whence = int(random.integers(3))
            offset = int(random.integers(*[(0, len(content)), (0, 30_000), (-30_000, 10)][whence]))
            assert file.seek(offset, whence) == model.seek(offset, whence)
            assert file.read(count := int(random.integers(40_000))) == model.read(count)
            assert file.tell() == model.tell()
        store.objects["a"] = content[1:] if scheme == "http" else content[:0:-1] + b"!"
        file.seek(1)
        with pytest.raises(OSError, match="changed while"):
            file.readall()
    assert (roots.status(f"{url}/a").size, roots.status(f"{url}/empty").size) == (len(store.objects["a"]), 0)
    assert Contents(roots, f"{url}/empty", "it").data == b"" and roots.is_file("empty") and not roots.is_file("gone")
    with pytest.raises(FileNotFoundError, match="No such file"):
        roots.open(f"{url}/gone")
    with pytest.raises(feedline.DataError, match=OUTSIDE):
        roots.open(f"{url}-2/a")


@pytest.mark.parametrize(
    ("count", "size", "most_requests", "most_share"), [(150, 100_000, 14, 1), (4, 5 << 20, 6, 0.01)]
)
def test_reading_ahead_suits_the_steps(store, count, size, most_requests, most_share):
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
        for number in range(count):
            (member := tarfile.TarInfo(str(number))).size = size
            archive.addfile(member, io.BytesIO(bytes(size)))
    url = store.put({"shard": shard.getvalue()})
    with Roots().open(f"{url}/shard") as file:
        file.read(4096)
        assert len(store.requests) == 1 and store.sent <= 16 << 10
        file.seek(0)
        with tarfile.open(fileobj=io.BufferedReader(file), mode="r:") as archive:
            assert archive.getnames() == list(map(str, range(count)))
    assert len(store.requests) <= most_requests and store.sent <= most_share * shard.tell()


@every_bucket
def test_a_bucket_is_listed_as_a_folder_is(store, tmp_path, scheme):
    names = [
        f"set/{kind}/{name}" for kind in ("a", "a-b", "B", "\xe9") for name in ("1.jpg", "10.jpg", "2 .PNG", "x.txt")
    ]
    names += ["set/a/more/3.jpg", "set/a/._1.jpg", "set/.cache/4.jpg", "set/__MACOSX/5.jpg", "set/6.jpg", "set2/7.jpg"]
    (write(tmp_path, *names) / "set/none").mkdir()
    markers = dict.fromkeys(["set/", "set/a/", "set/none/", "set/B", "set/a_$folder$"], b"")
    url = store.put({name: name.encode() for name in names} | markers, scheme)
    store.fail("?", 503, None, None, "reset", None, 429)
    for options in ({"file_root": "set", "file_filters": "*"}, {"file_root": "set/a"}, {"file_root": "."}):
        far, near = listing_of(url, **options), listing_of(tmp_path, **options)
        assert (entries(far), far.classes, far.warnings) == (entries(near), near.classes, near.warnings)
        assert far.sizes.tolist() == near.sizes.tolist()
    assert entries_of(Roots(), f"{url}/set")[1:3] == entries_of(Roots(), f"{tmp_path}/set")[1:3]
    for options in ({"file_root": "set/b"}, {"file_root": "set/6.jpg"}, {"file_root": "set/none"}):
        messages = []
        for root in (url, tmp_path):
            with pytest.raises(feedline.DataError) as caught:
                listing_of(root, **options)
            messages.append(str(caught.value).replace(str(root), "ROOT"))
        assert messages[0] == messages[1]


@every_bucket
def test_class_folders_are_listed_together(store, scheme):
    url, together = store.put({f"{n}/a.jpg": b"1" for n in range(3)}, scheme), threading.Barrier(3, timeout=5)
    store.fail("?", None, None, *[lambda handler: (together.wait(), handler.normal())] * 3)
    assert len(listing_of(url, file_root=".")) == 3 and not together.broken


@every_bucket
def test_what_stops_a_listing(store, scheme, impatient, monkeypatch):
    with pytest.raises(feedline.DataError, match="the bucket 'gone' does not exist"):
        listing_of(f"{scheme}://gone", file_root=".")
    url = store.put({"a.jpg": b"1"}, scheme)
    store.fail("?", 403, forever=True)
    with pytest.raises(feedline.DataError, match=r"cannot list .*: access was refused .* credentials") as caught:
        listing_of(url, file_root=".")
    assert KEY_ID not in str(caught.value)
    assert len(listing_of(url, file_root=".", files=["a.jpg"])) == 1
    store.fail("?", 503, forever=True)
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    with pytest.raises(feedline.UnavailableError, match=r"cannot list .* trying again"):
        listing_of(url, file_root=".")


@every_bucket
def test_a_lost_bucket_is_not_a_bad_sample(store, scheme):
    samples = Samples(store.put({"a": b"1"}, scheme), ["a"])
    store.buckets.clear()
    assert samples.error("bucket .* does not exist") == (StorageError, 0)


@slow
def test_expired_credentials_are_looked_up_again(store, no_cloud):
    def check(handler):
        handler.normal() if "renewed" in handler.headers["Authorization"] else handler.refuse(400, "ExpiredToken")

    samples = Samples(store.put({"a": b"1"}, "s3"), ["a"])
    store.fail("a", check, forever=True)
    assert samples.error("ExpiredToken.*credentials are current") == (StorageError, 0)
    no_cloud.setenv("AWS_ACCESS_KEY_ID", "renewed")
    assert samples.read() == [b"1"]


@slow
def test_requests_are_signed_for_the_buckets_own_region(store):
    store.fail("", lambda handler: handler.refuse(301, headers={"x-amz-bucket-region": "eu-north-1"}))
    assert Samples(store.put({"a": b"1"}, "s3"), ["a"]).read() == [b"1"]
    assert "/eu-north-1/s3/aws4_request" in store.requests[-1].headers["Authorization"]


@every_bucket
def test_without_credentials_a_public_bucket_is_read(store, no_cloud, scheme):
    no_cloud.delenv("AWS_ACCESS_KEY_ID")
    no_cloud.delenv("AWS_SECRET_ACCESS_KEY")
    url = store.put({"a.jpg": b"1"}, scheme)
    assert reader(file_root=url).run()[0].at(0).tobytes() == b"1"
    assert not any("Authorization" in request.headers for request in store.requests)
    store.fail("a.jpg", 403, forever=True)
    with pytest.raises(feedline.DataError, match=r"The worker has no \w+ credentials"):
        Samples(url, ["a.jpg"])


@slow
def test_cloud_storage_gets_the_token_that_gcsfs_holds(store, monkeypatch):
    from gcsfs.credentials import GoogleCredentials
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr(GoogleCredentials, "_connect_anon", lambda self: setattr(self, "credentials", Credentials("t")))
    assert reader(file_root=store.put({"a.jpg": b"1"}, "gs")).run()[0].at(0).tobytes() == b"1"
    assert {request.headers["Authorization"] for request in store.requests} == {"Bearer t"}


@slow
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_roots_work_on_both_sides_of_a_fork(store, scheme):
    script = """
import os, sys, threading
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.roots import Roots
roots = Roots([sys.argv[1]])
read = lambda: Contents(roots, roots.resolve("a"), "it").data
assert threading.active_count() == 1 and not {"fsspec", "aiohttp", "botocore", "pycurl"} & set(sys.modules)
assert read() == b"1"
if not os.fork():
    os._exit(7 * (read() == b"1"))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7 and read() == b"1"
"""
    subprocess.run([sys.executable, "-c", script, store.put({"a": b"1"}, scheme)], check=True)


def test_an_idle_store_lets_go_of_its_thread_and_takes_it_up_again(store, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0)
    before = set(threading.enumerate())
    samples = Samples(store.put({"a": b"1"}), ["a"])
    for _ in range(3):
        assert samples.read() == [b"1"]
        for thread in set(threading.enumerate()) - before:
            thread.join()
