"""Steps that change from call to call, and get quick plans."""

import gc
import logging
import pickle
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.core.check import check
from lowtide.core.describe import as_json, describe
from lowtide.device.cpu import Cpu
from lowtide.ir.calls import READ
from lowtide.measure import verdicts
from lowtide.measure.allocations import traced
from lowtide.runtime.summaries import summary_of
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training
from tests.runtime.test_loops import LOOPS

pytestmark = pytest.mark.usefixtures("no_search_pays")


class Dropping(nn.Module):
    def __init__(self, depth=10, classes=4):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32)) for _ in range(depth)
        )
        self.head = nn.Linear(32, classes, bias=False)

    def forward(self, x):
        for block in self.blocks:
            if torch.rand([]) > 0.3:
                x = x + block(x)
        return self.head(x)


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(32, 12) for _ in range(3))
        self.experts, self.head = nn.Parameter(torch.randn(3, 12, 32, 32) / 6), nn.Linear(32, 4)

    def forward(self, x):
        for router, experts in zip(self.routers, self.experts, strict=True):
            shares, choices = router(x).softmax(-1).max(-1)
            chosen, total = functional.one_hot(choices, 12).T, torch.zeros_like(x)
            for (expert,) in chosen.sum(1).nonzero():
                (rows,) = torch.where(chosen[expert])
                total.index_add_(0, rows, (x[rows] @ experts[expert]).tanh() * shares[rows, None])
            x = x + total
        return self.head(x)


def layer_drop(calls=8):
    return classifier(Dropping(), torch.optim.AdamW, batches(calls))


def routing():
    return classifier(Routing(), torch.optim.AdamW, batches(6, rows=24))


def lengths():
    return classifier(mlp(depth=12, dropout=0.1), data=[batches(1, rows)[0] for rows in (300, 100, 500, 470, 37, 512)])


def large_head():
    data = [(torch.randn(rows, 32), torch.randint(4096, (rows,))) for rows in (512, 512, 500, 448, 520)]
    return classifier(Dropping(6, 4096), data=data)


def assert_is_checked_and_quick(step):
    outcome = step._runner.latest.origin.outcome()
    check(outcome.graph, outcome.plan, outcome.costs)
    assert "0 searches" in str(step)
    program = step._runner.latest
    figures = as_json(pickle.loads(pickle.dumps(summary_of(program, program.sizes_bytes, None))))
    assert figures == pytest.approx(as_json(describe(outcome.graph, outcome.costs, outcome.plan)))


@pytest.mark.parametrize("make", LOOPS)
def test_a_loop_trains_as_eager(make):
    assert_trains_as_eager(make, budget="90%", spill=True)


@pytest.mark.usefixtures("either_tracker")
@pytest.mark.parametrize(("make", "budget"), [(layer_drop, 1_100_000), (routing, 10**7), (lengths, 1_000_000)])
def test_a_step_that_changes_at_every_call_needs_no_search(make, budget):
    step = assert_trains_as_eager(make, budget=budget)
    assert_is_checked_and_quick(step)
    assert step.plan.arena_peak_bytes <= budget and step.solves == 1
    assert step.plan.recomputed_operators or make is routing


def test_tiles_carry_over_to_other_paths_and_sizes():
    step = assert_trains_as_eager(large_head, budget="14MiB")
    assert_is_checked_and_quick(step)
    assert step.plan.tiled_operators and step.plan.eager_peak_bytes > 24 * 2**20


@pytest.mark.parametrize(("make", "budget"), [(layer_drop, 1_100_000), (lengths, 1_000_000), (large_head, 14 * 2**20)])
def test_each_call_allocates_within_the_budget(make, budget):
    torch.manual_seed(0)
    loop = make()
    step = lowtide.optimize(loop.step, *loop.state, budget=budget)
    state_bytes = sum(parameter.nbytes for parameter in loop.state[0].parameters())
    for batch in loop.batches:
        step(*batch)
    for batch in loop.batches:
        _, made = traced(lambda batch=batch: step(*batch), Cpu(torch.device("cpu")))
        assert state_bytes + max(sum(a.size_bytes for a in made if a.born <= b.born < a.freed) for b in made) <= budget


def test_eagers_peak_is_the_one_that_a_whole_graph_gives(monkeypatch):
    def eager_peak_bytes():
        return assert_trains_as_eager(lambda: classifier(mlp(dropout=0.1)), budget="1GiB").plan.eager_peak_bytes

    quick_bytes = eager_peak_bytes()
    monkeypatch.setattr("lowtide.planning.payoff.Payoff.is_free", lambda *_, **__: True)
    assert quick_bytes == pytest.approx(eager_peak_bytes(), rel=0.01)


