"""Each limit that docs/reference/errors.md states: what is within it is taken, and what is past it is named."""

import contextlib
import json
import socket
import struct
from http.client import HTTPConnection

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from feedline_server.control.routes.limits import check_json_extent
from tests.harness.rest import GRAPH, changed, http_for
from tests.support import recipe

MIB = 1 << 20
BODY_LIMITS = [
    ("/v1/pipelines/large", 256),
    ("/internal/v1/workers/large", 1),
    ("/internal/v1/versions/large/failure", 1),
    ("/internal/v1/versions/large/snapshot", 900),
]


def chain(length, op="copy", more_inputs=()):
    nodes = [{"op": op, "inputs": [f"v{i}", *more_inputs], "outputs": [f"v{i + 1}"]} for i in range(length - 1)]
    return {"batch_size": 1, "outputs": [f"v{length - 1}"], "nodes": [{"op": "ones", "outputs": ["v0"]}, *nodes]}


def nested(levels, value=0):
    return [nested(levels - 1, value)] if levels else value


def unfinished_put(service, path, header, chunks=()):
    """The answer to a request whose end never comes, so a server that waited for it would give none."""
    with contextlib.closing(HTTPConnection("127.0.0.1", int(service.port), timeout=120)) as connection:
        connection.putrequest("PUT", path)
        connection.putheader(*header)
        connection.endheaders()
        for chunk in chunks:
            connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        response = connection.getresponse()
        return response.status, json.load(response)["detail"]


@pytest.mark.parametrize(("path", "limit"), BODY_LIMITS)
def test_a_stated_length_is_refused_before_the_body_is_sent(service, path, limit):
    answer = unfinished_put(service, path, ("content-length", limit * MIB + 1))
    assert answer == (413, f"the request is larger than the limit of {limit} MiB.")


@pytest.mark.parametrize(("path", "limit"), BODY_LIMITS[:3])
def test_a_chunked_body_is_refused_at_its_first_byte_too_many(service, path, limit):
    answer = unfinished_put(service, path, ("transfer-encoding", "chunked"), [b" " * MIB] * limit + [b" "])
    assert answer == (413, f"the request is larger than the limit of {limit} MiB.")


@pytest.mark.slow
def test_the_client_may_send_the_largest_body_and_hears_why_not_a_larger(client):
    text = json.dumps(GRAPH).encode()
    assert client.register("padded", text.ljust(256 * MIB))["status"] == "ready"
    with pytest.raises(feedline.LimitError, match="limit of 256 MiB"):
        client.register("padded", text.ljust(300 * MIB))


def test_half_a_body_changes_nothing(service):
    body = json.dumps(GRAPH).encode()
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        head = b"PUT /v1/pipelines/cut HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (len(body) + 1)
        connection.sendall(head + body)
        connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(1)
    with pytest.raises(feedline.NotFoundError):
        service.client.describe("cut")


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (lambda: chain(10_001), 413, "10,001 nodes, and the limit is 10,000"),
        (lambda: chain(12, "cat", [1] * 998), 413, "with its constants the pipeline has more than the limit of 10,000"),
        (lambda: GRAPH | {"outputs": ["images"] * 10_001}, 413, "10,001 outputs, and the limit is 10,000"),
        (lambda: GRAPH | {"seed": nested(32)}, 422, "nested too deeply: the limit is 32 levels"),
        (lambda: GRAPH | {"seed": nested(31)}, 422, "'seed' must be an integer"),
        (lambda: {"nodes": [[]] * 999_998}, 413, "1,000,001 lists, objects and keys, and the limit is 1,000,000"),
        (lambda: b"[%b0]" % (b"0," * 21_000_000), 413, "21,000,001 values, and the limit is 21,000,000"),
        (lambda: GRAPH | {"batch_size": 2**20 + 1}, 422, "'batch_size' must be an integer from 1 to 1048576"),
        (lambda: changed(2, args={"size": [200_000] * 2}), 413, "one sample would take 112 GiB, and the limit is 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_past_a_limit_is_refused(service, make, status, message):
    body = make()
    with http_for(service) as http:
        response = http.put("/v1/pipelines/past", content=body if isinstance(body, bytes) else json.dumps(body))
        assert (response.status_code, http.get("/v1/pipelines/past").status_code) == (status, 404)
    assert message in response.json()["detail"]


@pytest.mark.slow
def test_a_graph_at_the_limits_is_taken(client):
    graph = chain(10_000) | {"batch_size": 2**20, "outputs": [f"v{i}" for i in range(10_000)]}
    assert len(client.register("largest", graph)["outputs"]) == 10_000
    client.delete("largest")


@given(st.lists(st.text('[]{}:,"\\a嬢')), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_text_in_strings_is_not_structure(names, escaped, encoding):
    def body(levels):
        return json.dumps([names, nested(levels - 2, names)], ensure_ascii=escaped).encode(encoding)

    check_json_extent(body(32))
    with pytest.raises(feedline.ArgumentError, match="nested too deeply"):
        check_json_extent(body(33))


def test_an_image_of_too_many_pixels_is_refused_by_its_header(client, data_root):
    jpeg = bytearray(next((data_root / "train" / "rocket").iterdir()).read_bytes())
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 8193, 16384)
    (data_root / "vast").mkdir()
    (data_root / "vast" / "map.jpg").write_bytes(jpeg)
    client.register("vast", recipe("vast"))
    message = r"map\.jpg.*the image is 16384x8193, and the limit is 134,217,728 pixels"
    with client.loader("vast") as loader, pytest.raises(feedline.DataError, match=message):
        next(iter(loader))
