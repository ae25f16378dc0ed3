"""The report as one HTML file that fetches nothing. Data goes in as JSON, and the script shows it only as text."""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from lowtide.report.table import Row, failure, summary
from lowtide.report.view import KINDS, SCALE

PUBLISHED_SAVINGS = {
    "alexnet": {1: 0.188, 32: 0.150},
    "mnasnet": {1: 0.022, 32: 0.006},
    "resnet18": {1: 0.298, 32: 0.018},
    "resnet3d": {1: 0.360, 32: 0.086},
    "vgg11": {1: 0.104, 32: 0.047},
    "vit": {1: 0.286, 32: 0.004},
    "mobilenet": {1: 0.267, 32: 0.306},
    "bert": {1: 0.335, 32: 0.343},
    "transformer": {32: 0.057},
    "xlmr": {1: 0.154, 32: 0.154},
}
"""The share of the training peak that MODeL saves by reordering, by batch size: read off Figure 8 of Steiner et al.
(ICML 2023), to ±0.005. Shown beside our results, and used for nothing else."""


def page(rows: Sequence[Row], views: Sequence[dict[str, Any]], savings: Sequence[float]) -> str:
    """`rows` and `views` are `table.row` and `view.view` of the same cases."""
    cases = [
        view
        | {
            "row": {name: value for name, value in row.items() if ".savings_" not in name},
            "failure": failure(row),
            "published": PUBLISHED_SAVINGS.get(row["model"], {}).get(row["batch_size"])
            if row["mode"] == "train"
            else None,
        }
        for row, view in zip(rows, views, strict=True)
    ]
    data = {"cases": cases, "summary": summary(rows, savings), "kinds": KINDS, "scale": SCALE}
    # With no `<` left, no name can close the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style, charts, script = (
        files("lowtide.report").joinpath(name).read_text("utf-8") for name in ("page.css", "charts.js", "page.js")
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>lowtide report</title>
<style>{style}</style>
<main></main>
<noscript>This page is drawn by its script. results.csv has the same figures.</noscript>
<script id="data" type="application/json">{text}</script>
<script>{charts}{script}</script>
</html>
"""
