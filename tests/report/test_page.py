import html
import os
import shutil
import subprocess
from itertools import combinations

import pytest

from lowtide.report.case import CaseResult
from lowtide.report.page import page
from lowtide.report.table import row
from lowtide.report.view import BUCKETS, SCALE, view
from tests.report.cases import chain_case

MARKUP = "</script><b id=injected>"


def page_of(*cases):
    return page([row(case) for case in cases], [view(case) for case in cases], [0.1, 1])


def test_a_long_step_is_drawn_small_and_keeps_its_peak():
    case = chain_case(layers=200)
    eager, planned = view(case)["pictures"]
    assert (eager["peak_bytes"], planned["peak_bytes"]) == (case.ordered.eager_peak_bytes, case.ordered.peak_bytes)
    heights = [sum(column) for column in zip(*planned["layers"], strict=True)]
    assert (len(heights), max(heights)) == (BUCKETS, SCALE)
    assert sum(sum(sizes) for _, sizes in planned["owners"]) == planned["peak_bytes"]


def test_the_arenas_rectangles_do_not_overlap():
    rectangles = view(chain_case())["pictures"][1]["arena"]["rectangles"]
    assert len(rectangles) == 12  # four activations, four flowing gradients and four weight gradients
    for (x, width, y, height, _), (u, other_width, v, other_height, _) in combinations(rectangles, 2):
        assert x + width <= u or u + other_width <= x or y + height <= v or v + other_height <= y


def test_a_name_cannot_end_the_script():
    assert MARKUP not in page_of(CaseResult(MARKUP, "train", 1, {"load": MARKUP}))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
def test_a_browser_draws_every_chart_and_shows_names_as_text(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(page_of(chain_case(model=MARKUP), CaseResult("lost", "eval", 1, {"load": "no such model"})))
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}/profile", *(f"--disable-{x}" for x in quiet)]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        ["chromium", *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
    )
    drawn = done.stdout.split("<main>")[1].split("</main>")[0]
    assert drawn.count("<svg") == 4
    assert html.escape(MARKUP) in drawn
    assert "1 of 2 cases failed" in drawn
    assert not any(word in drawn for word in ("<b id", "NaN", "undefined"))
