"""Previews from a running service, held against what a loader gets."""

import base64
import concurrent.futures
import io
import os
import shutil

import httpx
import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn, pipeline_def
from feedline._core.deadline import Deadline
from feedline.auto_aug import mixing
from feedline_server.control.preview.previewer import Wanted, _select
from feedline_server.control.preview.samples import map_samples
from feedline_server.net.access import Access
from tests.harness.certificates import variables
from tests.harness.locked import GRAPH, READ_TOKEN, TOKEN, Locked
from tests.harness.service import Daemon, Service, contents, eventually, feedline_says
from tests.server.control.preview.tiles import get, rows_of, tiles_of
from tests.support import MEAN, STD, recipe


def refusal(service, name, **query):
    answers = [get(service, name, route, **query) for route in ("preview", "preview.png")]
    assert answers[0].text == answers[1].text
    return f"{answers[0].status_code} {answers[0].json()['error']}: {answers[0].json()['detail']}"


def assert_shows(tiles, rows):
    """For normalised images, which are enlarged by a whole factor."""
    assert [tile["index"] for tile in tiles] == [index for index, *_ in rows]
    for tile, (_, image, *_) in zip(tiles, rows, strict=True):
        zoom = tile["width"] // image.shape[2]
        want = (image.transpose(1, 2, 0) * STD + MEAN).repeat(zoom, 0).repeat(zoom, 1)
        np.testing.assert_allclose(tile["pixels"], want, atol=0.51)


def graph_of(*nodes, batch_size=4):
    pipeline = feedline.Pipeline(batch_size, output_names=[f"out{number}" for number in range(len(nodes))], seed=0)
    pipeline.set_outputs(*nodes)
    return pipeline


def test_the_tiles_are_a_trainers_samples(service, client):
    tiles, rows = tiles_of(service, "train"), rows_of(client, "train")[:16]
    assert_shows(tiles, rows)
    classes, listed = client.describe("train")["classes"], client.samples("train", [row[0] for row in rows])
    assert [tile["label"] for tile in tiles] == [classes[label[0]] for *_, label in rows]
    assert [tile["name"] for tile in tiles] == [sample["name"] for sample in listed]
    assert_shows(
        tiles_of(service, "train", start=5, count=13, epoch=3, seed=0), rows_of(client, "train", 3, seed=0)[5:18]
    )
    assert_shows(tiles_of(service, "train", start=47, count=64), rows_of(client, "train")[47:])


def test_both_routes_the_client_and_the_command_give_the_same_bytes(service, client, tmp_path):
    client.register("redrawn", recipe(size=96, seed=1))
    options = {"version": client.describe("redrawn")["version"], "count": 3, "start": 7, "epoch": 2, "seed": 2**64 - 1}
    client.register("redrawn", recipe(size=96, random_shuffle=False))
    picture, told = get(service, "redrawn", "preview.png", **options), get(service, "redrawn", **options).json()
    flags = [f"--{key}={value}" for key, value in options.items()]
    feedline_says("preview", "redrawn", "-o", tmp_path / "grid.png", *flags, FEEDLINE_CONTROL=service.url)
    assert (picture.headers["content-type"], told["version"]) == ("image/png", options["version"])
    same = {base64.b64decode(told["png"]), client.preview("redrawn", **options), (tmp_path / "grid.png").read_bytes()}
    assert same == {picture.content} != {client.preview("redrawn", **options | {"version": None})}
    client.delete("redrawn")


def test_each_tile_can_come_as_a_picture_of_its_own(service):
    assert "parts" not in tiles_of(service, "train", count=1)[0]
    for tile in tiles_of(service, "train", count=3, parts=True):
        picture = Image.open(io.BytesIO(base64.b64decode(tile["parts"].pop("png"))))
        np.testing.assert_array_equal(picture, tile["pixels"])
        assert tile["parts"] == {"tags": [], "lines": [], "bad": False}


def test_a_preview_takes_nothing_from_a_trainer(client, two_epochs):
    with client.loader("train", zero_copy=False) as loader:
        got = []
        for batch in loader:
            got += contents([batch])
            state = loader.state_dict()
            client.preview("train", start=min(8 * len(got), 52), count=2)  # what the trainer is about to get
            assert loader.state_dict() == state
        assert [got, contents(loader)] == two_epochs


def test_bad_parameters_are_named(service):
    for query, message in (
        ({"count": 0}, "query.count"),
        ({"count": 65}, "less than or equal to 64"),
        ({"start": -1}, "query.start"),
        ({"start": 53}, "below the 53 samples"),
        ({"epoch": 2**63}, "query.epoch"),
        ({"seed": 2**64}, "query.seed"),
    ):
        assert (told := refusal(service, "train", **query)).startswith("422 ArgumentError") and message in told
    assert refusal(service, "trian").startswith("404 NotFoundError")


