"""Reaching the web page: with a token, through a proxy, by another name, and while the control plane is away."""

import contextlib
import http.server
import os
import re
import subprocess
import sys
import threading

import httpx
import pytest

from tests.harness.locked import GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN
from tests.harness.service import Service
from tests.server.control.page.browser import calls, chromium, expect, picture, refresh, visit
from tests.support import recipe

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def locked(data_root):
    with Service(data_root, env={"FEEDLINE_TOKEN": TOKEN, "FEEDLINE_READ_TOKEN": READ_TOKEN}, token=TOKEN) as service:
        service.add_worker()
        service.client.register("train", recipe())
        yield service


@pytest.fixture(scope="module")
def unlocked(data_root):
    with Service(data_root, control_arguments=["--insecure"]) as service:
        yield service


@contextlib.contextmanager
def other_site(answer):
    """Serves what `answer(request)` returns, an httpx.Response. Yields its port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            response = answer(self)
            self.send_response_only(response.status_code)
            for header in response.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content)

        do_PUT = do_POST = do_DELETE = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def behind_proxy(service, prefix="/tools/feedline", host="proxy.test"):
    """Yields the service's address behind a proxy that strips `prefix`, and says nothing of that."""

    def forward(request):
        if not request.path.startswith(f"{prefix}/"):
            return httpx.Response(404)
        passed = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        body = request.rfile.read(int(request.headers["content-length"] or 0))
        target = service.url + request.path.removeprefix(prefix)
        return httpx.request(request.command, target, content=body, headers=passed, trust_env=False, timeout=120)

    with other_site(forward) as port:
        yield f"http://{host}:{port}{prefix}"


def type_token(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


@pytest.mark.parametrize("token", [READ_TOKEN, TOKEN])
def test_the_token_is_asked_for_kept_for_the_tab_and_forgotten(browser, locked, token):
    with visit(browser, f"{locked.url}/", failing="401") as page:
        for typed, fault in ((WRONG_TOKEN, "does not accept"), ("jeton-é☃", "only ASCII")):
            type_token(page, typed)
            expect(page.locator("#token-fault")).to_contain_text(fault)
            assert locked.address not in page.content()
        type_token(page, f" {token} ")
        picture(page)
        page.reload()
        expect(page.locator("#workers")).to_contain_text(locked.address)
        assert token not in repr([page.url, page.fetched, page.content(), page.context.storage_state()])

        with page.context.new_page() as other_tab:
            other_tab.goto(locked.url)
            expect(other_tab.get_by_label("Token")).to_be_visible()

        page.get_by_role("button", name="Forget token").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.evaluate("sessionStorage.length") == 0 and locked.address not in page.content()


@pytest.mark.parametrize("has_token", [True, False])
def test_it_works_under_a_proxys_prefix(browser, locked, unlocked, has_token):
    with behind_proxy(locked if has_token else unlocked) as url, visit(browser, f"{url}/", "401") as page:
        if has_token:
            type_token(page, READ_TOKEN)
            picture(page)
            expect(page.locator("#loaders")).to_contain_text(f"FEEDLINE_TOKEN.feedline bench train --control {url}")
        expect(page.locator("#connection")).to_have_text("Live")


def try_out(page, operation, **parameters):
    """Returns the answer's row on /docs."""
    block = page.locator(f".opblock[id*={operation}]")
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Try it out").click()
    for name, value in parameters.items():
        block.get_by_placeholder(name, exact=True).fill(value)
    block.get_by_role("button", name="Execute").click()
    return block.locator(".live-responses-table .response")


def test_the_manual_reads_and_writes_under_a_prefix_without_the_internet(browser, locked):
    with behind_proxy(locked) as url, visit(browser, f"{url}/docs") as page:
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(TOKEN)
        page.keyboard.press("Enter")
        page.locator(".auth-container").get_by_role("button", name="Close").click()
        expect(try_out(page, "list_workers")).to_contain_text(locked.address)
        expect(try_out(page, "register", name="tried")).to_contain_text(re.compile("^20[12]"))
        drawn = try_out(page, "draw_preview", name="train").locator("img")
        expect(drawn).not_to_have_js_property("naturalWidth", 0)
    locked.client.delete("tried")


def test_the_manual_of_a_service_without_a_token_is_a_click_away(browser, unlocked):
    with behind_proxy(unlocked) as url, visit(browser, f"{url}/") as page:
        page.get_by_role("link", name="REST API").click()
        expect(try_out(page, "list_workers")).to_contain_text(re.compile(r"^200.*\[\]"))


def test_the_empty_pages_commands_run_as_they_are(browser, data_root, tmp_path):
    program = tmp_path / "feedline"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m feedline_server "$@"\n')
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FEEDLINE_SECONDS": "0"}

    with (
        Service(data_root) as service,
        behind_proxy(service, "/it's&a;$prefix", "127.0.0.1") as url,
        visit(browser, f"{url}/") as page,
    ):
        worker, register, bench = (
            page.locator(f"#{id} pre").inner_text() for id in ("workers", "no-pipeline", "loaders")
        )
        start = ["sh", "-c", f"exec {worker}"]
        with subprocess.Popen(start, cwd=tmp_path, env=environment | {"FEEDLINE_DEVICE": "cpu"}) as started:
            try:
                for script in (register, bench):
                    subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment, check=True)
                expect(page.locator(".tile img")).to_have_count(16)
            finally:
                started.terminate()


