"""Scenarios that every rank runs under torchrun. Each raises if it fails; the outcomes go to a file for each rank."""

import json
import os
import sys
import tempfile
import threading
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.core.describe import as_json
from lowtide.device.arena import arena
from lowtide.distributed import reducer
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, classifier, mlp, snapshot, training

RANK = int(os.environ.get("RANK", 0))
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def wrapped(model=lambda: mlp(depth=2), optimizer=None, count=3, **options):
    """The ranks start with other weights, and see other data."""
    torch.manual_seed(RANK)
    ddp = DistributedDataParallel(model(), **{"bucket_cap_mb": 0.003, **options})
    return classifier(ddp, optimizer, batches(count, rows=64))


def normed():
    return nn.Sequential(nn.Linear(32, 30), nn.BatchNorm1d(30), nn.Dropout(0.2), nn.Linear(30, 4))


def planned(loop, **options):
    return lowtide.optimize(loop.step, *loop.state, **{"timeout": 1, **options})


def from_all(item):
    found = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, item)
    return found


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(32, 8), nn.ModuleList(nn.Linear(8, 4) for _ in range(3))

    def forward(self, x, head=0):
        return self.heads[head](self.body(x))


@scenario
def the_reducer_goes_before_the_first_forward():
    """It holds the nodes that add up gradients, which on a GPU belong to the stream that it was built on."""
    loop, seen = wrapped(), []
    ddp, weight = loop.state[0], loop.state[0].module[0].weight
    torch.autograd.graph.get_gradient_edge(weight).node.metadata["made for"] = "the reducer"
    ddp.module.register_forward_pre_hook(
        lambda *_: seen.append(torch.autograd.graph.get_gradient_edge(weight).node.metadata)
    )
    lowtide.optimize(lambda x, _: ddp(x).sum().backward(), ddp, timeout=1)(*loop.batches[0])
    assert seen == [{}]


@scenario
def a_hook_may_start_a_thread_while_a_bucket_is_on_its_way():
    def make():
        loop = wrapped()
        loop.state[0].module[0].weight.register_hook(lambda _: threading.Thread().start())
        return loop

    assert_trains_as_eager(make)


@scenario
def state_at_home_keeps_the_bits_of_plain_ddp():
    for move, options in ((lowtide.offload, {}), (lambda model: model, {"gradient_as_bucket_view": True})):
        make = partial(
            wrapped, lambda move=move: move(nn.Sequential(nn.Linear(32, 256), mlp(256, 12))), torch.optim.Adam
        )
        step = assert_trains_as_eager(partial(make, bucket_cap_mb=0.3, **options), budget="7MiB", spill=True)
        assert step.plan.home_bytes > 2 * 2**20


@scenario
def a_head_in_tiles_keeps_the_bits_of_plain_ddp():
    def make():
        loop = wrapped(lambda: nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 2048)), torch.optim.AdamW)
        loop.batches = batches(rows=512)
        return loop

    assert assert_trains_as_eager(make, budget="55%", timeout=4).plan.tiled_operators


@scenario
def trains_with_the_bits_of_plain_ddp_under_a_budget_and_inside_the_arena():
    def make():
        loop = wrapped(lambda: nn.Sequential(mlp(depth=3, dropout=0.1)[:-1], normed()), torch.optim.AdamW)
        loop.batches = batches(rows=512)
        return loop

    step = assert_trains_as_eager(make, budget="70%", timeout=20)
    assert step.plan.recomputed_operators
    assert from_all(as_json(step.plan)) == [as_json(step.plan)] * 2
    missed_bytes = arena().missed_bytes
    step(*batches(1, rows=512)[0])
    assert arena().missed_bytes - missed_bytes < 1024  # wrapped scalars


@scenario
def ranks_with_other_threads_and_stored_plans_agree_on_one_plan():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if RANK:
            patch.setattr("lowtide.formats.files.cache_folder", lambda _: Path(folder))
        torch.set_num_threads(1 + RANK)
        try:
            step = assert_trains_as_eager(lambda: wrapped(normed))
        finally:
            torch.set_num_threads(1)
    assert from_all(as_json(step.plan)) == [as_json(step.plan)] * 2


@scenario
def accumulates_with_no_sync_inside_the_step_and_clips():
    def make():
        loop = wrapped(normed, gradient_as_bucket_view=True)
        ddp, optimizer = loop.state

        def step(x, y):
            with ddp.no_sync():
                functional.cross_entropy(ddp(x[:20]), y[:20]).backward()
            functional.cross_entropy(ddp(x[20:]), y[20:]).backward()
            norm = nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            return norm

        return Loop(step, loop.state, loop.batches)

    assert_trains_as_eager(make)


