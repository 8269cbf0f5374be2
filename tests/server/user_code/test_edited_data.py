"""A job reads the files of its Python as they are when it registers, whoever else is reading that version."""

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.harness.service import Service, eventually
from tests.server.user_code.programs import Labels, write_labels

TOKEN = "full-" + "f" * 20


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("root"), env={"FEEDLINE_TOKEN": TOKEN}, token=TOKEN) as running:
        running.add_worker("cpu", "--allow-code", "--processes", 1)
        yield running


def pipeline_of(output):
    pipeline = feedline.Pipeline(4, seed=3)
    pipeline.set_outputs(output)
    return pipeline


def second_label(loader):
    loader.set_epoch(0)
    return int(next(iter(loader))[0][1])


@pytest.mark.parametrize(
    "define",
    [
        lambda path: fn.readers.dataset(Labels(path, keeps=False)),
        lambda path: fn.readers.dataset(Labels(path, keeps=True)),
        lambda path: fn.python_function(function=Labels(path, keeps=True)),
    ],
    ids=["batches", "a data set's state", "a function's state"],
)
def test_a_new_job_gets_nothing_that_an_open_one_has_read(service, tmp_path, define):
    client, path = service.client, write_labels(tmp_path / "labels", 1)
    version = client.register("edited", pipeline_of(define(path)))["version"]
    with client.loader("edited") as first, client.loader("edited") as twin:
        assert second_label(first) == second_label(twin) == 1
        write_labels(path, 77)
        assert client.register("edited", pipeline_of(define(path)))["version"] == version
        with client.loader("edited") as new:
            assert second_label(new) == 77 and new.version == version


def test_nor_does_a_new_runner(service, tmp_path):
    def run(second):
        function = Labels(write_labels(tmp_path / "labels", second), keeps=True)
        service.client.register("run", pipeline_of(fn.python_function(fn.external_source(name="x"), function=function)))
        return int(service.client.run("run", x=np.zeros(1))[0][0])

    assert [run(1), run(77)] == [1, 77]


def test_loaders_that_follow_one_registration_share_and_are_listed_under_its_version(service, tmp_path):
    client, dataset = service.client, Labels(write_labels(tmp_path / "labels", 1), keeps=True)
    (version,) = {client.register("shared", pipeline_of(fn.readers.dataset(dataset)))["version"] for _ in range(2)}
    with client.loader("shared") as first, client.loader("shared") as second:
        assert second_label(first) == 1
        write_labels(tmp_path / "labels", 77)
        assert second_label(second) == 1  # from the same process
        listed = eventually(lambda: [one for one in client.loaders() if one["pipeline"] == "shared"])
        assert {one["version"] for one in listed} == {version}
