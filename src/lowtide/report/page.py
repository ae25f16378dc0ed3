"""The report as one HTML file that fetches nothing. Data goes in as JSON, and the script shows it only as text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from lowtide.report.case import HEADLINE_SAVING, TITLES
from lowtide.report.encoding import json_text, unpack
from lowtide.report.pictures import COLUMNS, SCALE
from lowtide.report.published import published
from lowtide.report.table import Row, failure
from lowtide.report.timeline import KINDS

_SCRIPTS = (
    *("elements.js", "figures.js", "links.js"),
    *("charts.js", "memory.js", "arena.js", "curves.js"),
    *("opening.js", "plan.js", "case.js", "cases.js", "page.js"),
)
_DATA = '<script id="data" type="application/json">'


def page(rows: Sequence[Row], views: Sequence[dict[str, Any]], savings: Sequence[float]) -> str:
    """`rows` and `views` are `table.row` and `view.view` of the same cases, and `savings` the targets of the sweep."""
    cases = [
        view
        | {
            "row": {name: value for name, value in row.items() if ".savings_" not in name and value is not None},
            "failure": failure(row),
            "published": published(row),
        }
        for row, view in zip(rows, views, strict=True)
    ]
    constants = {"kinds": KINDS, "levers": TITLES, "aim": HEADLINE_SAVING, "columns": COLUMNS, "scale": SCALE}
    data = constants | {"savings": sorted(set(savings)), "cases": cases}
    # With no `<` left, no name can close the script element.
    text = json_text(data).replace("<", "\\u003c")
    script = "".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>lowtide report</title>
<style>{_asset("page.css")}</style>
<main></main>
<noscript>This page is drawn by its own script, which needs no network. Allow it to run.</noscript>
{_DATA}{text}</script>
<script>{script}</script>
</html>
"""


def data_of(text: str) -> dict[str, Any]:
    """What a page was drawn from, with each case's `details` unpacked."""
    data = dict(json.loads(text.partition(_DATA)[2].partition("</script>")[0]))
    return data | {"cases": [case | {"details": unpack(case["details"])} for case in data["cases"]]}


def _asset(name: str) -> str:
    return files("lowtide.report").joinpath(name).read_text("utf-8")
