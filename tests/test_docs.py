import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    targets = [each.partition("#") for each in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in each]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_benchmarks_tables_are_those_of_the_published_csv():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    page, cases = (ROOT / "docs" / "benchmark.md").read_text(), pd.read_csv(ROOT / "docs" / "results.csv")
    assert tables["refreshed"](page, cases) == page
    assert tables["refreshed"](page, cases.query("model != 'bert'")) != page