def accumulating(plain_calls, static=False, **options):
    """`no_sync` around every other call, and the optimizer outside. Some calls go to plain DDP."""

    def train(plain):
        loop = wrapped(normed, count=8, **options)
        ddp, optimizer = loop.state
        forward = ddp.forward  # bound before any capture, as wrappers do
        eager = lambda x, y: functional.cross_entropy(forward(x), y).backward()  # noqa: E731
        step = lowtide.optimize(eager, ddp, timeout=1, static=static)
        for at, batch in enumerate(loop.batches):
            with nullcontext() if at % 2 else ddp.no_sync():
                (eager if at in plain else step)(*batch)
            if at % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
        return snapshot(loop)

    assert_same(train(plain_calls), train(range(8)))


@scenario
def accumulates_with_no_sync_around_the_step():
    accumulating(())
    accumulating((), static=True)


@scenario
def plain_steps_mix_with_planned_ones():
    accumulating((0, 1, 2, 5, 6, 7), gradient_as_bucket_view=True)


@scenario
def a_short_last_batch_on_one_rank_gets_its_own_plan():
    def make():
        loop = wrapped(count=4)
        loop.batches[2] = tuple(part[: 64 - 9 * RANK] for part in loop.batches[2])
        return loop

    assert_trains_as_eager(make)


@scenario
def evaluation_takes_the_first_ranks_buffers_once_and_then_needs_no_other_rank():
    def evaluate(wrap):
        loop = wrapped(normed)
        ddp, x = loop.state[0], loop.batches[0][0]
        loop.step(*loop.batches[0])
        infer = wrap(ddp.eval())
        results = [infer(x) for _ in range(2 + RANK)]
        ddp.train()
        return snapshot(loop, [*results, *(loop.step(*batch) for batch in loop.batches)])

    assert_same(evaluate(partial(lowtide.optimize, timeout=1)), evaluate(lambda ddp: torch.no_grad()(ddp.forward)))


@scenario
def parameters_that_no_rank_uses_keep_no_gradient():
    for option in ("find_unused_parameters", "static_graph"):
        assert_trains_as_eager(lambda option=option: wrapped(Heads, **{option: True}))


@scenario
def a_plain_step_averages_what_a_planned_one_accumulated_in_a_parameter_that_it_leaves_unused():
    def train(wrap):
        loop = wrapped(Heads, find_unused_parameters=True)
        ddp, (x, _) = loop.state[0], loop.batches[0]
        with ddp.no_sync():
            wrap(lambda: ddp(x, 1).sum().backward(), ddp)()
        ddp(x, 0).sum().backward()
        return snapshot(loop)

    assert_same(train(lowtide.optimize), train(lambda step, _: step))


@scenario
def the_steps_own_all_reduce_and_reentrant_checkpoints_work():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    def make():
        loop = wrapped(lambda: Checkpointed(nn.Linear(32, 32), mlp(depth=1)))

        def step(x, y):
            loss = loop.step(x, y)
            largest = loss.clone()
            distributed.all_reduce(loss)
            distributed.all_reduce(largest, distributed.ReduceOp.MAX, async_op=True).wait()
            return loss.item() / 2, largest

        return Loop(step, loop.state, loop.batches)

    assert_trains_as_eager(make)


@scenario
def a_subgroup_involves_only_its_own_ranks():
    own, both = [distributed.new_group([rank]) for rank in range(2)][RANK], distributed.new_group([0, 1])
    assert_trains_as_eager(lambda: wrapped(count=2 + RANK, process_group=own))
    assert_trains_as_eager(lambda: wrapped(process_group=both))


@scenario
def the_buckets_of_ddp_are_freed_and_count_in_eagers_peak():
    loop = wrapped(optimizer=partial(torch.optim.SGD, lr=0.1))
    ddp, alone = loop.state[0], classifier(mlp(depth=2), partial(torch.optim.SGD, lr=0.1))
    steps = planned(loop), planned(alone)
    for step in steps:
        step(*loop.batches[0])
    assert reducer.is_dropped(ddp)
    gradient_bytes = sum(parameter.nbytes for parameter in ddp.parameters())
    assert steps[0].plan.eager_peak_bytes >= steps[1].plan.eager_peak_bytes + gradient_bytes


