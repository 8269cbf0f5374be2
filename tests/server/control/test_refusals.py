"""A registration that leaves no version leaves its refusal."""

import pytest

import feedline
from feedline_server.control.db.database import Database
from feedline_server.control.refusals import Refusals
from tests.harness.rest import GRAPH, changed, http_for
from tests.harness.service import Service


def refusals_of(http, name):
    return [(each["error"], each["detail"]) for each in http.get("/v1/refusals").json() if each["name"] == name]


def test_the_last_refusal_lasts_until_a_success_or_a_delete(service):
    with http_for(service) as http:
        for graph in (changed(2, op="resise"), changed(0, args={"file_root": "missing"})):
            answer = http.put("/v1/pipelines/refused", json=graph).json()
            assert refusals_of(http, "refused") == [(answer["error"], answer["detail"])]
        assert http.put("/v1/pipelines/refused", json=GRAPH).status_code == 201
        assert not refusals_of(http, "refused")
        for _ in ("with a version", "without one"):
            assert http.put("/v1/pipelines/refused", content="{").status_code == 422
            assert refusals_of(http, "refused")
            service.client.delete("refused")
            assert not refusals_of(http, "refused")
        assert http.delete("/v1/pipelines/refused").status_code == 404


def test_code_that_the_service_does_not_take_leaves_a_refusal(service):
    pipeline = feedline.pipeline_def(batch_size=1)(lambda: feedline.fn.readers.dataset(dataset=range(3)))()
    with pytest.raises(feedline.ArgumentError, match="without a token") as raised:
        service.client.register("coded", pipeline)
    with http_for(service) as http:
        assert refusals_of(http, "coded") == [("ArgumentError", str(raised.value))]
    service.client.delete("coded")


@pytest.mark.slow
def test_a_reader_sees_refusals_and_leaves_none(data_root):
    writer, reader = "w" * 32, "r" * 32
    tokens = {"FEEDLINE_TOKEN": writer, "FEEDLINE_READ_TOKEN": reader}
    with Service(data_root, env=tokens) as service, http_for(service) as http:
        for name, token in {"stranger": "wrong", "reader": reader, "writer": writer}.items():
            http.put(f"/v1/pipelines/{name}", content="{", headers={"authorization": f"Bearer {token}"})
        assert http.get("/v1/refusals").status_code == 401
        found = http.get("/v1/refusals", headers={"authorization": f"Bearer {reader}"}).json()
        assert [each["name"] for each in found] == ["writer"]


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_refusals_are_bounded_and_shared(store, tmp_path, request):
    url = request.getfixturevalue("postgres").new_database("LATIN1") if store == "postgres" else None
    one, other = Database(tmp_path, url), Database(tmp_path, url)
    for number in range(102):
        Refusals(one).record(f"n{number}", feedline.DataError("猫\0" * 5000 + "Do this."))
    found = Refusals(other).latest()
    assert [each["name"] for each in found] == [f"n{number}" for number in range(101, 1, -1)]
    assert len(found[0]["detail"]) == 2000 and found[0]["detail"].endswith("猫\0Do this.")
    assert not Refusals(other).clear("猫\0")
    one.close()
    other.close()
