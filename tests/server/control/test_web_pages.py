"""Requests as a browser makes them for a page, against a control plane without a token."""

import contextlib

import httpx
import pytest

from feedline_server.control.server import ControlServer
from feedline_server.net.access import Access
from tests.harness.locked import GRAPH, TOKEN
from tests.support import ROOT

PAGE = ROOT / "server/feedline_server/control/page"
FILES = {f"/page/{file.relative_to(PAGE)}": file for file in PAGE.rglob("*.*")}


@contextlib.contextmanager
def control_plane(folder, **settings):
    server = ControlServer(folder, "127.0.0.1", 0, Access(**settings))
    try:
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
            yield http
    finally:
        server.stop()


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("state")) as opened:
        yield opened


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.test"},
        {"origin": "null"},  # a local file, or a sandboxed frame
        {"origin": "http://127.0.0.1:8888"},  # another program on this machine
        {"host": "page.test:8400"},  # its name now resolves to this machine
        {"host": "page.test:8400", "origin": "http://page.test:8400"},
        {"host": "localhost.page.test"},
        {"host": "127.0.0.1.page.test"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},  # which has no Origin
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
    ],
    ids=str,
)
def test_a_page_can_neither_read_nor_change_anything(http, headers):
    for method, path in (
        ("PUT", "/v1/pipelines/planted"),
        ("OPTIONS", "/v1/pipelines/planted"),
        ("GET", "/v1/pipelines"),
        ("DELETE", "/internal/v1/workers/any"),
    ):
        answer = http.request(method, path, json=GRAPH, headers=headers)
        assert (answer.status_code, answer.json()["error"]) == (403, "AccessError")
        assert "access-control-allow-origin" not in answer.headers
    assert http.get("/v1/pipelines/planted").status_code == 404


@pytest.mark.parametrize("host", ["localhost:8400", "LOCALHOST", "127.0.0.1:9000", "[::1]:8400"])
def test_the_services_own_page_works_also_through_a_tunnel(http, host):
    assert http.get("/docs", headers={"host": host}).status_code == 200
    answer = http.put("/v1/pipelines/mine", json=GRAPH, headers={"host": host, "origin": f"http://{host}"})
    assert answer.status_code == 202


def test_insecure_answers_to_any_name_and_still_lets_no_page_write(tmp_path):
    with control_plane(tmp_path, insecure=True) as http:
        named = {"host": "control:8400"}
        assert http.put("/v1/pipelines/mine", json=GRAPH, headers=named).status_code == 202
        assert http.delete("/v1/pipelines/mine", headers=named | {"origin": "http://control:8400"}).status_code == 403


def test_with_a_token_any_name_will_do(tmp_path):
    with control_plane(tmp_path, token=TOKEN) as http:
        page = {"host": "feedline.test", "origin": "https://feedline.test"}
        assert http.get("/v1/pipelines", headers=page).status_code == 401
        assert http.get("/v1/pipelines", headers=page | {"authorization": f"bearer {TOKEN}"}).status_code == 200


def test_a_link_from_another_site_leads_to_the_page_and_the_manual(http):
    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    assert [http.get(path, headers=link).status_code for path in ("/", "/docs")] == [200, 200]


def test_the_pages_files_are_served_as_they_are_under_a_strict_policy(http):
    for path, file in (FILES | {"/": PAGE / "index.html"}).items():
        answer = http.get(path)
        assert answer.content == file.read_bytes()
        policy = dict(rule.split(" ", 1) for rule in answer.headers["content-security-policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == "'self'"
    assert http.head("/").headers["content-type"] == "text/html; charset=utf-8"


def test_the_pages_files_need_no_token_and_nothing_beside_them_is_open(tmp_path):
    with control_plane(tmp_path, token=TOKEN) as http:
        assert {http.get(path).status_code for path in FILES} == {200}
        assert {http.get(f"/page/{path}").status_code for path in ("%2e%2e/metrics", "graph/%2e%2e/main.js")} == {401}


@pytest.mark.parametrize(
    "path", ["missing.js", "graph", "%2e%2e", "%2e%2e/auth.py", "%2e%2e%2fapp.py", "graph/%2e%2e/main.js", "/main.js"]
)
def test_no_other_file_is_served(http, path):
    answer = http.get(f"/page/{path}")
    assert (answer.status_code, answer.json()["error"]) == (404, "NotFoundError")


def test_the_pages_files_ask_for_no_origin_but_for_a_name_of_our_own(http):
    answer = http.get("/page/main.js", headers={"origin": "https://proxy.test"})
    assert answer.status_code == 200 and "access-control-allow-origin" not in answer.headers
    assert http.get("/", headers={"host": "page.test"}).status_code == 403
    assert http.post("/", headers={"origin": "https://page.test"}).status_code == 403
