"""DALI's serialized pipelines, registered with a real service."""

import pytest

import feedline
from feedline._graph.dali import wire
from tests.client.graph.serialized import ENTRIES, FOLDER, arrays, assert_as_recorded, each, stored
from tests.harness.rest import http_for
from tests.harness.service import Service, feedline_says

pytestmark = pytest.mark.slow

SELF_CONTAINED = [entry for entry in ENTRIES if not entry["iterations"][0]["inputs"]]


@pytest.fixture(scope="module")
def service():
    with Service(FOLDER) as running:
        running.add_worker()
        yield running


def put(service, name, data):
    with http_for(service) as http:
        return http.put(f"/v1/pipelines/{name}", content=data, headers={"content-type": "application/octet-stream"})


@each(SELF_CONTAINED)
def test_an_uploaded_pipeline_gives_dalis_batches(service, entry):
    response = put(service, entry["file"], stored(entry["file"]))
    assert response.status_code == 201, response.text
    layouts = [output["layout"] for output in entry["iterations"][0]["outputs"]]
    assert [output["layout"] for output in response.json()["outputs"]] == layouts
    with service.client.loader(entry["file"]) as loader:
        for iteration, batch in zip(entry["iterations"], loader, strict=False):
            for got, want in zip(batch, iteration["outputs"], strict=True):
                assert_as_recorded(got, want)


@each([entry for entry in ENTRIES if entry not in SELF_CONTAINED])
def test_an_uploaded_pipeline_gives_dalis_results_for_a_callers_samples(service, entry):
    response = put(service, entry["file"], stored(entry["file"]))
    assert response.status_code == 201, response.text
    with service.client.runner(entry["file"], ragged=True) as runner:
        for iteration in entry["iterations"]:
            batch = runner({name: arrays(given["samples"]) for name, given in iteration["inputs"].items()})
            for got, want in zip(batch, iteration["outputs"], strict=True):
                assert len(got) == entry["batch_size"]
                assert_as_recorded(got, want)


def test_every_way_to_register_gives_one_version(service):
    data = stored("resnet50_train.pb")
    version = service.client.register("ways", data)["version"]
    assert service.client.register("ways", feedline.Pipeline.deserialize(data))["version"] == version
    assert put(service, "ways", data).json()["version"] == version
    assert version in feedline_says("register", "ways", FOLDER / "resnet50_train.pb", FEEDLINE_CONTROL=service.url)


def test_refusals_keep_the_version_before(service):
    data = stored("read_decode.pb")
    version = put(service, "kept", data).json()["version"]
    message = wire.parse(data)
    message.op[1].name, message.op[2].name = b"DumpImage", b"OpticalFlow"
    for body, status, words in [
        (message.SerializeToString(), 422, ["fn.dump_image", "fn.optical_flow"]),
        (data[:-40], 422, ["cut short or damaged"]),
        (b"\x89PNG" + data, 422, ["Nor is it what DALI's serialize() gives"]),
        (data + bytes(16 << 20), 413, ["16 MiB", "Pipeline.deserialize"]),
    ]:
        response = put(service, "kept", body)
        assert response.status_code == status and all(word in response.json()["detail"] for word in words)
    with pytest.raises(feedline.ArgumentError, match=r"(?s)fn\.dump_image.*fn\.optical_flow"):
        service.client.register("kept", message.SerializeToString())
    assert service.client.describe("kept")["version"] == version


@pytest.mark.frameworks
@pytest.mark.parametrize("remote", [False, True])
def test_tensorflow_takes_dalis_bytes(service, monkeypatch, remote):
    from feedline.plugin.tf import FeedlineDataset

    monkeypatch.chdir(FOLDER)
    (entry,) = (entry for entry in ENTRIES if entry["file"] == "read_decode.pb")
    batch = next(iter(FeedlineDataset(stored(entry["file"]), service=service.url if remote else None)))
    for got, want in zip(batch, entry["iterations"][0]["outputs"], strict=True):
        assert_as_recorded(got.numpy(), want)
