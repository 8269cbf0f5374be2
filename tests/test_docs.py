"""The manual's links lead somewhere, and every page can be reached from its index."""

import re

import pytest

from tests.support import ROOT

README, INDEX = ROOT / "README.md", ROOT / "docs/index.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(page):
    """Each as the file that it leads to, and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    broken = [
        link for link in set(links(page)) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))
    ]
    assert broken == []


def test_the_readme_leads_to_the_index_and_that_to_every_page():
    assert INDEX in {path for path, _ in links(README)}
    assert set(PAGES) - {README, INDEX} - {path for path, _ in links(INDEX)} == set()


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("client", "server", "deploy", "scripts") for path in (ROOT / folder).rglob("*")]
    texts = (path.read_bytes() for path in files if path.is_file() and "__pycache__" not in path.parts)
    named = {name.decode() for text in texts for name in re.findall(rb"docs/[\w/-]+\.md", text)}
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


@pytest.mark.slow
def test_the_quick_start(own_service, capsys):
    own_service.add_worker()
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/quick-start.md").read_text(encoding="utf-8"), re.S)
    exec(program.replace("http://127.0.0.1:8400", own_service.url), names := {})
    images, labels = names["images"], names["labels"]
    assert (images.dtype, images.shape, labels.dtype, labels.shape) == ("float32", (21, 3, 224, 224), "int32", (21, 1))
    assert 0 <= images.min() < images.max() <= 1
    assert "'rocket'" in capsys.readouterr().out
