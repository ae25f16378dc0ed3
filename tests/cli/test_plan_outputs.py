import json

import pytest

from lowtide.cli import plan
from lowtide.cli.main import main
from lowtide.cli.sources import Source
from lowtide.core.costs import ROOFLINES
from lowtide.formats.files import write_graph
from lowtide.report.page import data_of
from tests.graphs import training_chain


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graph(tmp_path / "chain.json", training_chain(8)[0])
    return tmp_path


def test_the_page_and_the_trace_show_the_plan_that_is_printed(folder, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    flags = "--budget 70% --timeout 2 --json --report out/page.html --trace trace.json --draw graph.gv"
    assert main(["plan", "chain.json", *flags.split()]) == 0
    printed = json.loads(capsys.readouterr().out)
    (case,) = data_of((folder / "out/page.html").read_text("utf-8"))["cases"]
    asked, ordered, *others = case["plans"]
    assert (asked["way"], ordered["way"]) == ("asked", "order")
    assert {each["way"] for each in others} == {"remat", "spill", "joint"}
    assert asked["size_bytes"] == printed["arena_peak_bytes"] < ordered["size_bytes"]
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "recomputed" for event in events) == printed["recomputed_operators"] > 0
    assert (folder / "graph.gv").read_text().startswith("digraph")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--report chain.json", "a file of its own"),
        ("--report .", "a file of its own"),
        ("--trace same.json -o ./same.json", "a file of its own"),
        ("--report out --trace out/trace.json", "a file of its own"),
        ("--report notes.txt/page.html", "cannot write notes.txt/page.html"),
        (f"--trace {'x' * 300}.json", "cannot write"),
        ("--draw graph.jpeg", ".svg"),
        ("--draw graph.svg", "install graphviz"),
    ],
)
def test_an_output_that_cannot_be_made_is_refused_before_any_work(folder, capsys, monkeypatch, flags, cause):
    (folder / "notes.txt").touch()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr(plan, "load_source")
    assert main(["plan", "chain.json", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == ["chain.json", "notes.txt"]


def test_measuring_on_a_missing_device_is_refused_before_any_work(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delattr(plan, "load_source")
    assert main(["plan", "resnet18", "--device", "cuda"]) == 2
    assert "nothing can run on 'cuda'" in capsys.readouterr().err


def test_costs_are_estimated_for_the_sources_device(capsys, monkeypatch):
    graph = training_chain(2)[0]
    monkeypatch.setattr(plan, "load_source", lambda _: Source(graph, None, {"device": "cuda"}))
    assert main(["plan", "model", "--costs", "estimate", "--json"]) == 0
    launches_s = len(graph.operators) * ROOFLINES["cuda"].launch_s
    assert json.loads(capsys.readouterr().out)["eager_time_s"] == pytest.approx(launches_s)


TINY_LLAMA = ["llama", "--seq-len", "256", "--costs", "estimate", "--timeout", "1"] + [
    f"--option={size}"
    for size in ("hidden_size=16", "intermediate_size=32", "num_hidden_layers=1", "num_attention_heads=2")
]


def test_a_plan_with_tiles_is_checked_against_the_whole_graph_and_its_profile(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saving = "--lora 2 --budget 20% -o plan.json --save-graph graph.json --save-profile profile.json --report page.html"
    assert main(["plan", *TINY_LLAMA, *saving.split()]) == 0
    assert "Tiled" in capsys.readouterr().out
    assert main(["check", "graph.json", "plan.json", "--profile", "profile.json", "--budget", "20%"]) == 0
    assert main(["check", "graph.json", "plan.json", "--budget", "1%"]) == 1


def test_when_no_plan_fits_the_report_shows_the_lowest(tmp_path, capsys):
    assert main(["plan", *TINY_LLAMA, "--budget", "1KiB", "--report", str(tmp_path / "page.html")]) == 1
    assert "shows the lowest plan found" in capsys.readouterr().err
    assert "which no plan fits" in (tmp_path / "page.html").read_text()
