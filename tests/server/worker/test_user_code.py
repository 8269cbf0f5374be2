"""Functions and operators from allowed packages, on real workers."""

import contextlib
import os
import signal

import numpy as np
import pytest

import feedline
from feedline import fn
from tests import extensions
from tests.harness.service import Daemon, Service, contents, eventually
from tests.support import ROOT

pytestmark = pytest.mark.slow

ALLOWED = ["--allow-package", "tests.extensions", "--allow-package", "acme"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Holds the manual's package, which notes each process that imports it, and 20 files of 1 to 20 bytes."""
    folder = tmp_path_factory.mktemp("site")
    extensions.install_examples(folder)
    note = f"import os\nopen({str(folder)!r} + f'/imported-{{os.getpid()}}', 'w').close()\n"
    (folder / "acme/__init__.py").write_text(note)
    (folder / "files/all").mkdir(parents=True)
    for index in range(20):
        (folder / f"files/all/{index:02}.jpg").write_bytes(bytes(index + 1))
    return folder


def with_package(site):
    return {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture(scope="module")
def allowing(site, data_root):
    with Service(data_root, env=with_package(site)) as running:
        running.add_worker("cpu", "--data-root", site / "files", *ALLOWED)
        yield running


def on_files(site, function, **options):
    pipeline = feedline.Pipeline(4, seed=3)
    results = fn.python_function(fn.readers.file(file_root=site / "files")[0], function=function, **options)
    pipeline.set_outputs(*(results if isinstance(results, list) else [results]))
    return pipeline


@pytest.mark.parametrize("kind", ["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_manuals_pipeline(allowing, site, data_root, monkeypatch, kind):
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(data_root)
    train = extensions.install_examples(site)
    with Service(data_root, env=with_package(site)) if kind != "cpu" else contextlib.nullcontext(allowing) as service:
        if kind != "cpu":
            service.add_worker(kind, env={"FEEDLINE_ALLOW_PACKAGE": "other,acme"})
        described = service.client.register("manual", train())
        assert described["outputs"][0].items() >= {"dtype": "uint8", "shape": [64, 64, None]}.items()
        with service.client.loader("manual", timeout=250) as loader:
            images = np.array(next(iter(loader))[0])
        assert (site / f"imported-{service.worker.process.pid}").exists()
        assert not (site / f"imported-{service.control.process.pid}").exists()
    want = train().run()[0].as_array()
    np.testing.assert_allclose(images, want, atol=0 if kind == "cpu" else 1)


def test_types_are_learnt_once_and_draws_are_those_of_an_in_process_run(allowing, site):
    pipeline = on_files(site, extensions.size_and_draw, num_outputs=2)
    described = allowing.client.register("draws", pipeline)
    assert [(out["dtype"], out["shape"]) for out in described["outputs"]] == [("int32", []), ("float64", [None])]
    assert allowing.client.register("draws", pipeline, refresh=True)["version"] == described["version"]
    with allowing.client.loader("draws", batch_size=2, rank=1, world_size=2) as loader:
        sizes, draws = next(iter(loader))
    assert sizes.tolist() == [3, 4]
    np.testing.assert_array_equal(draws, pipeline.run()[1].as_array()[2:])


def test_a_failing_sample_is_named_or_skipped(allowing, site):
    allowing.client.register("picky", on_files(site, extensions.length_unless, kwargs={"bad": [1, 11]}))
    words = r"sample 0 \(all/00.jpg\): tests.extensions:length_unless raised ValueError at extensions.py:\d+: 1 will"
    with allowing.client.loader("picky") as loader, pytest.raises(feedline.DataError, match=words):
        contents(loader)
    with allowing.client.loader("picky", on_error="skip") as loader:
        kept = [size for batch in loader for size in batch[0][batch.mask].tolist()]
    assert kept == [size for size in range(1, 21) if size not in (1, 11)]
    assert [sample.index for sample in allowing.client.check("picky")] == [0, 10]


@pytest.mark.parametrize(
    ("function", "options", "error", "words"),
    [
        ("json:loads", {}, feedline.ArgumentError, "--allow-package json; .* allows tests.extensions, acme"),
        ("tests.extensions:Repeat", {}, feedline.ArgumentError, "must be a function"),
        ("acme.absent:f", {}, feedline.ArgumentError, r"the worker on \S+ has no module 'acme.absent'"),
        (extensions.length_unless, {"kwargs": {"bad": None}}, feedline.DataError, "sample 0 .* raised TypeError"),
        (extensions.crash_on, {}, feedline.DataError, r"crash_on .* kills a process \(Segmentation fault\)"),
    ],
)
def test_a_registration_fails_and_the_worker_stays(allowing, site, function, options, error, words):
    with pytest.raises(error, match=words):
        allowing.client.register("refused", on_files(site, function, **options))
    assert allowing.worker.process.poll() is None


def test_workers_with_another_list_or_without_the_package(site):
    with Service(site / "files") as service:
        first = service.add_worker("cpu", *ALLOWED, env=with_package(site))
        pipeline = feedline.Pipeline(2)
        data = fn.reshape(fn.readers.file(file_root=".")[0], shape=[-1, 1])
        pipeline.set_outputs(fn.python_function(data, function="acme.functions:cut_out"))
        service.client.register("cut", pipeline)
        for arguments, words in [([], "--allow-package acme; .* allows none"), (ALLOWED, "has no module 'acme'")]:
            first.process.send_signal(signal.SIGINT)
            first.process.wait()
            first = service.add_worker("cpu", *arguments)
            assert [worker["allowed_packages"] for worker in service.client.workers()] == [arguments[1::2]]
            with pytest.raises(feedline.ArgumentError, match=words), service.client.loader("cut") as loader:
                next(iter(loader))


def test_serve_passes_the_list_on_and_a_crash_is_traced_to_its_sample(site, tmp_path):
    options = ["--port", 0, "--data-root", site / "files", "--state-dir", tmp_path, "--socket-dir", tmp_path]
    env = with_package(site) | {"FEEDLINE_ALLOW_PACKAGE": "acme tests.extensions"}
    with Daemon("serve", *options, "--device", "cpu", env=env) as daemon:
        client = feedline.connect(daemon.wait_for(r"serving at (\S+);")[1], timeout=200)
        assert eventually(client.workers)[0]["allowed_packages"] == ["acme", "tests.extensions"]
        client.register("crashes", on_files(site, extensions.crash_on, kwargs={"sizes": [19]}))
        with client.loader("crashes") as loader, pytest.raises(feedline.DataError, match=r"sample 18 .* kills a pro"):
            contents(loader)
        assert "a worker was killed" not in daemon.log
