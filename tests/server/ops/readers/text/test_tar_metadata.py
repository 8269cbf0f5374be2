"""`filters` and `group_by` on the JSON members of tar shards."""

import json
import random
import tarfile

import numpy as np
import pytest

from feedline import fn
from feedline.errors import DataError
from feedline_server.data.formats.webdataset import tar
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores.pool import Stores
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.data.formats.shard_files import listed, samples_of, write_tar

GOOD = [("score", ">", 5)]


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "shard.tar"


def members_of(documents, image_bytes=20):
    members = {}
    for key, document in documents.items():
        members[f"{key}.jpg"] = key.encode().ljust(image_bytes)
        if document is not None:
            members[f"{key}.json"] = document if isinstance(document, bytes) else json.dumps(document).encode()
        members[f"{key}.txt"] = f"the caption of {key}".encode()
    return members


def names(paths, ext=("jpg", "txt"), roots=None, **options):
    reader = listed(fn.readers.webdataset(paths=paths, ext=ext, **options), roots)
    return [reader.sample_name(index) for index in range(len(reader.listing))]


@pytest.mark.parametrize("ext", [["jpg", "txt"], ["json", "txt"]])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_the_samples_that_pass_are_read_from_all_shards(tmp_path, monkeypatch, ext, is_sorted):
    monkeypatch.setattr(tar, "_MEMBERS_AT_ONCE", 16)
    rng, expected = random.Random(0), []
    for number in range(3):
        documents = {
            f"{number}-{key:02}": {
                "score": rng.uniform(0, 10) * (number != 1),  # so that one shard keeps nothing
                "lang": rng.choice(["en", "de", "fr", None]),
                "exif": "x" * rng.choice([0, 900, 70_000]),
            }
            for key in range(40)
        }
        members = members_of(documents, 30_000)
        write_tar(tmp_path / f"{number}.tar", rng.sample([*members.items()], 120) if not is_sorted else members)
        passing = [key for key, one in documents.items() if one["score"] > 5 and one["lang"] in ("en", "de")]
        expected += [tuple(members[f"{key}.{one}"] for one in ext) for key in passing]
    results = fn.readers.webdataset(paths=tmp_path / "*.tar", ext=ext, filters=[*GOOD, ("lang", "in", ["en", "de"])])
    assert len(expected) > 10
    assert sorted(tuple(one.tobytes() for one in sample) for sample in samples_of(results)) == sorted(expected)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (("n", "!=", 1), "e"),
        (("n", "not in", [1]), "bcde"),
        (("n", "in", [None]), "bcd"),
        (("n", "==", 2**63 + 1), "e"),
        (("size.width", ">=", 2), "ac"),
        ([[("n", "==", 1)], [("size.width", "<", 2)]], "ae"),
    ],
)
def test_nulls_missing_keys_and_nested_keys(shard, filters, expected):
    documents = {
        "a": {"n": 1, "size": {"width": 2}},
        "b": {"n": None, "size": 3},
        "c": {"size.width": 4},
        "d": None,
        "e": {"n": 2**63 + 1, "size": {"width": 1}},
    }
    assert "".join(names(write_tar(shard, members_of(documents)), filters=filters)) == expected


def test_json_as_it_is_saved_and_packed(shard):
    text = '{\r\n  "score": 6\r\n}\r\n'
    members = members_of({"a": text.encode("utf-8-sig"), "b": text.encode("utf-16"), "c": None, "d": {"score": 1}})
    members |= {"._a.json": b"\0\5\x16\7", "c.json": (tarfile.SYMTYPE, "a.json"), "d.other.json": b"{"}
    assert names(write_tar(shard, members), filters=GOOD) == ["a", "b", "c"]
    write_tar(shard, {"a.JPG": b"1", "a.JSON": b'{"score": 6}', "b.jpg": b"2", "b.Meta.json": b'{"score": 6}'})
    assert names(shard, ["jpg"], filters=GOOD, case_sensitive_extensions=False) == ["a"]
    assert names(shard, ["jpg", "Meta.json"], filters=GOOD) == ["b"]


def test_other_spellings_of_a_filters_word_are_pointed_out(shard):
    write_tar(shard, members_of({f"k{i}": {"lang": lang} for i, lang in enumerate(["en", "EN", "fr", "de ", None])}))
    listing = listed(fn.readers.webdataset(paths=shard, ext="txt", filters=("lang", "in", ["en", "de"]))).listing
    assert len(listing) == 1 and "'lang' also has ['EN', 'de ']" in listing.warnings[0]
    assert not listed(fn.readers.webdataset(paths=shard, ext="txt", filters=("lang", "!=", "fr"))).listing.warnings


def test_a_key_of_another_json_member_is_unknown(shard):
    write_tar(shard, {"a.jpg": b"1", "a.json": b'{"width": 6}', "a.meta.json": b'{"lang": "de"}'})
    with pytest.raises(DataError, match="the key 'lang', which no 'json' member"):
        names(shard, ["jpg"], filters=("lang", "not in", ["de"]))