def test_a_path_gets_its_search_once_that_pays(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("lowtide.planning.payoff._FREE_VISITS", 0)
    monkeypatch.setattr("lowtide.planning.payoff._HORIZON", 0)
    loop, searches = classifier(mlp(depth=12)), []
    step = lowtide.optimize(loop.step, *loop.state, budget="50%", timeout=1)
    for _ in range(3):
        step(*loop.batches[0])
    saving_s = step._runner.latest.saving_s
    monkeypatch.setattr("lowtide.planning.payoff._SEARCHING_S", 0)
    monkeypatch.setattr("lowtide.planning.payoff._BUILDING_S", 4.5 * saving_s / len(step._runner.latest.trail))
    for _ in range(8):
        step(*loop.batches[0])
        searches.append(step.solves - 1)
    assert saving_s > 0 and searches == [0, 0, 0, 1, 1, 1, 1, 1]


def test_a_budget_that_no_quick_plan_meets_is_searched_for_at_once():
    step = assert_trains_as_eager(
        lambda: classifier(mlp(128, 8), torch.optim.Adam, batches(2, 1024, 128)), budget="2500KiB", spill=True
    )
    assert step.plan.spilled_bytes and "1 search" in str(step)


def test_the_log_names_the_module_at_which_a_call_first_differed(caplog):
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 4)) for name in ("stem", "left", "right")})
    step = lowtide.optimize(lambda x, side: model[side](model.stem(x)).detach(), model, budget="1MiB")
    with caplog.at_level(logging.DEBUG, "lowtide"):
        for side in ("left", "right"):
            step(torch.ones(2, 4), side)
    assert (
        "the first call" in caplog.messages[0] and "first differed from earlier calls in right.0" in caplog.messages[1]
    )


@pytest.mark.usefixtures("either_tracker")
def test_a_look_at_one_number_sees_the_writes_before_it():
    def make():
        count = torch.zeros((), dtype=torch.int64)

        def step():
            before = count.item(), bool(count == 0)
            count.add_(torch.randint(1, 9, ()))
            return before, count.item(), bool(count > 4), bool(torch.rand(1) < 0.5)

        return Loop(step, (), [()] * 4)

    assert_trains_as_eager(make)


def test_a_result_that_was_kept_between_reads_is_not_used_once_it_is_written():
    def make():
        def step(x):
            total, seen = x * 1, []
            for turn in range(4):
                doubled = total * 2
                seen.append(total.sum().item())
                total.add_(turn)
                seen += [doubled.tolist(), total.tolist(), (doubled + total).tolist()]
            return seen

        return Loop(step, (), [(torch.arange(3.0),)] * 2)

    assert_trains_as_eager(make)


@pytest.mark.usefixtures("either_tracker")
def test_the_parts_of_a_small_tensor_are_one_read_until_it_is_written():
    def make():
        def step(x):
            rows, other = x * 3 % 2, x + 1
            seen = [row.nonzero().tolist() for row in rows] + [
                rows.t()[1].tolist(),
                rows.view(torch.int32)[2, 1].item(),
            ]
            rows[1].add_(5)
            seen += [rows[at, 0].item() for at in range(len(rows))] + [other[1].tolist(), rows[1].tolist()]
            rows.numpy()[2] = 7
            return [*seen, rows[2].tolist(), rows[1].tolist()]

        return Loop(step, (), [(torch.randint(9, (count, 4)).float(),) for count in (9, 9, 4, 30, 9)])

    assert_trains_as_eager(make)

    def read_count(rows):
        step = lowtide.optimize(lambda x: [row.nonzero() for row in x % 2])
        step(torch.arange(rows * 4).view(rows, 4))
        return step.listing().count(READ)

    assert read_count(3) == read_count(12) > 0


def test_caches_stay_bounded_over_many_paths_and_lengths(monkeypatch):
    for name in ("_PROGRAMS_BYTES", "_CACHES_BYTES"):
        monkeypatch.setattr(f"lowtide.runtime.programs.{name}", 100_000)
    model, draw, blocks = Dropping(6), random.Random(0), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = lowtide.optimize(training(optimizer, lambda x: model(x).square().mean()), model, optimizer, budget="4MiB")
    for call in range(1, 241):
        step(torch.zeros(draw.randint(100, 250), 32))
        if call % 20 == 0:
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert max(blocks[8:]) - max(blocks[:4]) < 20_000  # keeping each call's records would take over 1,000 blocks


def test_a_verdict_is_found_by_the_next_process_unless_a_library_is_set_up_otherwise(monkeypatch, tmp_path):
    def tried():
        questions.clear()
        monkeypatch.setattr(verdicts, "_known", {})
        assert_trains_as_eager(large_head, budget="14MiB")
        return set(questions)

    questions, real = [], verdicts.keep
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "keep", lambda question, *rest: questions.append(question) or real(question, *rest))
    first = tried()
    assert first and len(list(tmp_path.iterdir())) == len(first)
    assert not first & tried()  # where a trial fails, a search may go on to other tiles than last time
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "512")
    assert first & tried()


def test_a_recurrent_layer_trains_as_eager_though_its_reserve_is_not_as_recorded():
    def make():
        model = nn.LSTM(8, 16, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Loop(
            training(optimizer, lambda x: model(x)[0].sum()),
            (model, optimizer),
            [(torch.randn(n, 3, 8),) for n in (9, 5, 30)],
        )

    assert "0 searches" in str(assert_trains_as_eager(make, budget="8MiB"))


def test_a_path_that_comes_again_keeps_its_plan_among_many_that_come_once():
    model, plans = torch.nn.Sequential(*[torch.nn.Linear(32, 32) for _ in range(40)]), []
    step = lowtide.optimize(lambda x, depth: model[:depth](x).sum(), model, budget="4MiB")
    for depth in (40, 40, *range(20, 39), 40):
        step(torch.zeros(8, 32), depth)
        plans.append(step._planner.quick.count + step.solves)
    assert plans[-1] == plans[-2] > plans[1]
    assert len(step._runner._programs._path_ends) < 12
