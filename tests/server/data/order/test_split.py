"""The hash behind `split`. It is frozen: a change would move users' samples between training and validation."""

import os

import numpy as np
import pytest

from feedline import DataError
from feedline_server.data.order import split


def packed(paths):
    encoded = list(map(os.fsencode, paths))
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum(list(map(len, encoded)))


def keys(*paths, parts=None):
    return split.path_keys(*packed(paths), parts).tolist()


def tenths(paths, parts=None):
    own = np.uint64(keys(*paths, parts=parts))
    return [split.is_within(own, split.places_of((tenth / 10, (tenth + 1) / 10))).sum() for tenth in range(10)]


def test_the_keys_are_frozen():
    assert keys("cat/001.jpg", "é.wav", "") == [7606005656617649721, 1587029749171397640, 495807392116]
    assert keys("pets/cat/001.jpg", parts=2) == [7977398432156463010]
    assert split.whole_keys(*packed(["000123", "a/b.c"])).tolist() == [6170385355010429669, 1133903710361219213]
    assert split.record_keys(["d/train.tfrecord"], np.int32([0, 0]), np.array([0, 7])).tolist() == [
        3147347551561422708,
        17470172078462120733,
    ]
    assert split.number_keys(np.array([0, 2**40])).tolist() == [9111566890522409535, 7789062572577065531]


def test_the_sides_are_frozen():
    is_chosen = split.is_within(np.uint64(keys(*(f"{n:03}" for n in range(100)))), split.places_of((0.9, 1.0)))
    assert np.flatnonzero(is_chosen).tolist() == [2, 14, 28, 39, 44, 52, 63, 73, 82, 91]


@pytest.mark.parametrize("parts", [None, 2])
@pytest.mark.parametrize(
    "paths",
    [
        ["cat/1.jpg", "cat/1.JPEG", "cat/1", "./cat/1.png", "/mnt/a/cat/1.jpg", "s3://b/c/cat/1.jp2", "../x/cat/1.jpg"],
        ["cat/1.jpg", "cat//1.jpg", "cat/./1.jpg", "cat\\1.jpg", ".//cat/1.jpg", "/a/cat//1.jpg", "./../cat/./1.jpg"],
        ["cat/1.jpg", "pets/cat/1.jpg", "cat/a/b/../../1.jpg", "dog/../cat/1.jpg"],
        ["caf\u00e9/\u00e9.jpg", "cafe\u0301/e\u0301.jpg", "https://host/caf%C3%A9/e%CC%81.jpg"],
        ["a b/%41.jpg", "s3://b/a b/%41.jpg", "http://host/a%20b/%2541.jpg"],
    ],
)
def test_spellings_of_one_sample_have_one_key(paths, parts):
    assert len({keys(path, parts=parts)[0] for path in paths}) == 1
    assert keys("a/first", paths[-1], parts=parts)[1:] == keys(paths[0], parts=parts)


def test_other_samples_have_other_keys():
    paths = ["b/1.png", "b/01.png", "IM.0001", "IM.0002", "v.x/3", "v.x/2", "1.a.png", "1.b.png", "\udcff", "\udcfe"]
    assert len(set(keys(*paths))) == len(paths)
    assert len(set(keys("a/bc.png", "ab/c.png", "c/ab.png", "b/c.png", parts=2))) == 4


@pytest.mark.parametrize("pattern, parts", [("{}/audio.wav", 2), ("case_{}/t1/scan.npy", 3)])
@pytest.mark.parametrize("count", [2, 300])
def test_files_that_all_have_one_name_need_their_folders_and_then_keep_their_sides(pattern, parts, count):
    paths = list(map(pattern.format, range(count)))
    with pytest.raises(DataError, match=f"Give split_parts={parts} to"):
        keys(*paths)
    own, others = keys(*paths, parts=parts), [f"more/of/{n}x.wav" for n in range(200 * count)]
    assert own == keys(*(f"/data/{path}" for path in paths), parts=parts) == keys(*paths, *others, parts=parts)[:count]
    assert len(set(own)) == count


@pytest.mark.parametrize(
    "names, others, parts",
    [
        (["t1/scan.npy", "t2/scan.npy"], 0, 3),
        (["front.jpg", "back.jpg"], 0, 2),
        ([f"{letter}.png" for letter in "abcdefghijklmnopqrstuvwxyz"], 0, 2),
        (["0.jpg"], 0, 2),
        (["0.jpg", "1.jpg", "2.jpg"], 0, 2),
        (["audio.wav"], 500, 2),
    ],
)
def test_names_that_many_folders_share_are_refused_until_folders_count(names, others, parts):
    paths = [f"/data/{n}/{name}" for n in range(20) for name in names] + [f"more/{n}.wav" for n in range(others)]
    shared = f"{20 * sum(name.endswith(names[0].rpartition('/')[2]) for name in names)} of the {len(paths)} paths"
    with pytest.raises(DataError, match=rf"and {shared} end as /data/.* Give split_parts={parts} to"):
        keys(*paths)
    assert len(set(keys(*paths, parts=parts))) == len(paths)


def test_a_path_without_the_parts_that_count_is_refused():
    with pytest.raises(DataError, match=r"last 2 parts of a path, and \.\./1.jpg has fewer"):
        keys("cat/0.jpg", "../1.jpg", parts=2)


@pytest.mark.parametrize("folders, files", [(3, 1000), (40, 10), (100, 20)])
def test_folders_that_number_their_files_alike_give_even_shares(folders, files):
    assert tenths([f"c{c}/{n}.jpg" for c in range(folders) for n in range(files)]) == [folders * files // 10] * 10


def test_a_record_keeps_its_key_when_its_shard_is_moved_or_gets_more_siblings():
    shards = ["a/train-00001-of-00004", "/b/train-00001-of-00005", "a/train-00002-of-00004"]
    first, same, other = split.record_keys(shards, np.int32([0, 1, 2]), np.array([5, 5, 5]))
    assert first == same != other


def test_bounds_mean_the_same_in_any_precision():
    for bound in np.random.default_rng(0).integers(0, 2 * split.PLACES, 2000) / (2 * split.PLACES):
        start, end = split.places_of((bound, float(np.float32(bound))))
        assert start == end and abs(start - bound * split.PLACES) < 0.6
    assert split.places_of((0, 1)) == (0, split.PLACES)


@pytest.mark.parametrize("pattern", ["{}.jpg", "{:08}", "n{:05}/x.png", "{}0.jpg", "{}_a.jpg"])
def test_shares_follow_the_bounds_for_names_that_differ_little(pattern):
    counts = tenths(map(pattern.format, range(20_000)), 2 if "/" in pattern else None)
    assert sum(counts) == 20_000 and 1850 < min(counts) <= max(counts) < 2150
