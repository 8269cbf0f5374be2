"""The web page on a service with a worker and a trainer, where every name that can be is markup."""

import re
import shutil
import socket
import sys

import pytest

from feedline._fetch.bottleneck import ADVICE
from tests.harness.monitoring import add_slow_worker, training
from tests.harness.service import Service, feedline_says
from tests.server.control.page.browser import calls, chromium, expect, picture, refresh, visit
from tests.support import recipe

pytestmark = pytest.mark.deploy

MARKUP = "<img src=x onerror=alert(1)>"
CLASS, FILE, EMPTY, NODE, OUTPUT, SOURCE = (f"{MARKUP}{kind}" for kind in ("c", "f.jpg", "e", "n", "o", "s"))
WORKER_HOST, TRAINER_HOST = f"{MARKUP}w", f"{MARKUP}t"
WORKER = f"import socket; socket.gethostname = lambda: {WORKER_HOST!r}; from feedline_server.cli import main; main()"


def odd_graph(file_root):
    graph = recipe(file_root).to_dict() | {"output_names": [OUTPUT, "labels"]}
    graph["nodes"][0] |= {"name": NODE, "source": SOURCE}
    return graph


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def service(data_root, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    shutil.copytree(data_root / "train", root / "train")
    for name in (CLASS, EMPTY):
        (root / MARKUP / name).mkdir(parents=True)
    shutil.copy(next(root.glob("train/*/*.jpg")), root / MARKUP / CLASS / FILE)
    with Service(root) as running:
        # With no worker up yet, its failure comes after the answer, and so it stays.
        running.client._control.request("PUT", "/v1/pipelines/broken", json=odd_graph(f"{MARKUP}missing"))
        running.add_worker(program=[sys.executable, "-c", WORKER])
        running.client.register("train", recipe())
        with pytest.warns(UserWarning, match="no samples"):
            running.client.register("odd", odd_graph(MARKUP))
        yield running


def fact(page, term):
    return page.locator(f"#facts [data-key={term}] dd")


def test_a_pipeline_and_the_worker_are_described(browser, service):
    with visit(browser, f"{service.url}/") as page:
        entries = page.get_by_role("navigation").get_by_role("link")
        expect(entries).to_have_text(["brokenfailed", "odd1 sample, 1 warning", "train53 samples"])
        entries.last.click()
        expect(page).to_have_title("train · Feedline")
        expect(page.locator("#pipeline-status")).to_have_text("ready")
        for term, text in {"Samples": "53", "Batch": "8", "Seed": "7"}.items():
            expect(fact(page, term)).to_have_text(text)
        expect(fact(page, "Outputs").locator(".tensor")).to_have_text(
            ["images float16 [3, 64, 64] CHW", "labels int32 [1]"]
        )
        fact(page, "Classes").locator("summary").click()
        expect(fact(page, "Classes").get_by_role("listitem")).to_have_text(service.client.describe("train")["classes"])
        (worker,) = service.client.workers()
        memory = re.compile(r"\d+ MiB of [\d.]+ [MG]iB")
        expect(page.locator("#workers td")).to_have_text(
            [
                service.address,
                WORKER_HOST,
                re.compile(f"CPU · {worker['threads']} thread"),
                *[re.compile(r"\d")] * 2,
                memory,
            ]
        )
        page.go_back()
        expect(page.locator("#pipeline-name")).to_have_text("broken")


def test_the_picture_is_the_commands(browser, service, tmp_path):
    def from_command(*flags):
        feedline_says("preview", "train", "-o", tmp_path / "grid.png", "--control", service.url, *flags)
        return (tmp_path / "grid.png").read_bytes()

    with visit(browser, f"{service.url}/#/train") as page:
        first = picture(page)
        assert first == from_command()
        with page.expect_download() as saving:
            page.get_by_role("link", name="Save PNG").click()
        assert (saving.value.suggested_filename, saving.value.path().read_bytes()) == ("train.png", first)

        page.get_by_role("button", name="Later samples").click()
        for label, value in (("Epoch", "3"), ("Seed", "11")):
            page.get_by_label(label).fill(value)
            page.keyboard.press("Enter")
        assert first != picture(page) == from_command("--start", 16, "--epoch", 3, "--seed", 11)


def test_each_tile_says_which_sample_it_is(browser, service):
    with visit(browser, f"{service.url}/#/train") as page:
        with page.expect_response("**/preview?*start=40*") as answer:
            page.get_by_label("From").fill("40")
            page.keyboard.press("Enter")
        tiles = answer.value.json()["tiles"]
        picture(page)
        expect(page.get_by_role("button", name="Later samples")).to_be_disabled()
        expect(page.locator(".tile .name")).to_have_text([tile["name"] for tile in tiles])
        page.locator(".tile").nth(6).hover()
        tile = tiles[6]
        expect(page.locator("#tile > *")).to_have_text([tile["label"], tile["name"], f"sample {tile['index']}"])

        page.locator("#samples .widen").focus()
        for key, place in (("Tab", 0), ("ArrowRight", 1), ("ArrowDown", 5)):
            page.keyboard.press(key)
            expect(page.locator("#tile code")).to_have_text(tiles[place]["name"])
        page.locator(".tile").first.hover()
        expect(page.locator("#tile code")).to_have_text(tiles[5]["name"])
        page.keyboard.press("Tab")
        expect(page.get_by_role("link", name="Save PNG")).to_be_focused()


def test_a_trainer_shows_with_its_rate_and_limit_and_goes(browser, service):
    with visit(browser, f"{service.url}/#/odd") as page:
        row = page.locator(".loader")
        with training(service.client, "train", 0.1, rank=1, world_size=2):
            expect(row.locator(".badge")).to_have_text("Limited by the trainer")
            expect(row).to_contain_text(ADVICE["trainer"])
            expect(row).to_contain_text(re.compile("rank 1 of 2.*batch 8 · shm from 1 worker"))
            # A step of 8 samples takes at least 0.1 s.
            assert 0 < float(row.locator("strong").inner_text()) <= 100
            expect(row.locator(".waits")).to_have_text(re.compile(r"waits \d% of the time"))
            stages = row.locator(".stages > div > :first-child")
            expect(stages).to_have_text(["storage", "host", "cpu", "network", "trainer"])
            expect(row.get_by_role("meter", name="trainer")).to_have_attribute("aria-valuenow", re.compile(r"9\d|100"))
            row.get_by_role("link").click()
            expect(page.locator("#pipeline-name")).to_have_text("train")
        with training(service.client, "train", 0):
            starved = row.filter(has_text="rank 0 of 1").filter(has=page.locator(".badge.warn"))
            expect(starved).to_be_visible()
            limit, advice = starved.locator(".limit > :first-child, .verdict p").all_inner_texts()
            assert limit != "trainer" and advice == ADVICE[limit]
        expect(page.locator("#loaders")).to_contain_text("No trainer is reading")


def test_a_trainer_that_gets_no_batch_shows_as_stalled_until_it_does(browser, data_root, tmp_path):
    hang = tmp_path / "hang"
    with Service(data_root) as own:
        add_slow_worker(own, hang)
        own.client.register("train", recipe())
        with visit(browser, own.url + "/") as page, training(own.client, "train", 0, timeout=200):
            picture(page)
            verdict = page.locator(".loader .badge")
            expect(verdict).to_have_text("Limited by CPU kernels")
            hang.touch()
            try:
                expect(verdict).to_have_text("Stalled")
                expect(page.locator(".loader")).to_contain_text(re.compile("0 samples/s.*No batch has arrived"))
            finally:
                hang.unlink()
            expect(verdict).to_have_text("Limited by CPU kernels")


def test_names_stay_text(browser, service, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: TRAINER_HOST)
    with training(service.client, "train", 0.1), visit(browser, f"{service.url}/#/odd") as page:
        picture(page)
        page.locator(".tile").first.focus()
        page.locator(".box.source").click()
        for selector, texts in {
            "#tile": [CLASS, FILE],
            ".tile": [CLASS, FILE],
            "#facts": [CLASS, EMPTY, OUTPUT],
            "#canvas": [NODE, OUTPUT],
            "#node": [NODE, SOURCE, f'"{MARKUP}"'],
            "#workers": [WORKER_HOST],
            "#loaders": [TRAINER_HOST],
        }.items():
            for text in texts:
                expect(page.locator(selector)).to_contain_text(text)
        page.get_by_role("link", name="broken").click()
        expect(page.locator("#facts .bad")).to_contain_text(re.compile(rf"Error: .*{re.escape(MARKUP)}missing"))
        expect(page.locator("#samples-note")).to_contain_text("This version has failed")
        assert page.locator("main img").count() == 0


def test_the_browser_itself_would_refuse_markup(browser, service):
    with browser.new_page() as page:
        page.goto(service.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("markup => document.body.innerHTML = markup", MARKUP)


def test_a_refresh_disturbs_nothing_and_makes_no_new_picture(browser, service):
    state = """() => [document.activeElement.textContent, String(getSelection()), canvas.scrollTop,
        document.querySelector("details").open, document.querySelector(".box.chosen").ariaLabel,
        Math.round(canvas.getBoundingClientRect().top), location.hash]"""
    with visit(browser, f"{service.url}/#/train", viewport={"width": 1360, "height": 600}) as page:
        picture(page)
        page.get_by_role("button", name="Zoom in").click(click_count=3)
        page.get_by_role("button", name="crop_mirror_normalize").click()
        page.locator("summary").click()
        page.get_by_role("navigation").get_by_role("link", name="train").focus()
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#workers code')), scrollTo(0, 400)")
        before = page.evaluate(state)
        assert before[:2] == ["train53 samples", service.address] and all(before)
        service.client.register("added", recipe())
        expect(page.get_by_role("link", name="added")).to_be_attached()
        service.client.delete("added")
        refresh(page)
        assert page.evaluate(state) == before
        assert len(calls(page, "/preview")) == len(calls(page, "/pipelines/train")) == 1


def test_the_newest_version_is_followed_and_an_older_can_be_pinned(browser, service):
    old = service.client.register("changing", recipe(size=64))["version"]
    with visit(browser, f"{service.url}/#/changing") as page:
        first = picture(page)
        service.client.register("changing", recipe(size=48))
        expect(fact(page, "Outputs")).to_contain_text("[3, 48, 48]")
        assert picture(page) != first
        page.get_by_label("Version").select_option(old)
        expect(fact(page, "Outputs")).to_contain_text("[3, 64, 64]")
        assert (page.url, picture(page)) == (f"{service.url}/#/changing/{old}", first)
        service.client.delete("changing", version=old)
        page.get_by_role("link", name="Show the newest").click()
        expect(fact(page, "Outputs")).to_contain_text("[3, 48, 48]")
        picture(page)
        page.goto(f"{service.url}/#/gone")
        expect(page.locator("#no-pipeline")).to_contain_text("No pipeline is named gone")
    service.client.delete("changing")


def test_a_preview_that_is_refused_says_why_and_can_be_tried_again(browser, service):
    file = service.data_root / MARKUP / CLASS / FILE
    moved = file.rename(service.data_root / "moved")
    with visit(browser, f"{service.url}/#/train", failing="status of [45]") as page:
        picture(page)
        page.get_by_role("link", name="odd").click()
        try:
            expect(page.locator("#samples-note .bad")).to_contain_text(FILE)
            expect(page.locator("#picture img")).to_have_count(0)
        finally:
            moved.rename(file)
        page.get_by_role("button", name="Try again").click()
        assert picture(page)


@pytest.mark.parametrize(("scheme", "width"), [("light", 320), ("dark", 800)])
def test_it_fits_a_narrow_screen_and_follows_the_colour_scheme(browser, service, scheme, width):
    settings = {"viewport": {"width": width, "height": 700}, "color_scheme": scheme}
    with training(service.client, "train", 0.1), visit(browser, f"{service.url}/#/odd", **settings) as page:
        picture(page)
        expect(page.locator(".verdict").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        colours = page.evaluate("['backgroundColor', 'color'].map(key => getComputedStyle(document.body)[key])")
        ground, ink = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert (ground - ink) * (1 if scheme == "light" else -1) > 500
