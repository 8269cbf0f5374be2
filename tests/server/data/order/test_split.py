"""The hash behind `split`. It is frozen: a change would move users' samples between training and validation."""

import numpy as np
import pytest

from feedline import DataError
from feedline_server.data.order import split


def keys(*paths):
    return split.text_keys(paths, has_extension=True).tolist()


def test_the_keys_are_frozen():
    assert keys("cat/001.jpg", "é.wav", "") == [8758851640408504551, 5763572246000722401, 495807392116]
    assert split.text_keys(["000123", "a.b"]).tolist() == [1231497723451417869, 4710218266764229999]
    assert split.record_keys(["d/train.tfrecord"], np.int32([0, 0]), np.array([0, 7])).tolist() == [
        13185529360044712077,
        16355192736756342758,
    ]
    assert split.number_keys(np.array([0, 2**40])).tolist() == [9111566890522409535, 7789062572577065531]


def test_the_sides_are_frozen():
    is_chosen = split.is_within(split.text_keys([f"{n:03}" for n in range(100)]), split.places_of((0.9, 1.0)))
    assert np.flatnonzero(is_chosen).tolist() == [6, 12, 18, 29, 30, 34, 50, 51, 53, 63, 64, 66, 98]


@pytest.mark.parametrize(
    "paths",
    [
        ["cat/1.jpg", "cat/1.JPEG", "cat/1", "./cat/1.png", "/mnt/a/cat/1.jpg", "s3://b/c/cat/1.jp2", "../x/cat/1.jpg"],
        ["cat/1.jpg", "cat//1.jpg", "cat/./1.jpg", "cat\\1.jpg", ".//cat/1.jpg", "/a/cat//1.jpg", "./../cat/./1.jpg"],
        ["caf\u00e9/1.jpg", "cafe\u0301/1.jpg"],
    ],
)
def test_spellings_of_one_sample_have_one_key(paths):
    assert len({keys(path)[0] for path in paths}) == 1 and keys("first", paths[-1])[1:] == keys(paths[0])


def test_other_samples_have_other_keys():
    paths = ["a/b/1.png", "c/b/1.png", "IM.0001", "IM.0002", "v.x/1", "v.x/2", "1.a.png", "1.b.png", "\udcff", "\udcfe"]
    assert len(set(keys(*paths))) == len(paths)


def test_absolute_paths_that_only_their_start_tells_apart_are_refused():
    paths = [f"case_{case}/{kind}/scan.npy" for case in range(10) for kind in ("t1", "t2")]
    assert len(set(keys(*paths))) == 20
    with pytest.raises(DataError, match=r"20 paths such as /data/case_0/t1/scan.npy come in only 2 forms. Give paths"):
        keys(*(f"/data/{path}" for path in paths))


def test_a_record_keeps_its_key_when_its_shard_is_moved_or_gets_more_siblings():
    shards = ["a/train-00001-of-00004", "/b/train-00001-of-00005", "a/train-00002-of-00004"]
    first, same, other = split.record_keys(shards, np.int32([0, 1, 2]), np.array([5, 5, 5]))
    assert first == same != other


def test_bounds_mean_the_same_in_any_precision():
    for bound in np.random.default_rng(0).integers(0, 2 * split.PLACES, 2000) / (2 * split.PLACES):
        start, end = split.places_of((bound, float(np.float32(bound))))
        assert start == end and abs(start - bound * split.PLACES) < 0.6
    assert split.places_of((0, 1)) == (0, split.PLACES)


@pytest.mark.parametrize("pattern", ["{}.jpg", "{:08}", "n{:05}/x.png"])
def test_shares_follow_the_bounds_for_names_that_differ_little(pattern):
    own = np.uint64(keys(*map(pattern.format, range(20_000))))
    counts = [split.is_within(own, split.places_of((tenth / 10, (tenth + 1) / 10))).sum() for tenth in range(10)]
    assert sum(counts) == 20_000 and 1850 < min(counts) <= max(counts) < 2150
