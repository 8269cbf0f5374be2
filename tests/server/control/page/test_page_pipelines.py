"""What the web page makes of pipelines of different kinds: other scripts, boxes, shards, inputs and refused ones."""

import json
import re
import shutil

import pytest

from feedline import Pipeline, fn
from feedline.errors import FeedlineError
from tests.harness.service import Service
from tests.server.control.page.browser import calls, chromium, expect, picture, visit
from tests.server.ops.readers.text.tokenizers_of_tests import word_piece, write_tokenizer
from tests.server.ops.video.videos import write
from tests.support import recipe

pytestmark = pytest.mark.deploy

CLASSES = ["แมวน้ำ", "बिल्ली", "고양이", "猫咪", "<b>é"]
SIZES = [(1366, 650), (800, 600), (360, 640)]


def pipeline_of(*outputs):
    pipeline = Pipeline(8)
    pipeline.set_outputs(*outputs)
    return pipeline


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def service(data_root, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    shutil.copytree(data_root / "train", root / "train")
    photo = sorted(root.glob("train/rocket/*.jpg"))[0]
    for name in CLASSES:
        (root / "scripts" / name).mkdir(parents=True)
        shutil.copy(photo, root / "scripts" / name / f"{name}.jpg")
    (root / "scripts" / "猫咪" / "坏.jpg").write_bytes(b"no picture")
    boxes = [{"id": n, "image_id": 1, "category_id": n, "bbox": [20 * n, 14 * n, 18, 30]} for n in range(len(CLASSES))]
    annotations = {
        "images": [{"id": 1, "file_name": str(photo.relative_to(root)), "width": 100, "height": 100}],
        "annotations": boxes,
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
    }
    (root / "boxes.json").write_text(json.dumps(annotations))
    with Service(root) as running:
        running.add_worker()
        running.client.register("train", recipe())
        yield running


def smallest_letters(texts):
    sizes = "all => all.map(each => parseFloat(getComputedStyle(each).fontSize))"
    return min(texts.evaluate_all(sizes))


def test_class_names_and_reasons_in_any_script_are_the_pages_own_text(browser, service):
    service.client.register("scripts", recipe("scripts", random_shuffle=False))
    with visit(browser, f"{service.url}/#/scripts") as page:
        expect(page.locator(".tile .label")).to_have_text(sorted(CLASSES))
        expect(page.locator(".tile .name").first).to_have_text("<b>é/<b>é.jpg")
        expect(page.locator(".tile .bad")).to_contain_text(re.compile("bad sample.*猫咪/坏.jpg"))
        assert smallest_letters(page.locator(".tile :is(.label, .name, .bad)")) >= 12


def test_each_box_is_named_in_text_at_its_corner(browser, service):
    jpegs, *objects = fn.readers.coco(file_root=".", annotations_file="boxes.json", ratio=True, check_sizes=False)
    service.client.register("boxes", pipeline_of(fn.resize(fn.decoders.image(jpegs), size=[300, 300]), *objects))
    with visit(browser, f"{service.url}/#/boxes") as page:
        tags = page.locator(".tag span")
        expect(tags).to_have_text(CLASSES)
        assert smallest_letters(tags) >= 12
        image, tag = page.locator(".tile img").bounding_box(), tags.nth(2).bounding_box()
        corner = image["x"] + 0.4 * image["width"], image["y"] + 0.28 * image["height"]
        assert (tag["x"], tag["y"] + tag["height"]) == pytest.approx(corner, abs=1.5)


def test_a_clip_is_a_strip_with_each_frames_number_at_its_corner(browser, service):
    write(service.data_root, {"videos/<b>run/a.mp4": "h264.mp4"})
    clips = fn.readers.video(file_root="videos", sequence_length=15, stride=2, enable_frame_num="sequence")
    service.client.register("clips", pipeline_of(*clips))
    with visit(browser, f"{service.url}/#/clips") as page:
        tags = page.locator(".tag span")
        expect(tags).to_have_text([str(number) for number in range(0, 29, 4)])
        expect(page.locator(".tile figcaption > *")).to_have_text(["<b>run", "<b>run/a.mp4", "8 of 15 frames"])
        assert picture(page) == service.client.preview("clips")
        image, tag = page.locator(".tile img").bounding_box(), tags.nth(4).bounding_box()
        corner = image["x"] + image["width"] / 2, image["y"] + image["height"]
        assert (tag["x"], tag["y"] + tag["height"]) == pytest.approx(corner, abs=1.5)


def test_a_mix_names_its_sources_and_each_samples(browser, service):
    sources = [
        fn.readers.file(file_root="train/rocket", name="<b>rockets"),
        fn.readers.file(file_root="scripts/고양이"),
    ]
    jpegs, _ = fn.readers.mix(sources, weights=[3, 1])
    service.client.register("mix", pipeline_of(fn.decoders.image(jpegs)))
    with visit(browser, f"{service.url}/#/mix") as page:
        page.locator(".tile", has_text="고양이.jpg").first.click()
        expect(page.locator("#tile")).to_contain_text("of source 1")
        expect(page.locator(".tensor", has_text="%")).to_have_text(
            [re.compile(r"<b>rockets 75%, from \d+ samples"), "source 1 25%, from 1 sample"]
        )


def test_a_text_stays_text_beside_its_tokens(browser, service):
    (service.data_root / "texts.csv").write_text("caption\n<b>a red photo</b> 猫\n", encoding="utf-8")
    write_tokenizer(service.data_root, word_piece())
    caption = fn.readers.table(path="texts.csv", text_columns="caption")
    service.client.register(
        "text", pipeline_of(caption, *fn.tokenize(caption, tokenizer="tokenizer.json", max_length=77))
    )
    with visit(browser, f"{service.url}/#/text") as page:
        page.locator(".tile").click()
        expect(page.locator(".tile .words")).to_have_text(
            re.compile(r": <b>a red photo</b> 猫(\n.*: int\d+ \[77\]){2}$")
        )


def test_samples_without_a_picture_are_text(browser, service):
    service.client.register("draws", pipeline_of(fn.random.uniform(shape=[2])))
    with visit(browser, f"{service.url}/#/draws") as page:
        expect(page.locator(".tile .words")).to_have_text([re.compile(r": -?\d.*, -?\d")] * 16)


@pytest.mark.parametrize(("width", "height"), SIZES)
def test_the_details_of_a_chosen_tile_or_node_are_in_view_with_it(browser, service, width, height):
    def assert_in_view(chosen, details):
        page.evaluate("new Promise(requestAnimationFrame)")
        item, foot = chosen.bounding_box(), page.locator(details).bounding_box()
        assert 0 <= item["y"] < item["y"] + item["height"] <= foot["y"] + 1 <= height + 2 - foot["height"]

    with visit(browser, f"{service.url}/#/train", viewport={"width": width, "height": height}) as page:
        picture(page)
        for items, details in ((page.locator(".tile"), "#picture-foot"), (page.locator(".box"), "#node")):
            # As low in the window as it can be, which leaves the rest of its panel outside.
            items.first.evaluate("item => item.scrollIntoView({block: 'end'})")
            items.first.focus()
            for _ in range(5):
                assert_in_view(page.locator(":focus"), details)
                page.keyboard.press("ArrowDown")


def test_paging_ends_with_the_shard_in_each_epoch(browser, service):
    # Of 53 samples, this shard has 18 in epoch 0, and 17 in epoch 1.
    service.client.register("part", recipe(shard_id=2, num_shards=3))
    with visit(browser, f"{service.url}/#/part") as page:
        tiles, later = page.locator(".tile"), page.get_by_role("button", name="Later samples")

        def enter(label, value):
            page.get_by_label(label).fill(value)
            page.keyboard.press("Enter")

        expect(tiles).to_have_count(16)
        later.click()
        expect(tiles).to_have_count(2)
        expect(later).to_be_disabled()
        enter("From", "17")
        expect(tiles).to_have_count(1)
        enter("Epoch", "1")
        expect(tiles).to_have_count(16)
        expect(page.get_by_label("From")).to_have_value("1")
        enter("From", "1e3")
        expect(page.get_by_label("From")).to_have_value("1")
        picture(page)
        expect(later).to_be_disabled()


def test_a_pipeline_that_takes_inputs_is_sound_and_says_how_to_call_it(browser, service):
    name = 'it\'s "x"'
    service.client.register("serve", pipeline_of(fn.external_source(name=name) + 1))
    with visit(browser, f"{service.url}/#/serve") as page:
        program, scope = page.locator("#call pre").inner_text(), {}
        expect(page.locator(".box").first).to_be_visible()
        expect(page.locator("#pipeline .bad")).to_have_count(0)
        assert not calls(page, "/preview")
    exec(program.replace("[...]", "[41]"), scope)
    assert scope["outputs"][0].tolist() == [42]


def test_a_refusal_shows_with_or_without_a_version_until_the_name_is_registered(browser, service):
    def refuse():
        with pytest.raises(FeedlineError):
            service.client.register("typo", recipe("<b>trian"))

    with visit(browser, f"{service.url}/#/train") as page:
        entry, reason = page.locator("#pipelines [data-key=typo]"), page.locator(".pipelines .note.bad:visible")
        refuse()
        expect(entry).to_have_text("typorefused")
        entry.click()
        expect(reason).to_contain_text(re.compile("was refused.*Error: .*<b>trian", re.S))
        service.client.register("typo", recipe())
        picture(page)
        expect(entry).to_have_text("typo53 samples")
        expect(reason).to_have_count(0)
        refuse()
        expect(entry).to_have_text("typo53 samplesupdate refused")
        expect(reason).to_contain_text("<b>trian")
        expect(page.locator("#pipeline-status")).to_have_text("ready")


def test_a_long_step_never_shows_as_a_rate_of_nothing(browser, service, monkeypatch):
    monkeypatch.setattr("feedline._fetch.stats._WINDOW_SECONDS", 0)
    with visit(browser, f"{service.url}/#/train") as page, service.client.loader("train", batch_size=1) as loader:
        row, batches = page.locator(".loader"), iter(loader)
        next(batches)
        expect(row).to_contain_text("In a long step, or paused")  # after 10 s
        next(batches)
        shown = float(row.locator(".speed strong").inner_text())
        (listed,) = service.client.loaders()
        assert 0 < shown == pytest.approx(float(f"{listed['samples_per_second']:.2g}"))
