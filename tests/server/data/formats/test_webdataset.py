import bz2
import gzip
import hashlib
import json
import lzma
import os
import random
import subprocess
import tarfile
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.data.storage.roots import Roots
from tests.server.data.formats.shard_files import listed, pipeline_of, samples_of, write_tar
from tests.support import DATA

FIELD = DATA / "field-inputs"
CASES = [case for case in json.loads((FIELD / "expected.json").read_bytes())["cases"] if case["kind"] == "webdataset"]
BOTH = ["jpg", "cls"]


def content(name, size):
    return random.Random(name).randbytes(size)


def pairs(keys, size=700):
    return {f"{key}.{ext}": content(f"{key}.{ext}", n) for key in keys for ext, n in (("jpg", size), ("cls", 2))}


def read(paths, ext=BOTH, **options):
    """Each sample's key and bytes."""
    results = fn.readers.webdataset(paths=paths, ext=ext, **options)
    reader = listed(results)
    return [(reader.sample_name(i), *(one.tobytes() for one in row)) for i, row in enumerate(samples_of(results))]


def expected(members, keys, ext=BOTH):
    return [(key, *(members.get(f"{key}.{one}", b"") for one in ext)) for key in keys]


def listing_of(paths, ext=BOTH, **options):
    return listed(fn.readers.webdataset(paths=paths, ext=ext, **options)).listing


def gnu_tar(folder, members, *options):
    for name, data in members.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(data)
    subprocess.run(["tar", "-cf", folder / "gnu.tar", "-C", folder / "in", *options, "."], check=True)
    return folder / "gnu.tar"


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "shard.tar"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_tars_as_people_keep_them(case):
    options = {"missing_component_behavior": case.get("missing_component_behavior", "")}
    if case["expect"] == "error":
        with pytest.raises(feedline.DataError, match=case["error_names"]):
            read(FIELD / case["path"], case["ext"], **options)
        return
    got = [
        {
            "key": key,
            "sha256": {
                ext: hashlib.sha256(data).hexdigest() if data else None
                for ext, data in zip(case["ext"], parts, strict=True)
            },
        }
        for key, *parts in read(FIELD / case["path"], case["ext"], **options)
    ]
    assert got == case["samples"]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_formats_of_tarfile(shard, format):
    keys = ["n" * 96, "v1.2/" + "f" * 120 + "/" + "n" * 90, "été/猫 1", "../up", "/from/root"]
    keys += ["x" * 5000] * (format != tarfile.USTAR_FORMAT)
    assert read(write_tar(shard, pairs(keys), format)) == expected(pairs(keys), keys)


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "posix", "ustar", "v7"])
@pytest.mark.slow
def test_the_formats_of_gnu_tar(tmp_path, format):
    keys = ["a.b/0", "a.b/1", *["f" * 80 + "/" + "n" * 80] * (format != "v7")]
    extras = {"gnu": ["--label=a.jpg"], "posix": ["--pax-option=comment=everywhere"]}.get(format, [])
    assert sorted(read(gnu_tar(tmp_path, pairs(keys), f"--format={format}", *extras))) == expected(pairs(keys), keys)


@pytest.mark.slow
def test_an_incremental_archive_has_times_where_others_have_a_prefix(tmp_path):
    path = gnu_tar(tmp_path, pairs("ab"), "--format=gnu", "--incremental")
    assert sorted(read(path)) == expected(pairs("ab"), "ab")


