"""How the web page draws graphs. That needs no worker, so these pipelines stay pending."""

import itertools

import httpx
import pytest

from feedline import fn, pipeline_def
from feedline.auto_aug import rand_augment
from tests.harness.service import Service
from tests.server.control.page.browser import chromium, expect, visit
from tests.support import recipe

pytestmark = pytest.mark.deploy

# In the drawing's units: each box's extent, and points all along each edge.
GEOMETRY = """() => ({
  boxes: [...document.querySelectorAll(".box")].map((box) => {
    const { x, y, width, height } = box.querySelector("rect:last-of-type").getBBox();
    const { e, f } = box.transform.baseVal[0].matrix;
    const texts = [...box.querySelectorAll("text")];
    const fits = texts.every((text) => text.getComputedTextLength() < width);
    return { title: texts[0].textContent, left: x + e, top: y + f, right: x + e + width, bottom: y + f + height, fits };
  }),
  edges: [...document.querySelectorAll(".edge path")].map((path) => ({
    argument: path.parentNode.textContent,
    points: Array.from({ length: 41 }, (_, step) => path.getPointAtLength((path.getTotalLength() * step) / 40))
      .map(({ x, y }) => [x, y]),
  })),
})"""


@pipeline_def(batch_size=8, output_names=["images", "labels"])
def augmented():
    jpegs, labels = fn.readers.file(file_root="train")
    images = fn.decoders.image(jpegs)
    images = rand_augment.rand_augment(images, n=2, m=9, shape=(64, 64))
    return fn.resize(images, size=[64, 64]), labels


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def open_graph(browser, data_root):
    def register_and_visit(graph):
        httpx.put(f"{service.url}/v1/pipelines/it", json=graph, trust_env=False, timeout=120).raise_for_status()
        return visit(browser, f"{service.url}/#/it")

    with Service(data_root) as service:
        yield register_and_visit


def drawn_edges(page):
    """As (producer, consumer, argument), after checking that all is legible: downwards, and nothing over a box."""
    expect(page.locator(".box").first).to_be_attached()
    geometry = page.evaluate(GEOMETRY)
    boxes = geometry["boxes"]

    def boxes_at(x, y):
        return [box["title"] for box in boxes if box["left"] < x < box["right"] and box["top"] < y < box["bottom"]]

    assert all(box["fits"] for box in boxes)
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
    found = []
    for edge in geometry["edges"]:
        (x, y), *between, (end_x, end_y) = edge["points"]
        assert y < end_y and not any(boxes_at(*point) for point in between)
        found.append((*boxes_at(x, y - 1), *boxes_at(end_x, end_y + 7), edge["argument"]))
    return sorted(found)


def edges_of(graph):
    makers = {value: node["op"] for node in graph["nodes"] for value in node["outputs"]}
    edges = [(makers[value], name, "") for value, name in zip(graph["outputs"], graph["output_names"], strict=True)]
    for node in graph["nodes"]:
        edges += [(makers[value], node["op"], "") for value in node.get("inputs", [])]
        refs = {name: value["ref"] for name, value in node.get("args", {}).items() if isinstance(value, dict)}
        edges += [(makers[value], node["op"], name) for name, value in refs.items()]
    return sorted(edges)


@pytest.mark.parametrize("order", [1, -1])
def test_edges_join_the_right_nodes_however_they_are_written(open_graph, order):
    graph = recipe().to_dict()
    with open_graph(graph | {"nodes": graph["nodes"][::order]}) as page:
        assert drawn_edges(page) == edges_of(graph)
        assert ("random.coin_flip", "crop_mirror_normalize", "mirror") in edges_of(graph)


def test_the_keyboard_reaches_a_nodes_arguments(open_graph):
    with open_graph(recipe().to_dict()) as page:
        expect(page.locator(".box")).to_have_count(7)
        page.locator("#graph .widen").focus()
        for key in ("Tab", "ArrowDown", "ArrowDown"):
            page.keyboard.press(key)
        expect(page.locator("#node strong")).to_have_text("resize")
        expect(page.locator("#node dl > div")).to_have_text(
            ["size[64, 64]", "readsdecoders.image_random_crop", "feedscrop_mirror_normalize"]
        )
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".box.chosen")).to_be_focused()
        expect(page.locator("#node [data-key=mirror] dd > *")).to_have_text(["random.coin_flip", "for each sample"])


def test_rand_augment_opens_folded_and_unfolds(open_graph):
    graph = augmented().to_dict()
    operators = [node["op"] for node in graph["nodes"] if node["op"] not in ("constant", "conditional.split")]
    folded = f"{len(operators) - 3} operators"
    assert len(graph["nodes"]) > 200
    with open_graph(graph) as page:
        chain = ["readers.file", "decoders.image", folded, "resize", "images"]
        assert {edge[:2] for edge in drawn_edges(page)} == {*itertools.pairwise(chain), ("readers.file", "labels")}
        page.get_by_role("button", name=folded).click()
        expect(page.locator("#node")).to_contain_text("equalize")
        page.get_by_role("button", name="Unfold").click()
        expect(page.locator(".box")).to_have_count(len(operators) + 2)
        assert ("decoders.image", "equalize", "") in drawn_edges(page)

        page.get_by_role("searchbox").fill("equal")
        matches = page.locator(".box:not(.unmatched)")
        expect(matches).to_have_text(["equalize"] * 2)
        expect(matches.first).to_be_in_viewport()
        page.keyboard.press("Enter")
        expect(matches.last).to_be_in_viewport()
        expect(matches.first).not_to_be_in_viewport()

        page.get_by_label("Detail").select_option(f"All nodes ({len(graph['nodes'])})")
        expect(page.locator(".box.chosen")).to_have_text("equalize")
        assert {edge[:2] for edge in drawn_edges(page)} == {edge[:2] for edge in edges_of(graph)}


def test_thousands_of_nodes_with_long_edges_are_drawn(open_graph):
    count = 1500
    nodes = [{"op": "random.uniform", "outputs": ["v0"]}]
    nodes += [{"op": "math.add", "inputs": [f"v{n}", f"v{n // 2}"], "outputs": [f"v{n + 1}"]} for n in range(count)]
    with open_graph({"batch_size": 1, "nodes": nodes, "outputs": [f"v{count}"]}) as page:
        expect(page.locator(".box")).to_have_count(count + 2)
        page.get_by_role("searchbox").fill(f"v{count}")
        expect(page.locator(".box.output")).to_be_in_viewport()


def test_long_arguments_are_cut_and_a_large_seed_is_exact(open_graph):
    graph = recipe(files=[f"{number}.jpg" for number in range(5000)]).to_dict() | {"seed": 2**62 + 1}
    with open_graph(graph) as page:
        page.get_by_role("button", name="readers.file").click()
        expect(page.locator("#node [data-key=files]")).to_contain_text('"23.jpg", …] (5,000 items)')
        expect(page.locator("#facts [data-key=Seed] dd")).to_have_text(str(2**62 + 1))
