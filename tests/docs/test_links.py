"""Whatever the manual points to exists, and the README leads to every page."""

import re

import pytest

from tests.docs.manual import PAGES, ROOT, anchors_of, links_of, section_of, text_of


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        return target.exists() and (not anchor or anchor in anchors_of(target.read_text("utf-8")))

    assert [link for link in links_of(text_of(page)) if not resolves(link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_tests_and_benchmarks_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/])(?:tests|benchmarks|examples|csrc)/[\w/.]*\w", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", ["architecture", "development", "extending", "gguf"])
def test_the_modules_that_a_page_names_exist(page):
    files = [
        str(file) for top in ("src", "tests", "benchmarks") for file in ROOT.glob(f"{top}/**/*.py")
    ]
    names = set(re.findall(r"`([\w/]+\.py)`", text_of(page)))
    names -= {"src/stretto/models/seed_oss.py"}  # the reader writes it
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_readmes_table_lists_every_page_once():
    pages = [f"docs/{path.name}" for path in ROOT.glob("docs/*.md")]
    table = "\n".join(re.findall(r"(?m)^\|.*", section_of("README", "Docs")))
    assert sorted(links_of(table)) == sorted(pages)
