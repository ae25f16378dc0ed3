"""One planner: equal inputs give an equal plan, whoever asks, and however fast the machine is."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowtide
from lowtide.cli.main import main
from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import estimate
from lowtide.core.simulate import eager_plan
from lowtide.formats import files
from lowtide.planning import plan as planning
from lowtide.planning import planner, schedules, tiling
from lowtide.planning.plan import plan
from lowtide.planning.plan_files import read_outcome
from lowtide.planning.request import GPU_OWN_BYTES, PlanRequest, Target
from lowtide.planning.sweep import sweep
from lowtide.solve.limits import WORK_PER_S, Limits
from lowtide.solve.order import reorder
from lowtide.solve.remat import Levers
from lowtide.zoo.build import build
from lowtide.zoo.load import load
from lowtide.zoo.spec import choose
from tests.graphs import random_problem, training_chain
from tests.loops import batches, classifier, mlp

MLP = "tests.analysis.factories:mlp"


def outcome_of(graph, costs, budget, timeout_s=30, target=None, **options):
    return plan(graph, target or Target(), PlanRequest(budget, Limits.after(timeout_s), **options), lambda _: costs)


def ticking(monkeypatch, tick_s):
    """The clock moves on by this much whenever it is read."""
    readings = count()
    monkeypatch.setattr("lowtide.solve.limits.clock_s", lambda: tick_s * next(readings))


@settings(max_examples=6)
@given(st.integers(0, 999), st.booleans())
def test_the_speed_of_the_machine_does_not_change_a_plan(seed, spill):
    problem, found = random_problem(seed, 40), []
    for tick_s in (0, 0.002):
        with pytest.MonkeyPatch.context() as patch:
            ticking(patch, tick_s)
            found.append(outcome_of(*problem, Budget(lowest=True), 0, levers=Levers(spill=spill)))
    assert found[0] == found[1]


def test_a_search_that_its_timeout_ends_writes_the_same_bytes_in_any_process(tmp_path):
    graph, costs = training_chain(300)
    files.write_graph(tmp_path / "graph", graph)
    files.write_costs(tmp_path / "profile", costs)
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); " * hasattr(os, "sched_setaffinity")
    for seed, prefix in enumerate(("", one_core)):
        program = f"{prefix}import sys; from lowtide.cli.main import main; sys.exit(main(sys.argv[1:]))"
        flags = f"plan graph --profile profile --budget 30% --spill --timeout 0 --solver glpk -o plan{seed}"
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "-c", program, *flags.split()], cwd=tmp_path, env=environment, check=True)
    first, second = ((tmp_path / f"plan{seed}").read_bytes() for seed in range(2))
    assert first == second and json.loads(first)["cut_short"]


@pytest.mark.parametrize("timeout_s", [0.05, 0.3])
def test_a_search_spends_about_its_timeout_at_most(monkeypatch, timeout_s):
    monkeypatch.setattr("lowtide.solve.budgets._LEAST_S", 0)
    limits = Limits.after(timeout_s)
    found = planning.make_plan(*training_chain(60), Budget(lowest=True), limits, Levers(spill=True))
    assert found.cut_short and 0.5 <= limits.account.spent / WORK_PER_S / timeout_s <= 1.5


def test_a_plan_that_the_clock_has_stopped_is_reported_and_not_stored(monkeypatch, caplog):
    def planned():
        loop = classifier(mlp(32, 8), data=batches(2, 1001))
        step = lowtide.optimize(loop.step, *loop.state, budget="min")
        step(*loop.batches[0])
        return step.plan

    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "lowtide"):
        ticking(patch, 1000)
        stopped = planned()
    finished = planned()
    assert "was stopped" in caplog.text and stopped.cut_short and not finished.cut_short
    assert finished.arena_peak_bytes < 0.8 * stopped.arena_peak_bytes
    monkeypatch.setattr(schedules, "solved", None)
    assert planned() == finished


def test_optimize_plan_fit_and_the_sweep_give_one_plan_from_one_profile(monkeypatch, tmp_path):
    def noting(function, seen):
        return lambda *args: seen.append(function(*args)) or seen[-1]

    budget_bytes, options, of_fit, of_optimize = 2**20, {"depth": 3}, [], []
    monkeypatch.setattr("lowtide.analysis.fit.plan", noting(plan, of_fit))
    size = lowtide.fit(MLP, budget_bytes, costs="estimate", options=options).recompute.batch_size
    by_fit = next(each.plan for each in of_fit if each.fits and each.plan.overhead)

    flags = f"{MLP} --option depth=3 --batch-size {size} --budget {budget_bytes}"
    assert main(["plan", *flags.split(), "--costs", "estimate", "-o", str(tmp_path / "plan")]) == 0
    assert main(["check", *flags.split(), str(tmp_path / "plan")]) == 0
    graph = load(*(chosen := choose(MLP, batch_size=size, options=options)))
    by_plan = read_outcome(tmp_path / "plan", graph, costs := estimate(graph)).plan

    ordered = reorder(graph, costs, Limits.after(30))
    saving = 1 - (budget_bytes + 0.5) / ordered.peak_bytes
    (point,) = sweep(graph, costs, ordered, [saving], Limits.after(30), ["remat"])["remat"]

    monkeypatch.setattr("lowtide.planning.profiler.profile", lambda graph, *_: estimate(graph))
    monkeypatch.setattr(planner, "plan", noting(plan, of_optimize))
    work = build(*chosen)
    lowtide.optimize(work.step, *work.state, budget=budget_bytes)(*work.args)

    assert by_fit.groups and len(by_fit.instructions) > len(point.outcome.graph.operators)
    assert [each.instructions for each in (by_plan, point.outcome.plan, of_optimize[0].plan)] == [
        by_fit.instructions
    ] * 3


def test_a_gpus_own_bytes_count_once_whether_or_not_the_profile_has_them():
    graph, costs = training_chain(4)
    counted = replace(costs, operators=tuple(replace(each, workspace_bytes=GPU_OWN_BYTES) for each in costs.operators))
    on_gpu = partial(outcome_of, graph, budget=Budget(), target=Target.named("cuda"))
    peak_bytes = outcome_of(graph, costs, Budget()).plan.peak_bytes + GPU_OWN_BYTES
    assert on_gpu(costs).plan.promise_bytes == on_gpu(counted).plan.promise_bytes == peak_bytes


def test_fit_leaves_a_gpu_its_own_bytes():
    found = lowtide.fit(MLP, GPU_OWN_BYTES, costs="estimate", device="cuda", timeout=1)
    assert found.recompute.batch_size is None and found.recompute.peak_bytes > GPU_OWN_BYTES


@pytest.mark.parametrize("solver", ["glpk", "highs"])
def test_the_ilps_alone_reach_the_searchs_peak_on_a_small_step(monkeypatch, solver):
    graph = load(*choose(MLP, batch_size=16, options={"depth": 6}))
    searched = outcome_of(graph, costs := estimate(graph), Budget(), tiles=False).plan
    for search in ("order.search._search", "address.pack", "remat.search.run_pair"):
        monkeypatch.setattr(f"lowtide.solve.{search}", None)
    request = PlanRequest(Budget(), replace(Limits.after(10, solver), only_ilps=True), tiles=False)
    ordered = plan(graph, Target(), request, lambda _: costs).plan
    assert graph.resident_bytes < ordered.order_bound_bytes <= searched.peak_bytes
    assert ordered.peak_bytes <= 1.01 * searched.peak_bytes and ordered.solves[0].method == f"ilp:{solver}"
    graph = load(*choose(MLP, batch_size=256))
    budget_bytes = int(0.85 * eager_plan(graph, estimate(graph)).peak_bytes)
    found = plan(graph, Target(), replace(request, budget=Budget(budget_bytes)), estimate)
    check(found.graph, found.plan, found.costs, budget_bytes)
    assert found.plan.solves[1].method == f"ilp:{solver}"


def test_with_no_time_to_compare_them_tiles_are_not_much_finer_than_the_budget_needs():
    sizes = {"vocab_size": 16000, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    graph = load(*choose("llama", batch_size=8, seq_len=512, options=sizes | {"num_hidden_layers": 6}))
    budget = Budget(int(0.6 * eager_plan(graph, estimate(graph)).peak_bytes))
    chosen = tiling.choose(graph, budget, True, False, Limits.after(0), None, None)[0]
    logits_bytes = 8 * 512 * 16000 * 4
    assert logits_bytes / 20 < chosen.tile_bytes < logits_bytes
