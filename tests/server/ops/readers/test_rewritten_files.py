"""A file that is rewritten at the same size never gives its bytes to the version that listed the old ones."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import dataclasses
import errno
import io
import itertools
import os
import re
import tarfile
import time
import tracemalloc

import google_crc32c
import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.data.listing.comparison import contents_digest, is_unchanged
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.data.storage import retries, status
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile import dataset
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.ops.readers.fetch import copies, local_files, summing
from tests.harness.stores import etag_of, moto, no_cloud, s3, store  # noqa: F401
from tests.server.data.formats.shard_files import pipeline_of, write_tar
from tests.server.ops.readers.files import failing
from tests.server.ops.readers.versions import KINDS, LONG_AGO, Version, bodies, set_times, write
from tests.support import DATA

slow = pytest.mark.slow
every_kind = pytest.mark.parametrize("kind", KINDS)
OLD, NEW = bodies(), bodies(salt=1)
LARGE = bodies(size=40_000)
LATER = LONG_AGO + 12345
NOTHING = [None] * 6


@pytest.fixture
def tight(monkeypatch):
    """No data set is then read just because it is small."""
    monkeypatch.setattr(summing, "SMALL_BYTES", 0)


@pytest.fixture
def summed(monkeypatch):
    """The sizes of the pieces that listings read."""
    sizes, weigh = [], summing.weigh_pieces
    monkeypatch.setattr(summing, "weigh_pieces", lambda *args: (sizes.extend(args[1].tolist()), weigh(*args)))
    return sizes


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def unchanged(earlier, later, since=0):
    return is_unchanged(earlier.listings, later.listings, since)


def digest(version):
    return contents_digest(version.listings)


def edit(path, at=10_000):
    """In place, and with the time set back."""
    before = path.stat()
    path.write_bytes(flipped(path.read_bytes(), at))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_format_1(version, registered=status.NO_TIME):
    (listing,) = version.listings
    bare = {"times": np.zeros(0, np.int64), "tags": np.zeros(0, np.int64), "checks": None}
    if packing := listing.packing:
        bare["packing"] = dataclasses.replace(packing, files=dataclasses.replace(packing.files, **bare))
    version.listings = [dataclasses.replace(listing, **bare, registered=registered)]
    return version


@every_kind
def test_other_bytes_are_refused_though_size_and_time_are_the_same(tmp_path, kind):
    version = Version(kind, write(kind, tmp_path, OLD))
    worker = version.on(tmp_path)
    assert worker.read() == OLD
    write(kind, tmp_path, NEW)
    assert worker.each() == version.on(tmp_path).each() == NOTHING
    named = rf"{tmp_path}/\S+\.\w+ is not the file that was listed: the sample's bytes differ. Register"
    assert all(re.search(named, message) for message in worker.messages)
    again = Version(kind, tmp_path, version.listings)
    assert again.on(tmp_path).read() == NEW and not unchanged(version, again) and digest(version) != digest(again)


@every_kind
def test_a_copy_with_other_times_is_the_same_data(tmp_path, kind):
    here, there = write(kind, tmp_path / "here", OLD), write(kind, tmp_path / "there", OLD, LATER)
    version, copy = Version(kind, here), Version(kind, there)
    assert Version(kind, here, version.listings).snapshot == Version(kind, here).snapshot == version.snapshot
    assert unchanged(version, copy) and digest(version) == digest(copy)
    set_times(here, LATER)
    assert version.on(there).read() == version.on(here).read() == OLD


@every_kind
def test_without_checksums_the_time_tells(tmp_path, kind, summed):
    version = Version(kind, write(kind, tmp_path / "here", OLD), checksums=False)
    assert not summed and version.on(write(kind, tmp_path / "there", OLD, LATER)).read() == OLD
    worker = version.on(write(kind, tmp_path / "here", NEW, LATER))
    assert worker.each() == NOTHING and "another modification time" in worker.messages[0]


def test_only_the_changed_sample_is_refused_and_in_its_own_row(tmp_path):
    contents = bodies(40)
    worker = Version("tar", write("tar", tmp_path, contents)).on(tmp_path)
    write("tar", tmp_path, [*contents[:33], flipped(contents[33], 7), *contents[34:]], LATER)
    assert worker.each() == [*contents[:33], None, *contents[34:]]
    with pytest.raises(feedline.DataError, match=r"sample 33 \(33 in s.tar\)"):
        worker.read()


@pytest.mark.parametrize("budget", [summing.SMALL_BYTES, 1000])
def test_in_process_only_a_small_set_is_read_at_the_build(tmp_path, monkeypatch, summed, budget):
    monkeypatch.setattr(summing, "SMALL_BYTES", budget)
    monkeypatch.chdir(write("folder", tmp_path, OLD))
    pipeline = pipeline_of(KINDS["folder"][1]())
    pipeline.build()
    assert sum(summed) == (1800 if budget > 1000 else 0)
    write("folder", tmp_path, NEW, LATER)
    with pytest.raises(feedline.DataError, match=r"d/0.jpg is not the file that was listed"):
        pipeline.run()


@every_kind
def test_in_process_a_large_set_is_held_to_its_inodes(tmp_path, tight, summed, loop, kind):
    version = Version(kind, write(kind, tmp_path, OLD), earlier=None)
    worker = version.on(tmp_path)
    assert worker.read(0, 3) == OLD[:3] and not summed
    write(kind, tmp_path, NEW)
    assert worker.each() == NOTHING


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), lambda path: os.link(path, f"{path}.link")])
def test_in_process_a_sample_that_has_been_read_outlasts_a_new_ctime(tmp_path, tight, change):
    write("folder", tmp_path, OLD)
    workers = [Version("folder", tmp_path, None, checksums=one).on(tmp_path) for one in (None, True, False)]
    assert workers[0].read(0, 5) == OLD[:5]
    for path in list(tmp_path.glob("d/*")):
        change(path)
    assert [worker.each() for worker in workers] == [[*OLD[:5], None], OLD, OLD]
    assert "other permissions" in workers[0].messages[0] and "checksums=True" in workers[0].messages[0]


@pytest.mark.parametrize(
    ("major", "ctime", "counts"),
    [(8, LATER, True), (0, LATER, False), (8, LONG_AGO, False)],
    ids=["ext4", "FUSE", "FAT"],
)
def test_an_inodes_number_counts_only_where_it_lasts(major, ctime, counts):
    device = os.makedev(major, 300)
    listed = status.inode_hash(device, 12, ctime)
    assert (status.inode_hash(device, 13, ctime) != listed) == counts
    assert status.inode_hash(device + 1, 12, ctime) == listed != status.inode_hash(device, 12, ctime + 10**7)


@pytest.mark.parametrize("kind", ["folder", "tar"])
@pytest.mark.parametrize("when", [LONG_AGO, LATER])
def test_one_bit_anywhere_in_a_copy_of_a_large_set_is_noticed(tmp_path, tight, kind, when):
    version = Version(kind, write(kind, tmp_path / "here", LARGE))
    places = np.random.default_rng(0).integers(40_000, size=5).tolist()
    there = write(kind, tmp_path / "there", [*map(flipped, LARGE, places), LARGE[5]], when)
    assert version.on(there).each() == [None] * 5 + LARGE[5:] and digest(version) != digest(Version(kind, there))


@pytest.mark.parametrize(("kind", "name"), [("folder", "d/0.jpg"), ("tar", "s.tar")])
def test_a_running_job_minds_an_edit_of_a_large_set_and_nothing_else(tmp_path, tight, kind, name):
    worker = (version := Version(kind, write(kind, tmp_path, LARGE))).on(tmp_path)
    (tmp_path / name).chmod(0o600)
    set_times(tmp_path, LATER)
    assert worker.read() == LARGE and unchanged(version, again := Version(kind, tmp_path, version.listings))
    edit(tmp_path / name)
    assert worker.each() == [None, *LARGE[1:]] and not unchanged(again, Version(kind, tmp_path, again.listings))


@pytest.mark.parametrize("when", [LONG_AGO, 0, -1])
def test_without_checksums_the_time_tells_on_a_shared_mount_too(tmp_path, monkeypatch, loop, when):
    version = Version("folder", write("folder", tmp_path, OLD, when), checksums=False)
    (tmp_path / "d/2.jpg").write_bytes(NEW[2])
    monkeypatch.setattr(copies.socket, "gethostname", lambda: "another host")
    assert version.on(tmp_path).each() == [*OLD[:2], None, *OLD[3:]]


def test_without_checksums_a_set_is_unchanged_only_while_its_files_are_untouched(tmp_path):
    def listed(root):
        return Version("tar", tmp_path / root, checksums=False)

    for root, when in (("here", LONG_AGO), ("with-times", LONG_AGO), ("there", LATER)):
        write("tar", tmp_path / root, LARGE, when)
    version = listed("here")
    assert [unchanged(version, listed(root)) for root in ("here", "with-times", "there")] == [True, True, False]
    time.sleep(0.02)  # a tick of the clock that ctimes are taken from
    edit(tmp_path / "here/s.tar")
    assert not unchanged(version, listed("here"))


def test_listing_again_reads_only_new_and_changed_files_and_a_few_others(tmp_path, summed):
    write("folder", tmp_path, bodies(50))
    others = Version("tar", write("tar", tmp_path, OLD)).listings + (version := Version("folder", tmp_path)).listings
    summed.clear()
    assert digest(Version("folder", tmp_path, others)) == digest(version) and summed == [300] * 16
    edit(tmp_path / "d/1.jpg", 7)
    (tmp_path / "d/10.jpg").unlink()
    for name in ("00.jpg", "25a.jpg", "z.jpg"):
        (tmp_path / "d" / name).write_bytes(name.encode())
    summed.clear()
    again = Version("folder", tmp_path, others)
    assert sorted(summed) == [5, 6, 7] + [300] * 17 and again.snapshot == Version("folder", tmp_path).snapshot


@pytest.mark.parametrize("kind", ["tar", "scattered"])
def test_listing_again_reads_only_new_shards(tmp_path, summed, monkeypatch, kind):
    def listed(earlier=()):
        summed.clear()
        return Version(
            fn.readers.webdataset(paths="*/s.tar", ext=["bin", "big" if kind == "scattered" else "bin"])[0],
            tmp_path,
            earlier,
        )

    monkeypatch.setattr(summing, "_SAMPLES_READ_AGAIN", 0)
    monkeypatch.setattr(summing, "_SAMPLES_AT_ONCE", 4)
    for name, contents in (("b", OLD), ("d", NEW[:5])):
        write(kind, tmp_path / name, contents)
    version = listed()
    write(kind, tmp_path / "a", bodies(3, 100))
    again = listed(version.listings)
    assert 0 < sum(summed) < 700 and again.snapshot == listed().snapshot
    assert again.on(tmp_path).read() == bodies(3, 100) + OLD + NEW[:5]


def test_sums_are_not_reused_for_other_members_of_a_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(summing, "_SAMPLES_READ_AGAIN", 0)
    pack(tmp_path / "s.tar", range(6))
    version = Version(fn.readers.webdataset(paths="s.tar", ext="JPG"), tmp_path)
    assert (
        Version(fn.readers.webdataset(paths="s.tar", ext="txt"), tmp_path, version.listings).on(tmp_path).read() == NEW
    )


def test_sums_are_not_reused_for_a_twin_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(summing, "_SAMPLES_READ_AGAIN", 0)
    monkeypatch.setattr(status, "inode_hash", lambda *_: 1)
    version, masks = Version("folder", write("folder", tmp_path / "images", OLD)), tmp_path / "masks"
    assert Version("folder", write("folder", masks, NEW), version.listings).on(masks).read() == NEW


def test_summing_takes_little_memory_and_counts_its_bytes(tmp_path):
    Version("folder", write("folder", tmp_path, [b"1"]))  # which compiles
    os.truncate(tmp_path / "d/0.jpg", size := 200 << 20)
    graph, counts = CheckedGraph(pipeline_of(KINDS["folder"][1]()).to_dict()), []
    tracemalloc.start()
    try:
        dataset.list_dataset(graph, Roots([tmp_path]), earlier=(), sum_progress=lambda *both: counts.append(both))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert len(counts) > 40 and counts == sorted(counts) and counts[-1] == (size, size)


def test_the_values_of_one_page_share_its_sum(tmp_path, summed):
    contents = [content * 50 for content in OLD]
    assert Version("zstd", write("zstd", tmp_path, contents)).on(tmp_path).read() == contents and len(summed) == 1


def test_checksums_and_digests_never_change(tmp_path):
    """Snapshots and checkpoints hold them."""
    long = bytes(range(251)) * 10_000
    version = Version("folder", write("folder", tmp_path, [b"123456789", b"", long]))

    def weighted(*pieces):
        return sum((2 * n + 1) * google_crc32c.value(piece) for n, piece in enumerate(pieces)) % 2**32

    whole = weighted(long[: 1 << 20], long[1 << 20 : 2 << 20], long[2 << 20 :])
    assert version.listings[0].checks.sums.tolist() == [[0xE3069283, 0, whole]]
    assert version.on(tmp_path).read(2, 1) == [long]
    assert (summing.SMALL_BYTES, summing._OPENING_BYTES) == (64 << 20, 16 << 10)
    packed = Version("tar", write("tar", tmp_path, [b"123456789"]))
    assert [digest(one)[:16] for one in (version, packed)] == ["20a1010edfa0e14b", "db55ca5e289fe04c"]


@pytest.mark.parametrize("kind", ["numpy", "scattered", "zstd"])
def test_a_stored_snapshot_with_checksums(tmp_path, kind):
    stored, version = DATA / "stored/checks-2", Version(kind, write(kind, tmp_path, [b"sample number X"] * 3))
    version.listings = load_snapshot((stored / f"{kind}.npz").read_bytes())
    assert version.on(stored / kind).read() == [b"sample number %d" % number for number in range(3)]
    assert version.on(tmp_path).each() == [None] * 3 and unchanged(version, Version(kind, stored / kind))


@pytest.mark.parametrize("kind", ["tar", "none"])
def test_a_shard_that_is_rewritten_while_it_is_listed(tmp_path, monkeypatch, kind):
    def listed_with(rewrite):
        monkeypatch.setattr(dataset, "with_checks", lambda *args: (rewrite(), summing.with_checks(*args))[1])
        return Version(kind, tmp_path)

    write(kind, tmp_path, contents := [b"a" * 20, b"b" * 30])
    assert listed_with(lambda: set_times(tmp_path, LATER)).on(tmp_path).read() == contents
    with pytest.raises(feedline.DataError, match=r"s\.\w+ changed while it was being listed"):
        listed_with(lambda: write(kind, tmp_path, contents[::-1], LATER))


def test_a_file_that_cannot_be_summed_is_a_bad_sample_and_no_more(tmp_path, monkeypatch):
    def remove_then_sum(*arguments):
        for number in (1, 4):
            (tmp_path / f"d/{number}.jpg").unlink()
        return summing.with_checks(*arguments)

    monkeypatch.setattr(dataset, "with_checks", remove_then_sum)
    version = Version("folder", write("folder", tmp_path, OLD))
    assert np.flatnonzero(version.listings[0].checks.sums[0]).tolist() == [0, 2, 3, 5]
    want = [None if number in (1, 4) else content for number, content in enumerate(OLD)]
    assert version.on(tmp_path).each() == version.on(write("folder", tmp_path, OLD, LATER)).each() == want


def test_a_lost_mount_ends_the_summing(tmp_path, monkeypatch):
    monkeypatch.setattr(local_files, "_FSTAT", 0)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    write("folder", tmp_path, OLD)
    failing(monkeypatch, "open", [errno.EIO])
    assert Version("folder", tmp_path).on(tmp_path).read() == OLD
    failing(monkeypatch, "open", [errno.ENOTCONN] * 6)
    with pytest.raises(feedline.DataError, match=r"cannot read .*/d/0.jpg: .*not connected"):
        Version("folder", tmp_path)


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_a_version_without_checks_is_kept_if_no_file_is_newer(tmp_path, kind):
    version, again = as_format_1(Version(kind, write(kind, tmp_path, OLD))), Version(kind, tmp_path)
    assert unchanged(version, again, LONG_AGO / 1e9 + 1) and not unchanged(version, again, LONG_AGO / 1e9 - 1)
    assert not unchanged(version, Version(kind, write(kind, tmp_path, bodies(7))), LONG_AGO / 1e9 + 1)


@pytest.mark.parametrize("kind", ["folder", "tar", "none"])
def test_a_version_without_checks_notices_a_rewrite_under_a_running_job(tmp_path, kind):
    worker = as_format_1(Version(kind, write(kind, tmp_path, OLD))).on(tmp_path)
    assert worker.read(0, 3) == OLD[:3]
    set_times(tmp_path, time.time_ns())
    assert worker.each() == OLD[:3] + [None] * 3 and "modified since" in worker.messages[0]
    write(kind, tmp_path, NEW)
    assert worker.each()[:3] == [None] * 3


def test_a_version_without_checks_refuses_a_newer_file_but_not_a_newer_copy(tmp_path, loop):
    version = as_format_1(Version("folder", write("folder", tmp_path, OLD)), registered=LONG_AGO + 1)
    (tmp_path / "d/2.jpg").write_bytes(NEW[2])
    assert version.on(tmp_path).each() == [*OLD[:2], None, *OLD[3:]]
    for when in (0, LATER, time.time_ns(), 2**62):
        assert version.on(write("folder", tmp_path, OLD, when)).read() == OLD


@pytest.mark.parametrize(
    "arrays",
    [
        {"0.sums": np.zeros((1, 5), np.uint32)},
        {"0.sums": np.zeros((0, 6), np.uint32)},
        {"0.sums": np.zeros((1, 6), np.uint8)},
        {"0.identities": np.zeros(5, np.uint64)},
        {"0.inodes": np.zeros(5, np.int32)},
        {"0.times": np.zeros(5, np.int64)},
        {"0.times": np.zeros(0, np.int64)},
        {"0.tags": np.zeros(6)},
    ],
    ids=range(8),
)
def test_checks_that_do_not_fit_their_snapshot(tmp_path, arrays):
    stored = dict(np.load(io.BytesIO(Version("folder", write("folder", tmp_path, OLD)).snapshot)))
    np.savez(damaged := io.BytesIO(), **stored | arrays)
    with pytest.raises(feedline.StateError, match="is damaged"):
        load_snapshot(damaged.getvalue())


NAMES = {
    "plain": ("./{}", tarfile.GNU_FORMAT),
    "prefix": ("folder/" * 16 + "{}", tarfile.USTAR_FORMAT),
    "long": ("x" * 120 + "{}", tarfile.GNU_FORMAT),
    "pax": ("x" * 120 + "{}", tarfile.PAX_FORMAT),
    "letters": ("猫{}", tarfile.PAX_FORMAT),
    "longer": ("{}" + "x" * 700, tarfile.PAX_FORMAT),
}


def pack(path, order, names="plain", endings=("JPG", "txt")):
    pattern, format = NAMES[names]
    members = [(f"{pattern.format(n)}.{end}", (OLD if end == "JPG" else NEW)[n]) for n in order for end in endings]
    os.utime(write_tar(path, members, format), ns=(LONG_AGO, LONG_AGO))


def pairs(**options):
    return fn.readers.webdataset(paths="s.tar", ext=["png;jpg", "txt"], case_sensitive_extensions=False, **options)


@pytest.mark.parametrize("names", NAMES)
def test_without_checksums_the_headers_tell_a_repacked_shard(tmp_path, loop, names):
    pack(tmp_path / "s.tar", range(6), names)
    version = as_format_1(Version(pairs(), tmp_path))
    worker = version.on(tmp_path)
    assert worker.read() == OLD
    pack(tmp_path / "s.tar", [0, 2, 1, 3, 5, 4], names)
    assert worker.each() == (fresh := version.on(tmp_path)).each() == [OLD[0], None, None, OLD[3], None, None]
    assert "s.tar is not the file that was listed: another member lies" in fresh.messages[0]
    pack(tmp_path / "s.tar", range(6), names, endings=("txt", "JPG"))
    assert version.on(tmp_path).each() == NOTHING


def test_the_headers_of_links_and_of_later_members_count_too(tmp_path):
    def pack_with(*more, link=(tarfile.SYMTYPE, "blobs/one"), text=NEW[0]):
        members = {
            "blobs/one": OLD[0],
            "a.jpg": link,
            "b.jpg": OLD[1],
            "b.txt": text,
            "c.jpg": (tarfile.LNKTYPE, "b.jpg"),
        }
        write_tar(tmp_path / "s.tar", members | dict(more))

    pack_with()
    version = as_format_1(Version(pairs(missing_component_behavior="empty"), tmp_path))
    assert version.on(tmp_path).read() == [OLD[0], OLD[1], OLD[1]]
    pack_with(link=(tarfile.SYMTYPE, "b.jpg"), text=NEW[0][:-1])
    assert version.on(tmp_path).each() == [None, None, OLD[1]]


def test_a_repacked_copy_is_refused(tmp_path, tight):
    masks = {f"{n}.bin": flipped(bytes(40_000), 10_000 + n) for n in range(6)}
    for root, members in (("here", masks), ("there", dict(reversed(masks.items())))):
        (tmp_path / root).mkdir()
        write_tar(tmp_path / root / "s.tar", members)
    set_times(tmp_path / "there", LATER)
    assert Version("tar", tmp_path / "here").on(tmp_path / "there").each() == NOTHING


def test_a_stale_index_changes_no_label(tmp_path):
    pack(tmp_path / "s.tar", range(6))
    with tarfile.open(tmp_path / "s.tar") as archive:
        lines = [f"{one.name[-3:]} {one.offset_data} {one.size} {one.name}" for one in archive]
    (tmp_path / "s.idx").write_text("\n".join(["v1.2 6", *lines]))
    version = Version(pairs(index_paths="s.idx"), tmp_path)
    pack(tmp_path / "s.tar", range(5, -1, -1))
    again = Version(pairs(index_paths="s.idx"), tmp_path, version.listings)
    assert version.on(tmp_path).each() == NOTHING
    assert again.on(tmp_path).read() == [OLD[int(again.listings[0].name(n))] for n in range(6)] == OLD[::-1]


def replace_objects(store, kind, folder, contents):
    objects = store.objects
    store.upload(write(kind, folder, contents))
    objects.update(store.objects)
    store.objects = objects


def dated(content):
    return {"Last-Modified": f"Sun, 06 Nov 1994 08:49:{int(etag_of(content)[1:9], 16) % 60:02} GMT"}


@pytest.mark.parametrize("kind", ["named", "tar", *(pytest.param(one, marks=slow) for one in ("tfrecord", "snappy"))])
@pytest.mark.parametrize("checksums", [None, False])
@pytest.mark.parametrize("server", ["etag", "dated", pytest.param("s3", marks=slow), pytest.param("gs", marks=slow)])
def test_a_replaced_object_is_refused_with_no_further_request(store, tmp_path, kind, checksums, server):
    if server == "dated":
        store.validators = dated
    url = store.upload(write(kind, tmp_path, OLD), scheme=server if server in ("s3", "gs") else "http")
    version = Version(kind, url, checksums=checksums)
    assert unchanged(version, Version(kind, url, version.listings, checksums=checksums))
    worker = version.on(url)
    store.requests.clear()
    assert worker.read() == OLD and sum(bool(request.key) for request in store.requests) == 6
    replace_objects(store, kind, tmp_path, NEW)
    assert worker.each() == NOTHING and re.search(rf"{url}/\S+ is not the file", worker.messages[0])
    again = Version(kind, url, version.listings, checksums=checksums)
    assert again.on(url).read() == NEW and not unchanged(version, again)


@slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_is_listed_without_reading_and_its_tags_are_in_the_digest(store, tmp_path, scheme):
    first, copy, other = (store.upload(write("folder", tmp_path, one), scheme=scheme) for one in (OLD, OLD, NEW))
    version = Version("folder", first)
    assert digest(version) == digest(Version("folder", copy)) != digest(Version("folder", other))
    assert {request.key for request in store.requests} <= {"", "?"}
    assert version.on(copy).read() == OLD
    store.buckets[first[5:]].update(store.objects)
    assert version.on(first).each() == NOTHING
    whole = Version("folder", other, checksums=True)
    assert digest(whole) == digest(Version("folder", tmp_path)) and whole.on(copy).each() == NOTHING


@slow
def test_motos_listings_and_reads_agree_on_etags(s3, tmp_path):
    url, other = (s3.upload(write("folder", tmp_path, contents)) for contents in (OLD, NEW))
    version = Version("folder", url)
    assert version.on(other).each() == NOTHING
    for number in (0, 1):
        s3.client.put_object(Bucket=url[5:], Key=f"d/{number}.jpg", Body=OLD[0])
    assert version.on(url).each() == [OLD[0], None, *OLD[2:]]


@pytest.mark.parametrize("kind", ["named", "tar"])
@pytest.mark.parametrize("server", ["mirrors", "silent", "stuck"])
def test_a_server_whose_tags_say_nothing_is_held_to_checksums(store, tmp_path, kind, server):
    tags = {"mirrors": itertools.count(), "stuck": itertools.repeat(1)}.get(server)
    store.validators = lambda content: {"ETag": f'"{next(tags)}"'} if tags else {}
    version = Version(kind, url := store.upload(write(kind, tmp_path, OLD)))
    assert version.on(url).read() == OLD and unchanged(version, Version(kind, url, version.listings))
    replace_objects(store, kind, tmp_path, NEW)
    assert version.on(url).each() == NOTHING and Version(kind, url, version.listings).on(url).read() == NEW


def test_a_large_set_on_the_web_is_summed_since_its_tags_may_follow_the_time(store, tmp_path, tight):
    store.validators = lambda content: {"ETag": '"stuck"'}
    version = Version("tar", url := store.upload(write("tar", tmp_path, LARGE)))
    assert version.on(tmp_path).read() == LARGE
    replace_objects(store, "tar", tmp_path, [flipped(LARGE[0], 10_000), *LARGE[1:]])
    assert version.on(url).each() == [None, *LARGE[1:]]


@pytest.mark.parametrize("server", ["etag", "dated", "silent"])
def test_in_process_a_large_set_on_the_web_is_summed_only_if_nothing_else_tells(store, tmp_path, tight, summed, server):
    store.validators = {"etag": store.validators, "dated": dated, "silent": lambda content: {}}[server]
    worker = Version("tar", url := store.upload(write("tar", tmp_path, OLD)), earlier=None).on(url)
    assert bool(summed) == (server == "silent") and worker.read(0, 3) == OLD[:3]
    replace_objects(store, "tar", tmp_path, NEW)
    assert worker.each() == NOTHING


@slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_copy_of_a_buckets_objects_is_held_to_their_hashes(store, tmp_path, scheme):
    version = Version("folder", store.upload(write("folder", tmp_path, OLD), scheme=scheme))
    write("folder", tmp_path, [flipped(OLD[0], 7), *OLD[1:]])
    for copy in (tmp_path, store.upload(tmp_path), store.upload(tmp_path, scheme="gs")):
        assert version.on(copy).each() == [None, *OLD[1:]]


@slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_copy_of_a_buckets_shards_is_refused_with_the_way_out(store, tmp_path, tight, summed, scheme):
    url, other = (store.upload(write("tar", tmp_path, contents), scheme=scheme) for contents in (OLD, NEW))
    version = Version("tar", url)
    assert version.on(url).read() == OLD and digest(version) != digest(Version("tar", other)) and not summed
    worker = version.on(tmp_path)
    assert worker.each() == NOTHING and "give the reader checksums=True" in worker.messages[0]
    whole = Version("tar", url, checksums=True)
    assert whole.on(tmp_path).each() == NOTHING and whole.on(write("tar", tmp_path, OLD)).read() == OLD


def test_headers_come_with_an_objects_bytes(store, tmp_path):
    pack(tmp_path / "s.tar", range(6), "pax")
    worker = as_format_1(Version(pairs(), url := store.upload(tmp_path))).on(url)
    store.requests.clear()
    assert worker.read() == OLD and len(store.requests) == 6
    pack(tmp_path / "s.tar", [1, 0, 2, 3, 4, 5], "pax")
    store.objects["s.tar"] = (tmp_path / "s.tar").read_bytes()
    assert worker.each() == [None, None, *OLD[2:]]
