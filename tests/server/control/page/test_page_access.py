"""Reaching the web page: with a token, through a proxy, by another name, and while the control plane is away."""

import contextlib
import http.server
import threading

import httpx
import pytest

from tests.harness.locked import GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN
from tests.harness.service import Service
from tests.server.control.page.browser import calls, chromium, expect, refresh, visit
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
    """Serves what `answer(path, headers)` returns, an httpx.Response. Yields its port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            response = answer(self.path, self.headers)
            self.send_response_only(response.status_code)
            for header in response.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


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
        expect(page.locator("#picture img")).to_be_visible()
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
    def forward(path, headers):
        passed = {name: value for name, value in headers.items() if name.lower() != "host"}
        target = (locked if has_token else unlocked).url + path.removeprefix("/tools/feedline")
        return httpx.get(target, headers=passed, trust_env=False, timeout=120)

    with other_site(forward) as port, visit(browser, f"http://proxy.test:{port}/tools/feedline/", "401") as page:
        if has_token:
            type_token(page, READ_TOKEN)
            expect(page.locator("#picture img")).to_be_visible()
        expect(page.locator("#connection")).to_have_text("Live")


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
