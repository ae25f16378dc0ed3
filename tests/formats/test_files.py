import json
from pathlib import Path

import pytest
from hypothesis import given

from lowtide.core.check import check
from lowtide.core.errors import InputError
from lowtide.core.simulate import eager_plan
from lowtide.formats import files
from tests.graphs import problems, training_chain

STORED = Path(__file__).parents[1] / "core" / "version_1"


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


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "version 99"),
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
