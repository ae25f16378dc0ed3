import json
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings

from lowtide.core.graph import Role, Storage
from lowtide.core.simulate import eager_plan
from lowtide.report.case import CaseResult
from lowtide.report.owners import ROWS
from lowtide.report.view import COLUMNS, NAMED_BLOCKS, SCALE, view
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from tests.graphs import Builder, problems, training_chain
from tests.report.cases import chain_case


def in_eager_order(graph, costs):
    plan = place(graph, costs, eager_plan(graph, costs), Limits.after(0.1))
    return CaseResult("model", "train", 1, {}, graph, costs, plan, plan)


def heights(picture):
    layers = [layer * (COLUMNS // len(layer)) for layer in picture["layers"]]
    return [sum(column) for column in zip(*layers, strict=True)]


@settings(max_examples=25)
@given(problems())
def test_every_account_of_the_peak_adds_up_to_the_plans(problem):
    case = in_eager_order(*problem)
    peaks_bytes = case.ordered.eager_peak_bytes, case.ordered.peak_bytes
    for picture, peak_bytes in zip(view(case)["pictures"], peaks_bytes, strict=True):
        by_kind = [sum(sizes[kind] for _, sizes in picture["owners"]) for kind in range(6)]
        assert (picture["peak_bytes"], sum(by_kind), picture["at_peak"]) == (peak_bytes, peak_bytes, by_kind)
        assert max(heights(picture)) == heights(picture)[picture["peak_column"]] == (SCALE if peak_bytes else 0)


@pytest.mark.parametrize("spike_s", [0.0, 1e-9])
def test_a_spike_too_short_to_see_is_still_drawn(spike_s):
    builder = Builder()
    for at in range(1000):
        builder.run(sizes=[2**40 if at == 500 else 2**39], time_s=spike_s if at == 500 else 1.0)
    eager = view(in_eager_order(*builder.finish()))["pictures"][0]
    assert sorted(set(heights(eager))) == [SCALE // 2, SCALE]
    assert heights(eager).count(SCALE) <= 2


def test_a_gradient_written_over_an_activation_counts_as_a_gradient():
    builder = Builder()
    (activation,) = builder.run(sizes=[640])
    (gradient,) = builder.run([activation], [640], overwrites=activation)
    builder.storages[gradient] = Storage(640, Role.GRADIENT)
    builder.run([gradient], workspace_bytes=64)
    assert view(in_eager_order(*builder.finish()))["pictures"][1]["at_peak"] == [0, 0, 0, 0, 640, 64]


def test_repeated_layers_are_folded_and_state_belongs_to_its_module():
    builder, kept = Builder(), []
    for layer in range(5 * ROWS):
        for part, size_bytes in (("attention", 128), ("mlp", 256)):
            module, state = f"layers.{layer}.{part}", builder.value(64)
            builder.storages[state] = Storage(64, Role.OPTIMIZER_STATE, f"{module}.weight.exp_avg")
            kept += [state, *builder.run(sizes=[size_bytes], module=module)]
    assert view(in_eager_order(*builder.finish(kept)))["pictures"][0]["owners"] == [
        ("layers.*.mlp", [0, 60 * 64, 0, 60 * 256, 0, 0]),
        ("layers.*.attention", [0, 60 * 64, 0, 60 * 128, 0, 0]),
    ]


def test_the_arenas_rectangles_do_not_overlap():
    rectangles = view(chain_case())["pictures"][1]["arena"]["rectangles"]
    assert len(rectangles) == 12  # four activations, four flowing gradients and four weight gradients
    for (x, width, y, height, *_), (u, other_width, v, other_height, *_) in combinations(rectangles, 2):
        assert x + width <= u or u + other_width <= x or y + height <= v or v + other_height <= y


def test_a_large_arena_is_drawn_small_and_as_full_as_it_is():
    builder, count = Builder(), 10 * NAMED_BLOCKS
    for value in reversed([builder.run(sizes=[64])[0] for _ in range(count)]):
        builder.run([value])
    found = view(in_eager_order(*builder.finish()))
    covered = sum(width * height for _, width, _, height, *_ in found["pictures"][1]["arena"]["rectangles"])
    assert covered / SCALE**2 == pytest.approx(0.5, abs=0.05)  # a stack that fills and then empties is a triangle
    assert len(json.dumps(found)) < 15_000


def test_a_step_that_takes_no_time_is_drawn_instruction_by_instruction():
    graph, costs = training_chain(2)
    free = replace(costs, operators=tuple(replace(cost, time_s=0.0) for cost in costs.operators))
    timed, untimed = (view(in_eager_order(graph, each))["pictures"][0] for each in (costs, free))
    assert untimed["layers"] == timed["layers"]