@pytest.mark.slow
def test_what_the_webdataset_library_writes(tmp_path):
    import webdataset

    sizes = [0, 1, 8, 9, 64, 65, 511, 512, 513, 4096, 20_000, 1_200_000] * 3
    written = [
        {"__key__": f"s{n:03}", "bin": content(n, size), "cls": n, "seg.txt": "é" * n, "json": {"n": n}}
        for n, size in enumerate(sizes)
    ]
    with webdataset.ShardWriter(str(tmp_path / "t-%03d.tar"), maxcount=10, verbose=0) as writer:
        for sample in written[:30]:
            writer.write(sample)
    with webdataset.TarWriter(str(tmp_path / "t-003.tar")) as writer:
        for sample in written[30:]:
            writer.write(sample)
    assert read(tmp_path / "t-{000..003}.tar", ["seg.txt", "bin", "cls", "json"], numbers="cls") == [
        (one["__key__"], one["seg.txt"].encode(), one["bin"], np.int32(n).tobytes(), json.dumps(one["json"]).encode())
        for n, one in enumerate(written)
    ]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.slow
def test_a_member_beyond_eight_gigabytes(shard, format):
    huge = tarfile.TarInfo("a.mp4")
    huge.size = 9 << 30
    rest = write_tar(shard, pairs("ab")).read_bytes()
    with shard.open("wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)
        file.write(rest)
    assert read(shard) == expected(pairs("ab"), "ab")


def test_what_is_never_a_sample(shard):
    hidden = pairs(["._a", ".ipynb_checkpoints/a", "x/.git/a", "__MACOSX/a", "x/"]) | {"README": b"1", "b.": b"1"}
    others = {"d.jpg": (tarfile.DIRTYPE, ""), "e.jpg/": b"", "p.jpg": (tarfile.FIFOTYPE, "")}
    members = {"././a.jpg": b"12"} | hidden | others | {"./a.cls": b"3"}
    assert read(write_tar(shard, members)) == [("a", b"12", b"3")]


def test_extensions(shard):
    write_tar(shard, {"a.png": b"1", "a.seg.png": b"2", "a.jpg": b"3", "b.JPG": b"4", "b.seg.png": b"5"})
    assert read(shard, ["jpg;png", "seg.png", "jpg"]) == [("a", b"1", b"2", b"3"), ("b", b"", b"5", b"")]
    assert read(shard, "jPg", case_sensitive_extensions=False) == [("a", b"3"), ("b", b"4")]
    assert (
        "several members match 'jpg;png', and only the first is read: a in" in listing_of(shard, "jpg;png").warnings[0]
    )


@pytest.mark.parametrize("behavior", ["", "empty", "skip", "error"])
@pytest.mark.parametrize("ext", ["png", "JPG"])
def test_an_extension_that_matches_nothing_is_refused_with_those_that_are_there(shard, behavior, ext):
    write_tar(shard, pairs("ab") | {"a.seg.png": b"", "._a.png": b""})
    with pytest.raises(feedline.DataError, match=rf"shard\.tar.* '{ext}'.*there are: jpg, cls, seg\.png\."):
        read(shard, [ext, "cls"], missing_component_behavior=behavior)


def test_missing_components(shard):
    members = pairs(["a", "long", "c"]) | {"d.txt": b"1"}
    del members["long.cls"]
    write_tar(shard, members)
    assert read(shard) == read(shard, missing_component_behavior="empty") == expected(members, ["a", "long", "c", "d"])
    assert listing_of(shard).warnings[1].endswith(f"long in {shard} and 1 more")
    assert listing_of(shard, missing_component_behavior="empty").warnings == []
    assert read(shard, missing_component_behavior="Skip") == expected(members, "ac")
    with pytest.raises(feedline.DataError, match=r"shard\.tar: the sample d has no member with the extension 'jpg'"):
        read(shard, missing_component_behavior="error")
    with pytest.raises(feedline.DataError, match="all were skipped"):
        read(shard, ["jpg", "txt"], missing_component_behavior="skip")


def test_members_in_any_order_are_grouped_and_nothing_between_them_is_read(shard):
    keys, ext = [f"{n:02}" for n in range(40)], ["jpg", "cls", "seg.png"]
    members = pairs(keys, 30_000) | {f"{key}.seg.png": content(key, 900) for key in keys}
    write_tar(shard, random.Random(0).sample(list(members.items()), len(members)))
    assert sorted(read(shard, ext)) == expected(members, keys, ext)
    assert listing_of(shard, ext).sizes.max() < 100_000


@pytest.mark.slow
def test_many_members_in_any_order(shard):
    members = {f"{n}.{ext}": f"{n}{ext}".encode() * 2 for ext in BOTH for n in range(4500)}
    headers = []
    for name, data in members.items():
        (info := tarfile.TarInfo(name)).size = len(data)
        headers += [info.tobuf(tarfile.USTAR_FORMAT), data.ljust(512, b"\0")]
    shard.write_bytes(b"".join(headers * 2) + bytes(1024))
    assert read(shard) == expected(members, map(str, range(4500))) * 2


def test_an_image_beside_a_label_is_read_into_its_output(shard):
    listing = listing_of(write_tar(shard, pairs("ab")))
    assert (listing.sizes.tolist(), sorted(listing.columns)) == ([700, 700], ["1.offsets", "1.sizes"])


@pytest.mark.parametrize("format", ["gnu", "posix"])
@pytest.mark.slow
def test_links_give_their_targets(tmp_path, format):
    long = "l" * 120
    members = pairs(["a", long]) | {"store/blob": content("blob", 5000)}
    gnu_tar(tmp_path, members)
    for ext in BOTH:
        os.link(tmp_path / f"in/{long}.{ext}", tmp_path / f"in/m.{ext}")
        os.symlink(f"../m.{ext}", tmp_path / f"in/store/s.{ext}")
    os.symlink("store/blob", tmp_path / "in/b.jpg")
    os.symlink("store/s.cls", tmp_path / "in/b.cls")
    os.symlink("/nowhere", tmp_path / "in/b.unwanted")
    on_disk = {str(path.relative_to(tmp_path / "in")): path.read_bytes() for path in tmp_path.glob("in/**/*.???")}
    path = gnu_tar(tmp_path, {}, f"--format={format}", "--sort=name")
    assert read(path) == expected(on_disk, ["a", "b", long, "m", "store/s"])


@pytest.mark.parametrize("target", ["/data/1.jpg", "b.jpg"])
def test_a_link_that_leads_nowhere_is_refused(shard, target):
    write_tar(shard, pairs("a") | {"b.jpg": (tarfile.SYMTYPE, target)})
    with pytest.raises(feedline.DataError, match=rf"shard\.tar: b\.jpg is a link to {target}.*--dereference"):
        read(shard)


@pytest.mark.parametrize("options", ["--format=gnu", *(f"-Hposix --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))])
@pytest.mark.slow
def test_a_sparse_member_is_refused_only_if_it_is_wanted(tmp_path, options):
    gnu_tar(tmp_path, pairs("ab"))
    with (tmp_path / "in/a.bin").open("wb") as file:
        for island in range(40):
            file.seek(island << 16)
            file.write(b"x")
    path = gnu_tar(tmp_path, {}, "--sparse", "--sort=name", *options.split())
    assert read(path) == expected(pairs("ab"), "ab")
    with pytest.raises(feedline.DataError, match=r"a\.bin is stored as a sparse file"):
        read(path, "bin")


def test_joined_archives_and_repeated_keys(tmp_path, shard):
    one, other = pairs("ab"), pairs("ab", 900)
    paths = [
        write_tar(tmp_path / "0.tar", one),
        write_tar(tmp_path / "1.tar", {}),
        write_tar(tmp_path / "2.tar", other),
    ]
    shard.write_bytes(b"".join(path.read_bytes() for path in paths))
    assert read(paths) == read(shard) == expected(one, "ab") + expected(other, "ab")
    assert listing_of(paths).warnings == []
    assert "a key comes again" in listing_of(shard).warnings[0]


def test_a_member_that_was_appended_to_replace_another_is_refused(shard):
    write_tar(shard, [*pairs("ab").items(), ("a.cls", b"9")])
    with pytest.raises(feedline.DataError, match="only some members of a come twice"):
        read(shard)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (gzip.compress, "compressed with gzip"),
        (bz2.compress, "compressed with bzip2"),
        (lzma.compress, "compressed with xz"),
        (lambda data: b"<html>Not found</html>" * 50, "not a tar file"),
        (lambda data: b"", "it is empty"),
        (lambda data: data[:600], "cut short: the member at byte 0"),
        (lambda data: data[:1536], "cut short or its writer was not closed"),
        (lambda data: data[:1700], "cut short"),
        (lambda data: data[:1540] + b"?" + data[1541:], "header at byte 1,536 is damaged"),
        (lambda data: data[:2560] + bytes(512) + data[3072:], "header at byte 3,072 is damaged"),
    ],
)
def test_a_bad_shard_is_named(shard, spoil, message):
    shard.write_bytes(spoil(write_tar(shard, pairs("ab")).read_bytes()))
    with pytest.raises(feedline.DataError, match=rf"shard\.tar: .*{message}"):
        read(shard)


def test_a_shard_that_changes_is_named_with_the_key(shard):
    pipeline = pipeline_of(fn.readers.webdataset(paths=write_tar(shard, pairs("ab")), ext=BOTH))
    pipeline.build()
    write_tar(shard, pairs("abcdefgh"))
    with pytest.raises(feedline.DataError, match=r"\([ab] in .*shard\.tar\).*Register the pipeline again"):
        for _ in range(20):
            pipeline.run()


def test_labels_as_people_write_them(shard):
    texts = [
        b"7",
        b"7\n",
        b" +7\r\n",
        b"\xef\xbb\xbf7",
        "7\r\n".encode("utf-16"),
        b"7.000000000000000000e+00\n",
        b"007",
    ]
    write_tar(shard, {f"{n}.cls": text for n, text in enumerate([*texts, b"-1"])})
    results = fn.readers.webdataset(paths=shard, ext="cls", numbers="cls")
    labels = pipeline_of(results, 8).run()[0].as_array()
    assert (labels.dtype, labels.tolist()) == (np.int32, [[7]] * 7 + [[-1]])
    assert listed(results).listing.labels.tolist() == [7] * 7 + [-1]


def test_numbers_of_other_types(shard):
    write_tar(shard, {"a.score": b"2.5e-1", "a.id": b"9007199254740993", "a.cls": b"3"})
    options = {"ext": ["score", "id", "cls"], "dtypes": [types.FLOAT, types.INT64, types.UINT8]}
    results = fn.readers.webdataset(paths=shard, numbers=options["ext"], **options)
    got = [(one.dtype.name, one.item()) for one in samples_of(results)[0]]
    assert got == [("float32", 0.25), ("int64", 9007199254740993), ("uint8", 3)]
    assert listed(results).listing.labels.tolist() == [3]


@pytest.mark.parametrize(
    "text", [b"cat", b"", b"1 2", b"1,5", b"1.5", b"1_0", b"3000000000", b"\7\0\0\0", b"1" * 99, None]
)
def test_a_label_that_is_no_number_is_named(shard, text):
    write_tar(shard, {"a.cls": b"1", "b.jpg": b""} | ({} if text is None else {"b.cls": text}))
    with pytest.raises(feedline.DataError, match=r"shard\.tar: the ('cls' of b holds|sample b has no)"):
        read(shard, "cls", numbers="cls")


def test_dtypes_reinterpret_bytes(shard):
    rows = [(np.float32([1.5, 2, 3]), np.int32([7])), (np.float32([]), np.int32([8, 9]))]
    write_tar(shard, {f"{n}.{ext}": row[i].tobytes() for n, row in enumerate(rows) for i, ext in enumerate("fi")})
    results = fn.readers.webdataset(paths=shard, ext=["f", "i"], dtypes=[types.FLOAT, types.INT32])
    assert repr(samples_of(results)) == repr(rows)
    assert listed(results).listing.warnings == []


def test_dtypes_on_a_text_label_point_to_numbers(shard):
    trap = {"dtypes": [types.UINT8, types.INT32]}
    with pytest.raises(feedline.DataError, match=r'has 1 bytes.*numbers=\["cls"\]'):
        listing_of(write_tar(shard, {"a.jpg": b"", "a.cls": b"7"}), **trap)
    assert 'numbers=["cls"]' in listing_of(write_tar(shard, {"a.jpg": b"", "a.cls": b"123\n"}), **trap).warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ext": ".jpg"}, "'.jpg' is not an extension"),
        ({"ext": ";"}, "';' is not an extension"),
        ({"paths": []}, "'paths' is empty"),
        ({"dtypes": types.UINT8}, "'dtypes' has 1 items and 'ext' has 2"),
        ({"numbers": "clss"}, "Did you mean 'cls'"),
        ({"missing_component_behavior": "ignore"}, "must be one of"),
        ({"ext": ";".join(map(str, range(64)))}, "limit of 63"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        listing_of(**({"paths": "x.tar"} | options))


INDEX = "v1.2 2\njpg 512 700 a.jpg cls 2048 2 a.cls\njpg 3072 700 b.jpg cls 4608 2 b.cls\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INDEX.encode(), None),
        (INDEX.replace("\n", "\r\n\r\n").encode("utf-16"), None),
        (b"v1.1 2\njpg 512 700 cls 2048 2\njpg 3072 700 cls 4608 2", None),
        (INDEX.replace("3072", "3584").encode(), "does not list the members"),
        (INDEX[:42].encode(), "does not list the members"),
        (INDEX.encode() + b"jpg 9000 1 c.jpg", "does not list the members"),
        (INDEX.replace("3072", "x").encode(), "shard.idx, line 3"),
        (b"", "expected the version"),
    ],
)
def test_an_index_must_agree_with_its_shard(shard, text, message):
    write_tar(shard, pairs("ab"))
    (index := shard.with_suffix(".idx")).write_bytes(text)
    if message is None:
        assert read(shard, index_paths=index) == expected(pairs("ab"), "ab")
    else:
        with pytest.raises(feedline.DataError, match=message):
            read(shard, index_paths=index)
    with pytest.raises(feedline.DataError, match="names 1 files for 2 shards"):
        read([shard, shard], index_paths=index)


@pytest.mark.parametrize("shards", [1, 3])
def test_an_epoch_is_one_shuffle_of_all_shards(tmp_path, shards):
    for number in range(shards):
        write_tar(
            tmp_path / f"{number}.tar", {f"{n}.cls": b"%d" % n for n in range(120) if n * shards // 120 == number}
        )
    results = fn.readers.webdataset(paths=tmp_path / "*.tar", ext="cls", numbers="cls", random_shuffle=True)
    pipeline = pipeline_of(results, 120)
    first, second = (pipeline.run()[0].as_array().ravel().tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(120)) and first != second
    assert {n // 40 for n in first[:20]} == {0, 1, 2}


@pytest.mark.parametrize("column", [np.array([-1, 2]), np.array([2]), np.array([2.0, 2.0])])
def test_a_snapshot_with_unsound_columns_is_refused(shard, column):
    reader = listed(fn.readers.webdataset(paths=write_tar(shard, pairs("ab")), ext=BOTH))
    with pytest.raises(feedline.StateError, match="does not fit"):
        reader.learn(replace(reader.listing, columns=reader.listing.columns | {"1.sizes": column}))


@pytest.mark.slow
def test_a_listing_is_compact_also_while_it_is_made(shard):
    keys = [f"{n:08}" for n in range(2000)]
    reader = listed(fn.readers.webdataset(paths=[write_tar(shard, pairs(keys, 20))] * 200, ext=BOTH))
    tracemalloc.start()
    try:
        listing = reader.list_samples(Roots(), lambda count: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(listing) == 400_000 and listing.nbytes < 60 * len(listing) and peak < 150 * len(listing)
