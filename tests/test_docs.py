"""The manual's generated parts are current, and its links lead somewhere."""

import re
import runpy

from support import ROOT, write

PAGES = sorted((ROOT / "docs").glob("*.md"))


def test_the_generated_parts_are_current():
    pages = runpy.run_path(str(ROOT / "scripts" / "write_docs.py"))["pages"]()
    assert "`--keras-version" in pages[ROOT / "docs" / "api.md"]
    for page, text in pages.items():
        assert page.read_text() == text, "Run python scripts/write_docs.py."


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def dead_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page.name}: {link}"


def test_every_link_leads_somewhere(tmp_path):
    planted = write(tmp_path / "a.md", "# A `b`\n[good](#a-b) [anchor](a.md#c) [file](b.md)")
    pages = [*PAGES, ROOT / "README.md", ROOT / "CHANGELOG.md", planted]
    assert [link for page in pages for link in dead_links(page)] == ["a.md: a.md#c", "a.md: b.md"]


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text())
    assert sorted(listed) == [page.name for page in PAGES]