def test_a_sample_that_is_filtered_out_need_not_be_sound(shard):
    members = {"a.json": b'{"score": 0}', "b.cls": b"?", "b.json": b'{"score": 1}', "c.json": b'{"score": 9}'}
    write_tar(shard, members | {"b.jpg": b"b", "c.jpg": b"c", "c.cls": b"0"})
    options = {"paths": shard, "ext": ["jpg", "cls"], "numbers": "cls"}
    listing = listed(fn.readers.webdataset(**options, filters=GOOD)).listing
    assert (listing.name(0), listing.labels.tolist(), listing.warnings) == ("c", [0], [])
    with pytest.raises(DataError, match=r"the 'cls' of b holds '\?'"):
        names(**options, filters=("score", ">", 0))
    with pytest.raises(DataError, match="the sample a has no member with the extension 'cls'"):
        names(**options, filters=("score", "!=", 1))


def test_a_paired_reader_follows_the_filter(tmp_path, shard):
    write_tar(shard, members_of({key: {"score": score} for key, score in zip("abcd", [9, 1, 2, 8], strict=True)}))
    masks = write_tar(tmp_path / "masks.tar", {f"{key}.png": key.upper().encode() for key in "abcd"})
    results = [
        fn.readers.webdataset(paths=shard, ext="jpg", filters=GOOD),
        fn.readers.webdataset(paths=masks, ext="png"),
    ]
    assert [(one.tobytes()[:1], other.tobytes()) for one, other in samples_of(results)] == [(b"a", b"A"), (b"d", b"D")]


def test_an_index_need_not_list_the_json(tmp_path, shard):
    write_tar(shard, members_of({"a": {"score": 6}}), tarfile.USTAR_FORMAT)
    (tmp_path / "index").write_text("v1.2 1\njpg 512 20 a.jpg\n")
    assert names(shard, ["jpg"], filters=GOOD, index_paths=tmp_path / "index") == ["a"]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (b'{"score": 6', {}, r"shard\.tar: b\.json is not valid JSON \(.*line 1 column 12"),
        (b"", {}, r"shard\.tar: b\.json is not valid JSON"),
        (b"[" * 100_000, {}, r"shard\.tar: b\.json is not valid JSON"),
        ([6], {}, r"shard\.tar: b\.json holds \[6\], and not an object"),
        ({"score": "6"}, {}, r"shard\.tar: b\.json: 'score' is '6', and .* compares it with a number"),
        ({"score": True}, {}, r"shard\.tar: b\.json: 'score' is True"),
        ({}, {"filters": ("scroe", "not in", [5])}, r"'scroe', which no 'json' member in .*shard\.tar .* mean 'score'"),
        ({}, {}, r"keeps none of the 2 samples. None has \('score', '>', 5\)"),
        ({}, {"group_by": "length", "group_size": 2}, "'group_by' names the key 'length'.* Or group by \"size\""),
        ({"n": {}, "score": 6}, {"group_by": "n", "group_size": 2}, r"b\.json: 'n' is \{\}. Group by a number"),
    ],
    ids=range(10),
)
def test_bad_metadata_is_refused_with_its_place(shard, second, options, message):
    write_tar(shard, members_of({"a": {"score": 1}, "b": second}))
    with pytest.raises(DataError, match=message):
        names(shard, **{"filters": GOOD} | options)


def test_shards_without_json_say_what_they_have(shard):
    with pytest.raises(DataError, match=r"each sample's 'json' member, and .* has none.* there are: .*jpg"):
        names(write_tar(shard, members_of({"a": None})), filters=GOOD)


def test_group_keys_are_numbers_or_lengths(shard):
    values = {"a": 2.5, "b": None, "c": "héllo", "d": [1, 2]}
    write_tar(shard, members_of({key: {"meta": {"n": value}} for key, value in values.items()}))
    options = {"filters": ("meta.n", "not in", [None]), "group_by": "meta.n", "group_size": 2}
    listing = listed(fn.readers.webdataset(paths=shard, ext="jpg", **options)).listing
    np.testing.assert_array_equal(listing.columns["group_keys"], [2.5, 5, 2])


def test_filtering_a_shard_in_a_store_fetches_no_more_than_listing_it(shard, store, monkeypatch):  # noqa: F811
    documents = {f"{key:03}": {"score": key % 10, "exif": "x" * 5000} for key in range(300)}
    root = store.put({"shard.tar": write_tar(shard, members_of(documents, 40_000)).read_bytes()}, "http")
    reads, fetch = [], Stores.fetch
    monkeypatch.setattr(Stores, "fetch", lambda self, some, *rest: (reads.extend(some), fetch(self, some, *rest))[1])
    assert len(names("shard.tar", roots=Roots([root]), checksums=False)) == 300
    unfiltered = len(reads)
    assert len(names("shard.tar", roots=Roots([root]), checksums=False, filters=GOOD)) == 120
    assert len(reads) - unfiltered <= unfiltered + 1
