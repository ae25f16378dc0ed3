import json
import math
from pathlib import Path

import pytest
import torch

from lowtide.formats import files
from lowtide.ir import switches
from lowtide.ir.calls import CollectiveCall, KernelCall, UpdateCall, cost_key
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.recording import record
from lowtide.planning.store import Entry
from tests.loops import classifier, mlp

STORED = Path(__file__).parents[1] / "core" / "version_1"


def test_every_kind_of_call_comes_back_from_a_file(tmp_path):
    loop = classifier(mlp(dropout=0.1), lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.1)))

    def step(x, y):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            x = x.masked_fill(x > 1, -math.inf).clamp_min(-0.0) + (torch.fft.fft(x).conj() * 2j).real
        return loop.step(x, y)

    graph = record(step, loop.state, loop.batches[0], {}, ranks=2)
    files.write_graph(tmp_path / "graph.json", graph)
    files.write_graph(tmp_path / "again.json", read := files.read_graph(tmp_path / "graph.json"))
    assert (tmp_path / "again.json").read_text() == (tmp_path / "graph.json").read_text()
    assert [cost_key(op.target, op.call) for op in read.operators] == [
        cost_key(op.target, op.call) for op in graph.operators
    ]
    assert {KernelCall, UpdateCall, CollectiveCall} == {type(operator.call) for operator in graph.operators}


@pytest.mark.parametrize("folder", [STORED, STORED / "gpu_rank"])
def test_the_calls_of_version_1_are_written_again_unchanged(folder, tmp_path):
    files.write_graph(tmp_path / "graph.json", files.read_graph(folder / "graph.json"))
    old, new = (json.loads((place / "graph.json").read_text()) for place in (folder, tmp_path))
    assert new == old | {"version": 3}


def test_a_graph_of_version_1_can_still_be_profiled():
    assert profile(files.read_graph(STORED / "graph.json"), ProfileSettings(transfers=False)).basis == "measured"


@pytest.mark.parametrize(
    "change",
    [("mkldnn_enabled", False), ("matmul_precision", "medium"), ("deterministic", (True, False)), ("threads", 3)],
)
def test_a_switch_is_in_the_key_of_stored_costs_whether_it_is_set_around_the_step_or_inside(change):
    def key(around=(), inside=()):
        def step(x):
            with switches.switched(switches.current(), inside):
                return x @ x

        with switches.switched(switches.current(), around):
            return Entry(record(step, (), (torch.ones(4, 4),), {})).key

    assert len({key(), key(), key(around=(change,)), key(inside=(change,))}) == 3
