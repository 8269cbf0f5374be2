import threading

import numpy as np
import pytest

import feedline
from feedline_server.data.listing.globs import expand
from feedline_server.data.listing.shards import Found, find_shards, list_shards
from feedline_server.data.storage.roots import Roots

NAMES = ["a/x-1.tar", "a/x-0.tar", "a/._x-0.tar", "a/x-0.idx", "a/deep/x-2.tar", "b/x-0.tar", ".c/x-0.tar"]


@pytest.fixture
def roots(tmp_path):
    for name in [*NAMES, "odd/{1..2}.tar", "odd/[1].tar", "odd/1.tar"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/deep/loop").symlink_to(tmp_path / "a")
    return Roots([tmp_path])


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("t-{008..010}.tar", "t-008.tar t-009.tar t-010.tar"),
        ("{9..11}", "9 10 11"),
        ("{0..10}", "0 1 2 3 4 5 6 7 8 9 10"),
        ("{02..0}", "02 01 00"),
        ("{val,train}-{0..1}", "val-0 val-1 train-0 train-1"),
        ("{a,b{0..1},{c,d}}x", "ax b0x b1x cx dx"),
        ("t{,.bak}", "t t.bak"),
        ("{plain}{", "{plain}{"),
        ("a/*.tar", "a/x-0.tar a/x-1.tar"),
        ("*/x-[0].tar", "a/x-0.tar b/x-0.tar"),
        ("./{b,a}/x-?.tar", "./b/x-0.tar ./a/x-0.tar ./a/x-1.tar"),
        ("**/x-*.tar", "a/deep/x-2.tar a/x-0.tar a/x-1.tar b/x-0.tar"),
        ("odd/{1..2}.tar", "odd/{1..2}.tar"),
        ("odd/[1].tar", "odd/[1].tar"),
    ],
)
def test_patterns(roots, pattern, paths):
    assert expand(roots, [pattern]) == paths.split()


@pytest.mark.parametrize(
    "pattern", ["{0..99999999999}", "{0..999}{0..999}{0..999}", "{a,b}" * 40, "{a," * 2000 + "}" * 2000]
)
def test_a_pattern_cannot_grow_without_bound(roots, pattern):
    with pytest.raises(feedline.LimitError):
        expand(roots, [pattern])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a/x-{0..2}.tar", r"a/x-2.tar does not exist. The folder .*/a holds x-0.idx, x-0.tar, x-1.tar, deep/\."),
        ("a/*.tgz", r"no file matches a/\*.tgz. The folder .* holds x-0.idx"),
        ("a", r"a is a folder. Name its shards, as in a/\*"),
        ("z/x.tar", "z/x.tar does not exist.*cannot list"),
        ("../*.tar", "outside the worker's data roots"),
    ],
)
def test_a_missing_shard_is_reported_with_what_is_there(roots, pattern, message):
    with pytest.raises(feedline.DataError, match=message):
        find_shards(roots, [pattern])


def test_shards_are_scanned_at_once_and_joined_in_order(roots):
    all_three, counts = threading.Barrier(3, timeout=60), []

    def scan(number, shard, report):
        all_three.wait()
        report(number)
        return Found({"offsets": np.full(number, number), "sizes": np.arange(number)})

    listing = list_shards(roots, find_shards(roots, ["*/x-*.tar"]), scan, counts.append)
    assert (listing.packing.file.tolist(), listing.sizes.tolist(), sorted(counts)) == ([1, 2, 2], [0, 0, 1], [0, 1, 2])


def test_a_fault_in_one_shard_stops_the_others(roots):
    def scan(number, shard, report):
        while number:
            report(0)
        raise feedline.DataError("it is bad.")

    with pytest.raises(feedline.DataError, match=r"^a/x-0\.tar: it is bad"):
        list_shards(roots, find_shards(roots, ["a/*.tar"]), scan, lambda count: None)