def assert_refused(loop, step, kind, words):
    """On this rank too, with nothing changed, and with the group still in step."""
    before = snapshot(loop)
    with pytest.raises(kind, match=words) as caught:
        step(*loop.batches[0])
    assert_same(snapshot(loop), before)
    assert from_all(RANK) == [0, 1]
    return caught.value


@scenario
def a_budget_that_one_rank_cannot_meet_is_refused_on_all_and_its_minimum_works():
    loop = wrapped()
    error = assert_refused(loop, planned(loop, budget=100 if RANK else None), lowtide.BudgetError, "no plan can fit")
    assert from_all(error.minimum_bytes) == [error.minimum_bytes] * 2
    assert_trains_as_eager(wrapped, budget=error.minimum_bytes)


@scenario
def a_refusal_on_one_rank_ends_the_call_on_all_and_plain_ddp_can_go_on():
    def train(refuse):
        loop = wrapped()
        for batch in loop.batches:
            loop.step(*batch)
        if refuse:
            branching = lambda x, y: (RANK and x.sum() > 1e9) or loop.step(x, y)  # noqa: E731
            step = lowtide.optimize(branching, *loop.state, timeout=1, static=True)
            assert_refused(loop, step, lowtide.CaptureError, "ranks.py.*reads a tensor's value")
        return snapshot(loop, [loop.step(*batch) for batch in loop.batches])

    assert_same(train(refuse=True), train(refuse=False))


@scenario
def plain_ddp_with_sparse_embeddings_goes_on_after_a_refusal():
    def train(refuse):
        loop = wrapped(lambda: nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 4)), torch.optim.SGD)
        loop.batches = [(torch.randint(50, (9,)), torch.randint(4, (9,))) for _ in range(3)]
        if refuse:
            assert_refused(loop, planned(loop), lowtide.CaptureError, "sparse embeddings")
        return snapshot(loop, [loop.step(*batch) for batch in loop.batches])

    assert_same(train(refuse=True), train(refuse=False))


@scenario
def ranks_read_values_and_gather_inside_the_step():
    def make():
        loop = wrapped(normed, count=4)
        ddp, optimizer = loop.state

        def step(x, y):
            loss = functional.cross_entropy(ddp(x), y)
            text = f"{loss:.3f}" if RANK else ""
            loss.backward()
            losses = [torch.empty(1), torch.empty(1)]
            distributed.all_gather(losses, loss.detach().view(1))
            if nn.utils.clip_grad_norm_(ddp.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            return text, losses

        return Loop(step, loop.state, loop.batches)

    assert_trains_as_eager(make)


@scenario
def a_static_step_averages_and_broadcasts_at_every_call():
    assert_trains_as_eager(lambda: wrapped(normed, count=5), static=True)


@scenario
def what_cannot_be_planned_is_refused_by_name():
    def refused(words, loop, step=None, state=None):
        step = lowtide.optimize(step or loop.step, *(state or loop.state), timeout=1)
        assert_refused(loop, step, lowtide.CaptureError, words)

    loop = wrapped()
    ddp, optimizer = loop.state
    refused("Pass the wrapper, not its .module", loop, state=(ddp.module, optimizer))
    with ddp.join(enable=True):
        refused("Join", loop)
    refused("find_unused_parameters=True", wrapped(Heads))
    loop = wrapped(Heads, find_unused_parameters=True)
    by_rank = training(loop.state[1], lambda x, y: functional.cross_entropy(loop.state[0](x, RANK), y))
    refused("ranks 0 and 1 would communicate differently", loop, by_rank)
    loop = wrapped()
    step = planned(loop)
    step(*loop.batches[0])
    loop.state[0].register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_refused(loop, step, lowtide.CaptureError, "communication hook")


@scenario
def sharding_is_refused_by_name():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2,))
    for name, model in (
        ("FSDP1", FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))),
        ("tensor parallelism", parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())),
    ):
        with pytest.raises(lowtide.CaptureError, match=name):
            lowtide.optimize(model)


def any_number_of_ranks_get_the_bits_of_ddp():
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, {"bucket_cap_mb": None}):
        make = partial(wrapped, lambda: nn.Sequential(mlp(depth=3)[:-1], normed()), count=4, **options)
        assert_trains_as_eager(make, timeout=0.2)
    assert_trains_as_eager(make, timeout=0.2, static=True)


def main(folder, names, functions):
    distributed.init_process_group("gloo", timeout=timedelta(seconds=200))
    outcomes = {}
    for name in names:
        try:
            functions[name]()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        finally:
            Path(folder, f"{RANK}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or SCENARIOS, globals())
