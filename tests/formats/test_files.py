import json
from pathlib import Path

import pytest
from hypothesis import given

from lowtide.cli.main import main
from lowtide.core.check import check
from lowtide.core.errors import InputError, PlanError
from lowtide.core.simulate import eager_plan
from lowtide.formats import files
from tests.graphs import problems, training_chain

STORED = Path(__file__).parents[1] / "core" / "version_1"
KINDS = "graph", "profile", "plan"


@given(problem=problems())
def test_graphs_profiles_and_plans_come_back_whole(tmp_path, problem):
    graph, costs = problem
    plan = eager_plan(graph, costs)
    files.write_graph(tmp_path / "g", graph)
    files.write_costs(tmp_path / "c", costs)
    files.write_plan(tmp_path / "p", graph, costs, plan)
    read = files.read_graph(tmp_path / "g")
    assert (read, files.read_costs(tmp_path / "c", read), files.read_plan(tmp_path / "p", read)) == (*problem, plan)


def test_files_of_version_1_open_whole():
    graph = files.read_graph(STORED / "graph.json")
    costs, plan = files.read_costs(STORED / "profile.json", graph), files.read_plan(STORED / "plan.json", graph)
    check(graph, plan, costs)
    assert len(plan.instructions) == len(json.loads((STORED / "plan.json").read_text())["steps"]) > len(graph.operators)


def test_files_of_version_1_for_one_rank_on_a_gpu_open_whole():
    folder = STORED / "gpu_rank"
    graph = files.read_graph(folder / "graph.json")
    check(graph, files.read_plan(folder / "plan.json", graph), files.read_costs(folder / "profile.json", graph))
    assert (graph.device, graph.alignment_bytes) == ("cuda", 512)
    assert any(storage.eager_keeps for storage in graph.storages)
    assert "distributed.all_reduce" in {operator.target for operator in graph.operators}


@pytest.mark.parametrize("name", ["tiled", "inexact"])
def test_files_of_version_2_open_whole(name, capsys):
    names = "graph.json", f"{name}.profile.json", f"{name}.plan.json"
    graph, profile, plan = (str(STORED.with_name("version_2") / each) for each in names)
    stored = json.loads(Path(plan).read_text())
    assert (stored["version"], bool(stored["tiling"]["cuts" if name == "tiled" else "fusions"])) == (2, True)
    assert main(["check", graph, plan, "--profile", profile]) == 0
    assert f"{len(stored['steps'])} instructions" in capsys.readouterr().out


def test_every_file_is_written_in_the_present_version(tmp_path):
    graph, costs = training_chain(2)
    files.write_graph(tmp_path / "graph", graph)
    files.write_costs(tmp_path / "profile", costs)
    files.write_plan(tmp_path / "plan", graph, costs, eager_plan(graph, costs))
    assert [json.loads((tmp_path / kind).read_text())["version"] for kind in KINDS] == [3, 3, 3]


def test_a_plan_for_another_graph_says_that_it_needs_its_stored_one():
    with pytest.raises(PlanError, match=r"plan.json .*needs the graph that was stored with it"):
        files.read_plan(STORED / "plan.json", training_chain(2)[0])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: text.replace('"version": 3', '"version": 99'), "version 99"),
        (lambda text: text.replace("lowtide.graph", "lowtide.plan"), "not a lowtide graph"),
        (lambda text: text.replace('"size_bytes": 256', '"size_bytes": "x"', 1), r"storages\[0\].size_bytes is 'x'"),
        (lambda text: text.replace('"once"', '"twice"'), "unknown key 'twice'"),
        (lambda text: "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage, cause):
    path = tmp_path / "graph.json"
    files.write_graph(path, training_chain(2)[0])
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=f"graph.json.*{cause}"):
        files.read_graph(path)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "kept"
    files.write_text(path, "old")
    with pytest.raises(UnicodeEncodeError):
        files.write_text(path, "new \ud800")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("kept", "old")]