def test_a_shard_shows_its_own_part(service, client):
    client.register("part", recipe(size=96, shard_id=1, num_shards=3))
    assert_shows(tiles_of(service, "part", epoch=1, start=3), rows_of(client, "part", 1)[3:])
    client.delete("part")


@pytest.mark.slow
def test_mixed_samples_have_a_trainers_partners(service, client):
    @pipeline_def(batch_size=10, seed=3)
    def mixed():
        jpegs, labels = fn.readers.file(file_root="train", random_shuffle=True)
        images = fn.resize(fn.decoders.image(jpegs), size=[64, 64])
        return mixing.mixup(fn.crop_mirror_normalize(images, mean=MEAN, std=STD), labels, alpha=9.0, num_classes=4)

    classes = client.register("mixed", mixed())["classes"]
    rows = rows_of(client, "mixed")[37:]
    assert_shows(tiles := tiles_of(service, "mixed", start=37), rows)
    for tile, (*_, weights) in zip(tiles, rows, strict=True):
        parts = [f"{weights[label]:.2f} {classes[label]}" for label in np.argsort(-weights)[:2]]
        assert tile["label"] == (classes[weights.argmax()] if weights.max() > 0.999 else " + ".join(parts))
    assert sum("+" in tile["label"] for tile in tiles) > 5
    client.delete("mixed")


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A service with a data root that tests fill."""
    with Service(tmp_path_factory.mktemp("odd"), fresh=True) as running:
        running.add_worker()
        yield running


@pytest.mark.slow
def test_ragged_images_with_odd_names_and_a_bad_one(odd, data_root):
    (folder := odd.data_root / "names" / "<b>é").mkdir(parents=True)
    names = ["a café.jpg", os.fsdecode(b"b\xe9.jpg"), "c\n\x1b猫.jpg", "d" * 240 + ".jpg"]
    for name, photo in zip(names, sorted(data_root.glob("train/rocket/*")), strict=False):
        shutil.copy(photo, folder / name)
    (folder / "e.jpg").write_bytes(b"no picture")
    odd.client.register("names", graph_of(fn.decoders.image(fn.readers.file(file_root="names")[0]), batch_size=3))
    *good, bad = tiles_of(odd, "names")
    assert [tile["name"] for tile in good] == [f"<b>é/{name}".replace("\udce9", r"\xe9") for name in names]
    for tile, (_, image) in zip(good, rows_of(odd.client, "names", ragged=True, on_error="skip"), strict=False):
        np.testing.assert_array_equal(tile["pixels"], image)
        assert tile["label"] == "<b>é"
    assert (bad["index"], bad["name"]) == (4, "<b>é/e.jpg") and bad["label"].startswith("bad sample: fn.decoders.image")
    assert len(np.unique(bad["pixels"][:4].reshape(-1, 3), axis=0)) == 1  # a card, and not the stand-in

    for name in names:
        (folder / name).unlink()
    assert refusal(odd, "names").startswith("422 DataError")


@pytest.mark.slow
def test_an_endless_pipeline_without_a_picture(odd):
    odd.client.register("draws", graph_of(fn.random.uniform(shape=[2])))
    tiles = tiles_of(odd, "draws", start=2**61, count=5)
    assert [(tile["index"], tile["name"], tile["label"]) for tile in tiles] == [
        (2**61 + n, None, None) for n in range(5)
    ]
    assert len({tile["pixels"].tobytes() for tile in tiles}) == 5


@pytest.mark.slow
def test_the_control_plane_reads_only_what_it_draws_and_refuses_more(odd):
    def peak():
        with open(f"/proc/{odd.control.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    def grey(side, batch_size):
        return graph_of(fn.full(np.uint8(77), shape=[side, side, 3], layout="HWC"), batch_size=batch_size)

    odd.client.register("many", grey(2000, 40))  # 480 MB
    before = peak()
    assert all((tile["pixels"] == 77).all() for tile in tiles_of(odd, "many", start=30, count=8))
    odd.client.register("large", grey(7000, 1))
    assert refusal(odd, "large").startswith("413 LimitError: with 'out0' of shape [7000, 7000, 3]")
    odd.client.register("long", grey(1, 1 << 20))
    assert refusal(odd, "long").startswith("413 LimitError: a batch of 'long' has 1,048,576 samples")
    assert peak() - before < 100 << 20


@pytest.mark.slow
def test_pipelines_that_have_no_samples_to_show(own_service):
    service, client = own_service, own_service.client
    for name, pipeline in (("ready", recipe()), ("failed", recipe("missing"))):
        httpx.put(f"{service.url}/v1/pipelines/{name}", json=pipeline.to_dict(), trust_env=False)
    assert refusal(service, "ready").startswith("409 StateError: pipeline 'ready' is not ready yet: no worker is up")
    worker = service.add_worker()
    client.register("fed", graph_of(fn.copy(fn.external_source(name="pictures"))))
    eventually(lambda: "pending" not in [each["status"] for each in client.pipelines()])
    assert refusal(service, "failed").endswith(client.describe("failed")["reason"])
    assert refusal(service, "fed").startswith("422 ArgumentError: pipeline 'fed' takes the inputs ['pictures']")
    worker.process.terminate()
    eventually(lambda: not client.workers())
    assert refusal(service, "ready").startswith("503 UnavailableError: no worker is up")


@pytest.mark.slow
def test_a_lost_worker_is_followed_by_another_and_a_silent_one_given_up(own_service):
    service, client = own_service, own_service.client
    workers = {worker.address: worker for worker in (service.add_worker(), service.add_worker())}
    selection = _select(client.register("train", recipe()), Wanted("train", None, 20, 0, 0, None))
    want = [row[0] for row in rows_of(client, "train")[:20]]
    service.wait_until_idle()

    def index_of(sample):
        if sample.index == want[10] and len(workers) == 2:
            eventually(lambda: any(worker["loaders"] for worker in client.workers()))
            assert not client.loaders()
            (serving,) = (worker["address"] for worker in client.workers() if worker["loaders"])
            workers.pop(serving).kill()
        sample.read(0)
        return sample.index

    assert map_samples(index_of, selection, client.workers, Access(), Deadline(200)) == want
    (second,) = workers.values()
    second.freeze()
    with pytest.raises(feedline.UnavailableError, match=r"not ready within 0\.5 s"):
        map_samples(index_of, selection, client.workers, Access(), Deadline(0.5))
    second.kill()


@pytest.mark.slow
def test_a_crowd_of_previews_waits_without_threads(tmp_path):
    """User code holds each preview up, for as long as the test likes."""
    (tmp_path / "gate.py").write_text(
        "import os, time\n"
        "def wait(number):\n"
        f"    while os.path.exists({str(tmp_path / 'shut')!r}):\n"
        "        time.sleep(0.02)\n"
        "    return number\n"
    )
    with Service(tmp_path) as service, concurrent.futures.ThreadPoolExecutor(50) as pool:
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        service.add_worker("cpu", "--allow-package", "gate", env={"PYTHONPATH": path})
        service.client.register("held", graph_of(fn.python_function(fn.random.uniform(), function="gate:wait")))
        (tmp_path / "shut").touch()
        try:
            calls = [pool.submit(get, service, "held", count=1) for _ in range(50)]
            eventually(lambda: sum(call.done() for call in calls) == 16)
            assert all("already waiting" in call.result().text for call in calls if call.done())
            eventually(lambda: [worker["loaders"] for worker in service.client.workers()] == [2])
        finally:
            (tmp_path / "shut").unlink()
        assert sorted(call.result().status_code for call in calls) == [200] * 34 + [503] * 16
        service.wait_until_idle()


@pytest.mark.slow
@pytest.mark.parametrize("mutual", [False, True])
def test_the_workers_of_a_locked_serve(tmp_path, mutual):
    site = Locked(tmp_path)
    settings = site.server | ({"client_ca": site.authority.path} if mutual else {})
    with site.serve(token=TOKEN, read_token=READ_TOKEN, **settings) as daemon:
        site.url = daemon.wait_for(r"serving at (\S+);")[1]
        site.connect().register("files", GRAPH)
        path, env = tmp_path / "grid.png", variables(control=site.url, **site.tls)
        assert "needs a token" in feedline_says("preview", "files", "-o", path, status=1, **env)
        assert not path.exists()
        feedline_says("preview", "files", "-o", path, "--token", READ_TOKEN, **env)
        assert path.read_bytes() == site.connect().preview("files")
        told = feedline_says("preview", "files", "-o", path / "below", "--token", TOKEN, status=1, **env)
        assert "cannot write" in told


@pytest.mark.slow
def test_workers_with_certificates_of_their_own_need_the_authority(tmp_path):
    site = Locked(tmp_path)
    own = site.authority.for_server("worker", "worker.feedline.test")
    settings = {"port": 0, "state_dir": tmp_path, "token": TOKEN, **site.server}
    for trust, worker_tls, message in (
        ({}, own, "is not trusted"),
        ({"ca_cert": site.authority.path}, {}, "nothing was sent"),
        ({"ca_cert": site.authority.path}, own, None),
    ):
        with Daemon("control", env=variables(**settings, **trust)) as control:
            site.url = control.wait_for(r"serving at (\S+);")[1]
            with site.worker(**worker_tls):
                client = site.connect()
                client.register("files", GRAPH)
                eventually(client.workers)
                if message:
                    with pytest.raises(feedline.UnavailableError, match=f"cannot call the worker.*{message}"):
                        client.preview("files")
                else:
                    assert Image.open(io.BytesIO(client.preview("files"))).format == "PNG"
