"""Headless Chromium, with tabs that record what they fetch and what goes wrong in them."""

import base64
import contextlib
import re
from urllib.parse import urljoin, urlsplit

from tests.deploy.tools import tool

# Names under .test lead to this machine, and no other name leads anywhere.
_FLAGS = [
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]
# Only stops a broken test from hanging. A worker may have to compile first.
_PATIENCE_MS = 120_000


def _playwright():
    # Imported late, so that the other tests can be collected without the extra `deploy`.
    from playwright import sync_api

    return sync_api


def expect(subject):
    return _playwright().expect(subject)


@contextlib.contextmanager
def chromium():
    _playwright().expect.set_options(timeout=_PATIENCE_MS)
    with _playwright().sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=_FLAGS)


@contextlib.contextmanager
def visit(browser, url, failing=None, **settings):
    """A tab on `url`. At the end it has logged no error and asked for nothing outside that URL's folder.

    Chromium logs each call that fails, whatever the page makes of it. `failing` matches those that the test provokes.
    """
    with browser.new_context(**{"viewport": {"width": 1360, "height": 1000}} | settings) as context:
        context.set_default_timeout(_PATIENCE_MS)
        page, faults = context.new_page(), []
        page.fetched = []
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(url)
        yield page
        provoked = re.compile(f"Failed to load resource: .*({failing})")
        assert [fault for fault in faults if not (failing and provoked.match(fault))] == []
        own = urljoin(url, ".")
        assert [each for each in page.fetched if not each.startswith((own, "data:", "blob:"))] == []


def picture(page):
    """Waits for the tiles, and returns the PNG file that the page offers."""
    expect(page.locator("#samples")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".tile").first).to_be_visible()
    return base64.b64decode(page.locator("#save").get_attribute("href").removeprefix("data:image/png;base64,"))


def calls(page, ending):
    return [url for url in page.fetched if urlsplit(url).path.endswith(ending)]


def refresh(page):
    """Wait until the page has read everything anew by itself, and shown it: the refresh after that has begun."""
    for _ in range(2):
        with page.expect_request("**/v1/workers"):
            pass
