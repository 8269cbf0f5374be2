"""What a worker reads and what it does not, as a client finds it."""

import os
import shutil

import pytest

import feedline
from tests.harness.service import Service
from tests.server.ops.readers.files import listing_of, reader, write

pytestmark = pytest.mark.slow

OUTSIDE = "outside the worker's data roots"


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """`root` and `store` are data roots, the second named through a link. `root-private` is not one."""
    disk = write(tmp_path_factory.mktemp("disk"), "root/in/a.jpg", "store/set/cat/a.jpg", "root-private/cat/key.jpg")
    (disk / "root-private/list.txt").write_text("../root/in/a.jpg 0")
    (disk / "mount").symlink_to("store")
    for kind, target, leaf in (("shut", disk / "root-private", "key.jpg"), ("open", disk / "mount/set", "a.jpg")):
        for link, inside in (("set", ""), ("by_class/cat", "cat"), ("by_file/cat/a.jpg", f"cat/{leaf}")):
            (path := disk / "root" / kind / link).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(os.path.relpath(target / inside, path.parent))
    return disk


@pytest.fixture(scope="module")
def client(disk):
    with Service(disk / "root") as service:
        service.add_worker("cpu", "--data-root", disk / "mount")
        yield service.client


def read(client, name, **options):
    with client.loader(name, ragged=True, **options) as loader:
        return [row.tobytes() for batch in loader for row in batch[0]]


def readers_of(disk, options):
    """With `entry`, for a list that holds it. {} is the folder above the roots."""
    options = {key: value.format(disk) for key, value in options.items()}
    if entry := options.pop("entry", None):
        (disk / "root/list.txt").write_text(f"{entry} 0\n")
        return [reader(files=[entry], **options), reader(file_list="list.txt", **options)]
    return [reader(**options)]


@pytest.mark.parametrize(
    "options",
    [
        {"file_root": ".."},
        {"file_root": "../root-private"},
        {"file_root": "../not-there"},
        {"file_root": "{}/root-private"},
        {"file_root": "shut/set"},
        {"file_root": "shut/by_class"},
        {"file_root": "shut/by_file"},
        {"file_list": "../root-private/list.txt"},
        {"file_list": "shut/set/list.txt", "file_root": "."},
        {"entry": "../root-private/cat/key.jpg"},
        {"entry": "../root-private/cat/not-there.jpg"},
        {"entry": r"..\root-private\cat\key.jpg"},
        {"entry": "{}/root-private/cat/key.jpg"},
        {"entry": "{}/root-private/cat/key.jpg", "file_root": "in"},
        {"entry": "shut/set/cat/key.jpg"},
        {"entry": "shut/by_file/cat/a.jpg"},
        {"entry": "open/set/../../root-private/cat/key.jpg"},  # inside as written, but .. starts from the target
    ],
    ids=str,
)
def test_no_way_leads_outside(client, disk, options):
    for pipeline in readers_of(disk, options):
        with pytest.raises(feedline.DataError, match=f"{OUTSIDE}.*--data-root"):
            client.register("outside", pipeline)


@pytest.mark.parametrize(
    "options",
    [
        {"file_root": "open/set"},
        {"file_root": "open/by_class"},
        {"file_root": "open/by_file"},
        {"file_root": "{}/mount/set"},
        {"entry": "open/by_file/cat/a.jpg"},
        {"entry": "../store/set/cat/a.jpg"},
    ],
    ids=str,
)
def test_a_link_works_once_its_target_is_a_root_too(client, disk, options):
    for pipeline in readers_of(disk, options):
        client.register("linked", pipeline, refresh=True)
        assert read(client, "linked") == [b"store/set/cat/a.jpg"]


def test_a_refusal_names_a_links_target_only_if_the_link_is_in_a_root(disk):
    with pytest.raises(feedline.DataError, match=f"root/open/set is a link to {disk}/store/set. To read it"):
        listing_of(disk / "root", files=["open/set/cat/a.jpg"])
    with pytest.raises(feedline.DataError, match=OUTSIDE) as caught:
        listing_of(disk / "root", file_root="../mount")
    assert "store" not in str(caught.value)


def test_a_list_cannot_ask_what_exists_outside(disk):
    write(disk, "root/#/a.jpg", "there")
    for name in ("there", "absent"):
        (disk / f"root/to_{name}").symlink_to(disk / name)
        # A comment or a title would be an entry if it named a file.
        (disk / "root/probe.txt").write_text(f"#/../../{name} 1\nto_{name}\nin/a.jpg 0\n")
        assert len(listing_of(disk / "root", file_list="probe.txt")) == 1
        (disk / "root/probe.txt").write_text(f"../{name}\nin/a.jpg 0\n")
        with pytest.raises(feedline.DataError, match="line 1: expected a path and then an integer label"):
            listing_of(disk / "root", file_list="probe.txt")


@pytest.mark.parametrize(
    "name", ["in/a.jpg\0", "in\0/a.jpg", "\ud800.jpg", "a" * 5000], ids=lambda name: ascii(name[:9])
)
@pytest.mark.parametrize("key", ["files", "file_root", "file_list"])
def test_what_cannot_be_a_path_is_the_callers_mistake(client, key, name):
    node = {"op": "readers.file", "args": {key: name}, "outputs": ["bytes", "labels"]}
    with pytest.raises((feedline.DataError, feedline.ArgumentError)):
        client.register("odd", {"batch_size": 1, "outputs": ["bytes"], "nodes": [node]})


def _lead_outside(path):
    path.unlink()
    path.symlink_to(write(path.parents[3] / "root-private", "dog/b.jpg") / "dog/b.jpg")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_bytes(b"short"), "had 9 bytes when it was listed and has 5 now"),
        (lambda path: path.write_bytes(b"much longer"), "has 11 now"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: shutil.rmtree(path.parent), "No such file"),
        (_lead_outside, OUTSIDE),
    ],
    ids=["shorter", "longer", "removed", "folder removed", "linked outside"],
)
def test_a_file_that_changed_since_the_snapshot_is_named(client, disk, tmp_path, change, message):
    folder = write(disk / "root" / tmp_path.name, "cat/a.jpg", "dog/b.jpg")
    client.register("changing", reader(file_root=folder))
    assert read(client, "changing") == [b"cat/a.jpg", b"dog/b.jpg"]
    change(folder / "dog/b.jpg")
    with client.loader("changing") as loader:
        batches = iter(loader)
        assert next(batches).indices.tolist() == [0]
        with pytest.raises(feedline.DataError, match=rf"sample 1 \(dog/b.jpg\): .*{message}"):
            next(batches)
    (folder / "dog/b.jpg").unlink(missing_ok=True)
    write(folder, "dog/b.jpg")
    assert read(client, "changing") == [b"cat/a.jpg", b"dog/b.jpg"]
