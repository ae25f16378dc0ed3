"""Draws the README's picture from a run's results: `python benchmarks/picture.py results docs/picture.svg`.

Left: one training step's memory, eager and with recomputation. Right: the same saving for several models. The picture
has its own background, so it reads on a light page and on a dark one.
"""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from lowtide.core.budget import format_bytes
from lowtide.formats.files import write_text
from lowtide.report.page import data_of

Case = dict[str, Any]

MODELS = "resnet50,mobilenet,efficientnet,vgg16,vit,swin,bert,gpt2,opt-1_3b,opt-66b"
COLOURS = ("#5a6f8c", "#9a7bb8", "#b9c0c7", "#3aa3b8", "#eaa640", "#d05563")
STYLE = """svg{--card:#fff;--ink:#16232e;--faint:#586672;--rule:#dfe3e6;font:13px system-ui,Helvetica,Arial,sans-serif}
@media(prefers-color-scheme:dark){svg{--card:#151b23;--ink:#e6ebef;--faint:#9aa7b2;--rule:#333d47}}
text{fill:#586672;fill:var(--faint)}.strong{fill:#16232e;fill:var(--ink);font-weight:600}.end{text-anchor:end}
.card{fill:#fff;fill:var(--card);stroke:var(--rule)}.eager{fill:#dfe3e6;fill:var(--rule)}"""
WIDTH, HEIGHT, TOP, BOTTOM = 860, 350, 76, 296


def text(x: float, y: float, words: str, classes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{classes}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height:.0f}" rx="2" {paint}/>'


def recomputing(case: Case) -> dict[str, Any] | None:
    """The figures and the picture of the plan that stands for recomputation."""
    plan = next((each for each in case["plans"] if each["way"] == "remat" and each.get("headline")), None)
    return plan and plan | case["details"]["pictures"][plan["picture"]]


def over_the_step(data: dict[str, Any], case: Case) -> Iterator[str]:
    eager, planned = case["details"]["pictures"][0] | {"size_bytes": case["eager_bytes"]}, recomputing(case)
    yield text(20, 30, f"Memory over one training step of {case['row']['model']}", "strong")
    for left, name, picture in ((20, "eager", eager), (240, "lowtide", planned)):
        step = 200 * picture["time_s"] / planned["time_s"] / data["columns"]
        unit = (BOTTOM - TOP) * picture["live_bytes"] / eager["live_bytes"] / data["scale"]
        layers = [layer * (data["columns"] // len(layer)) for layer in picture["layers"]]
        for kind in (kind for kind in reversed(range(len(layers))) if any(layers[kind])):
            tops = (sum(column) for column in zip(*layers[: kind + 1], strict=True))
            path = "".join(f"V{BOTTOM - top * unit:.1f}h{step:.3f}" for top in tops)
            yield f'<path d="M{left} {BOTTOM}{path}V{BOTTOM}z" fill="{COLOURS[kind]}"/>'
        size = format_bytes(picture["size_bytes"])
        cost = f", +{picture['overhead']:.0%} time" if picture is planned else ""
        yield text(left, BOTTOM - data["scale"] * unit - 10, f"{name}: {size}{cost}", "strong")
    left = 20.0
    for kind, name in enumerate(data["kinds"]):
        if max(eager["layers"][kind]) >= data["scale"] / 200:
            yield box(left, BOTTOM + 12, 10, 10, f'fill="{COLOURS[kind]}"') + text(left + 14, BOTTOM + 21, name)
            left += 28 + 6.8 * len(name)


def by_model(cases: list[Case]) -> Iterator[str]:
    yield text(480, 30, "Peak memory, as a share of eager's", "strong")
    yield text(780, 56, "memory", "end") + text(WIDTH - 20, 56, "time", "end")
    pitch = min(32, (BOTTOM + 28 - 64) / len(cases))
    for rank, case in enumerate(cases):
        planned, top = recomputing(case), 64 + rank * pitch
        share = planned["size_bytes"] / case["eager_bytes"]
        yield text(480, top + 14, case["row"]["model"])
        yield box(575, top + 2, 160, 15, 'class="eager"') + box(575, top + 2, 160 * share, 15, f'fill="{COLOURS[3]}"')
        yield text(780, top + 14, f"{share:.0%}", "strong end")
        yield text(WIDTH - 20, top + 14, f"+{planned['overhead']:.0%}", "end")


def picture(data: dict[str, Any], models: list[str], batch_size: int) -> str:
    """The first of `models` that the run has is drawn over its step. If it has none, its own first ten stand in."""
    found = {
        case["row"]["model"]: case
        for case in data["cases"]
        if (case["row"]["mode"], case["row"]["batch_size"]) == ("train", batch_size) and recomputing(case)
    }
    cases = [found[name] for name in models if name in found] or list(found.values())[:10]
    if not cases:
        raise SystemExit(f"the run has no training case at batch {batch_size} with recomputation; see --batch-size")
    bases = {case["row"]["basis"] for case in cases}
    basis = bases.pop() if len(bases) == 1 else "simulated from partly estimated costs"
    caption = f"Reordering and recomputation that aim at {data['aim']:.0%} less memory; batch {batch_size}; {basis}."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img">',
        f"<title>{escape(caption)}</title><style>{STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8" class="card"/>',
        *over_the_step(data, cases[0]),
        *by_model(cases),
        text(20, HEIGHT - 11, caption),
    ]
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that holds report.html")
    parser.add_argument("output", type=Path, help="an .svg file")
    parser.add_argument("--models", default=MODELS, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    report = options.results / "report.html"
    if not report.is_file():
        raise SystemExit(f"{report} does not exist; run `dvc repro` first")
    data = data_of(report.read_text("utf-8"))
    write_text(options.output, picture(data, options.models.split(","), options.batch_size))


if __name__ == "__main__":
    main()