def test_with_insecure_it_works_by_any_name_and_says_what_to_do_first(browser, unlocked):
    with visit(browser, f"http://control.test:{unlocked.port}/") as page:
        for section, command in (("loaders", "bench"), ("no-pipeline", "register"), ("workers", "worker")):
            expect(page.locator(f"#{section} .empty")).to_contain_text(f"feedline {command}")


def test_another_site_can_link_to_it_and_not_embed_it(browser, unlocked):
    url = unlocked.url
    markup = f'<a href="{url}/">open</a><img src="{url}/v1/pipelines/any/preview.png"><iframe src="{url}/"></iframe>'
    with other_site(lambda *_: httpx.Response(200, html=markup)) as port, browser.new_page() as page:
        # The browser hides a refusal's status from such a page, and from Playwright's own events.
        network, statuses = page.context.new_cdp_session(page), []
        network.on("Network.responseReceivedExtraInfo", lambda event: statuses.append(event["statusCode"]))
        network.send("Network.enable")
        page.goto(f"http://127.0.0.1:{port}/")
        assert 403 in statuses and 404 not in statuses
        assert page.frames[1].url.startswith("chrome-error:")
        page.get_by_role("link").click()
        expect(page.locator("#connection")).to_have_text("Live")


def test_an_outage_is_said_and_outlasted(browser, data_root):
    with Service(data_root) as service, visit(browser, f"{service.url}/", failing="net::ERR_") as page:
        httpx.put(f"{service.url}/v1/pipelines/early", json=GRAPH, trust_env=False, timeout=60)
        expect(page.locator("#facts")).to_contain_text("Pending: no worker is up")
        service.control.kill()
        expect(page.locator("#trouble")).to_contain_text("The control plane does not answer. What you see is from")
        expect(page.locator("#connection")).to_have_text("Away")
        expect(page.locator("#pipeline-name")).to_have_text("early")
        service.start_control(service.port)
        expect(page.locator("#connection")).to_have_text("Live")
        expect(page.locator("#trouble")).to_be_empty()


def test_the_samples_come_back_by_themselves(browser, data_root):
    with Service(data_root) as service:
        service.add_worker()
        service.client.register("train", recipe())
        with visit(browser, f"{service.url}/", failing="net::ERR_|503") as page:
            first, note = picture(page), page.locator("#samples-note")
            service.control.kill()
            page.get_by_role("button", name="Later samples").click()
            expect(note).to_contain_text("The control plane does not answer. The page keeps trying.")
            service.start_control(service.port)
            assert picture(page) != first
            expect(note).to_be_empty()

            service.worker.process.terminate()
            expect(page.locator("#workers")).to_contain_text("No worker is up")
            page.get_by_role("button", name="Earlier samples").click()
            expect(note).to_contain_text("no worker is up")
            service.add_worker()
            assert picture(page) == first


def test_a_hidden_tab_asks_for_nothing(browser, unlocked):
    # A headless browser hides no tab, so the page is told that it is. Another tab's refreshes are the clock.
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with visit(browser, f"{unlocked.url}/") as page, visit(browser, f"{unlocked.url}/") as clock:
        expect(page.locator("#connection")).to_have_text("Live")
        page.evaluate(hide, True)
        before = len(calls(page, "/workers"))
        refresh(clock)
        refresh(clock)
        assert len(calls(page, "/workers")) == before
        with page.expect_request("**/v1/workers"):
            page.evaluate(hide, False)
