import copy
import json

import pytest

from lowtide.core.errors import InputError
from lowtide.core.simulate import eager_plan
from lowtide.formats.files import write_graph
from lowtide.formats.nodelink import read_problem
from tests.graphs import training_chain

CHECKMATE = {
    "directed": True,
    "graph": {"name": "diamond"},
    "nodes": [
        {"id": at, "name": "conv", "cost_ram": size, "cost_cpu": at + 1} for at, size in enumerate([4, 2**42, 30, 500])
    ],
    "links": [{"source": source, "target": target} for source, target in [(0, 1), (0, 2), (1, 3), (2, 3)]],
}
LAYERED = {
    "graph": {"order": ["a", "c", "b"]},
    "nodes": [{"name": name, "out_cost": 10, "duration": 1.5, "param_cost": 0} for name in "abc"],
    "links": [{"0": "a", "1": "b"}],
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "graph.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_problem(path)

    return read


def edited(document, *keys, to):
    document = inner = copy.deepcopy(document)
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = to
    return document


def test_sizes_from_bytes_to_terabytes_stay_exact(read):
    graph, costs = read(CHECKMATE)
    assert [operator.name for operator in graph.operators] == [0, 1, 2, 3]
    assert (graph.alignment_bytes, costs.total_s) == (None, 10)
    assert eager_plan(graph, costs).eager_peak_bytes == 2**42 + 30 + 500


def test_the_given_order_is_the_baseline(read):
    graph, costs = read(LAYERED)
    assert [(operator.name, operator.reads) for operator in graph.operators] == [("a", ()), ("c", ()), ("b", (0,))]
    assert costs.total_s == 4.5


def test_nodes_listed_before_their_inputs_are_put_after_them(read):
    graph, _ = read(CHECKMATE | {"nodes": CHECKMATE["nodes"][::-1]})
    assert [operator.name for operator in graph.operators] == [0, 2, 1, 3]


def test_lowtides_own_file_has_no_costs(tmp_path):
    graph, _ = training_chain(2)
    write_graph(tmp_path / "own.json", graph)
    assert read_problem(tmp_path / "own.json") == (graph, None)


CLEAN = json.dumps(CHECKMATE, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace('"links"', '"edges"').encode(),
        CLEAN.replace('"cost_ram"', '" Cost_RAM"').replace('"nodes"', '"NODES"').encode(),
        edited(CHECKMATE, "nodes", 2, "cost_ram", to=30.0),
        edited(CHECKMATE, "nodes", 2, "cost_ram", to="30"),
        edited(CHECKMATE, "links", 0, "target", to="1"),
        CHECKMATE | {"multigraph": True, "links": 2 * CHECKMATE["links"]},
    ],
)
def test_other_ways_to_save_it_give_the_same_problem(read, content):
    assert read(content) == read(CHECKMATE)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (edited(CHECKMATE, "nodes", 2, "cost_ram", to=-1), r"size of nodes\[2\] \(id 2\) is -1"),
        (edited(CHECKMATE, "nodes", 2, "cost_ram", to=1.5), r"nodes\[2\].*whole number"),
        (edited(CHECKMATE, "nodes", 2, "cost_ram", to=True), r"nodes\[2\].*True"),
        (edited(CHECKMATE, "nodes", 2, "cost_ram", to=2**60), r"limit of 2\^60"),
        (edited(CHECKMATE, "nodes", 2, "cost_ram", to=None), r"nodes\[2\].*has no 'cost_ram' or 'out_cost'"),
        (edited(CHECKMATE, "nodes", 2, "out_cost", to=7), r"nodes\[2\].*they differ"),
        (edited(CHECKMATE, "nodes", 1, "cost_cpu", to=float("nan")), r"time of nodes\[1\].*nan"),
        (edited(CHECKMATE, "nodes", 3, "id", to="0"), r"nodes\[3\] has the id '0', as nodes\[0\] does"),
        (edited(CHECKMATE, "nodes", 3, "id", to=[1, 2]), r"nodes\[3\].*whole number or text"),
        (edited(CHECKMATE, "links", 1, "target", to=9), r"links\[1\] names the node 9"),
        (edited(CHECKMATE, "links", 1, to={"source": 3, "target": 0}), "cycle: 1 -> 3 -> 0 -> 1"),
        (edited(CHECKMATE, "links", 1, to={"source": 2, "target": 2}), "cycle: 2 -> 2"),
        (CHECKMATE | {"directed": False}, "directed"),
        (CHECKMATE | {"nodes": []}, "empty"),
        (CHECKMATE | {"edges": []}, "'links' and 'edges'"),
        (edited(LAYERED, "nodes", 0, "param_cost", to=5), r"nodes\[0\].*param_cost.*not supported"),
        (edited(LAYERED, "graph", "order", to=["b", "a", "c"]), r"order\[0\] runs the node 'b' before its input 'a'"),
        (edited(LAYERED, "graph", "order", to=["a", "a"]), r"order\[1\].*second time"),
        (edited(LAYERED, "graph", "order", to=["a", "b"]), "leaves out the node 'c'"),
        (CLEAN[:200].encode(), r"cut off.*line \d+"),
        (b"[" * 100_000, "nested too deeply"),
        ([], "JSON object"),
        ({}, "neither"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_place(read, content, complaint):
    with pytest.raises(InputError, match=rf"graph\.json.*{complaint}"):
        read(content)
