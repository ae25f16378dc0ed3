"""Scenarios for `fully_shard`, each beside plain FSDP2. Every rank runs them under torchrun, as those in ranks.py."""

import os
import sys
import tempfile
import time
from functools import partial

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide import private
from lowtide.distributed import links, turns
from tests.distributed.ranks import RANK, from_all, main
from tests.loops import assert_same, batches, mlp

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def sharded(model=None, parts=None, **options):
    """The ranks then see other data."""
    model = model or nn.Sequential(*(mlp(130, 1, 0.1)[:-1] for _ in range(4)), nn.Linear(130, 5))
    options.setdefault("mesh", init_device_mesh("cpu", (distributed.get_world_size(),)))
    for part in (*(parts(model) if parts else model[:-1]), model):
        fully_shard(part, **options)
    torch.manual_seed(1 + RANK)
    return model


def data(rows=(64, 64, 64), width=130):
    return [batches(1, count, width)[0] for count in rows]


def clipped(model, optimizer, x, y):
    functional.cross_entropy(model(x).float(), y).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm.full_tensor()


def unclipped(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := functional.cross_entropy(model(x), y)).backward()
    optimizer.step()
    return loss.detach()


def seen(*things):
    leaves = (each.to_local() if isinstance(each, DTensor) else each for each in tree_leaves(things))
    return [(str(at), each.detach().clone() if torch.is_tensor(each) else each) for at, each in enumerate(leaves)]


def as_plain(step=clipped, make=sharded, inputs=data, optimizer=torch.optim.AdamW, plain_calls=(), **options):
    """Returns the planned step."""
    found, steps = [], []
    for is_planned in (True, False):  # so that it meets DTensor's caches empty
        torch.manual_seed(0)
        model = make()
        own = optimizer([each for each in model.parameters() if each.requires_grad])
        plain = partial(step, model, own)
        planned = lowtide.optimize(plain, model, own, **{"budget": "min", "timeout": 0.3, **options})
        results = [(planned if is_planned and at not in plain_calls else plain)(*x) for at, x in enumerate(inputs())]
        gradients = [each.grad for each in model.parameters()]
        found.append(seen(results, model.state_dict(), own.state_dict(), gradients, torch.get_rng_state()))
        steps.append(planned)
    assert_same(*found)
    return steps[0]


@scenario
def any_number_of_ranks_get_the_bits_of_fsdp():
    as_plain()
    as_plain(unclipped, optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9), budget=None)


@scenario
def a_tight_budget_gathers_again_and_a_roomy_one_does_not():
    def deep():
        return sharded(nn.Sequential(*(nn.Linear(130, 130) for _ in range(15)), nn.Linear(130, 5)))

    def gathers(budget):
        step = as_plain(unclipped, deep, partial(data, (4, 4)), torch.optim.SGD, budget=budget)
        return sum("gather_shards" in line for line in step.listing().splitlines())

    assert gathers("100MiB") == 32 < gathers("min")


@scenario
def ranks_with_other_lengths_and_plans_lend_each_other_their_shards():
    lent, real = [], turns.Turns._in_pieces
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns.Turns, "_in_pieces", lambda *args: (lent.append(args[2] is None), real(*args)))
        patch.setattr(turns, "PIECE_BYTES", 10_000)
        as_plain(unclipped, inputs=partial(data, (4, 4 + 300 * RANK, 5)), budget="min" if RANK else "100MiB")
    assert any(map(any, from_all(lent)))


@scenario
def gathers_begin_ahead_within_their_room_and_before_the_reduction_that_would_hold_them_up():
    def deep():
        return sharded(nn.Sequential(*(nn.Linear(130, 130) for _ in range(15)), nn.Linear(130, 5)))

    def noting(real, held):
        return lambda own, *args: (real(own, *args), held.append(sum(x.nbytes for _, x, _ in own._ahead)))[0]

    def reducing(own, start):
        return reduce(own, noting(lambda _: start(), at_reductions).__get__(own))

    held, at_reductions, reduce, block_bytes = [], [], turns.Turns.reduce, 131 * 130 * 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns.Turns, "_begin", noting(turns.Turns._begin, held))
        patch.setattr(turns.Turns, "reduce", reducing)
        patch.setattr("lowtide.distributed.shards._AHEAD_SHARE", 1)
        as_plain(unclipped, deep, partial(data, (4, 4)), torch.optim.SGD, budget="1.5MiB")
    assert max(held) == block_bytes and max(at_reductions) >= 130 * 130 * 4


@scenario
def no_view_that_the_backend_still_has_holds_the_plans_bytes():
    for count in (10, 100_000):
        for start in (links.gather, partial(links.reduce_scatter, operation=distributed.ReduceOp.SUM)):
            with private.bare_dispatch():
                (running := start(rows := torch.ones(2, count), distributed.group.WORLD)).wait()
            assert running.works and private.tensor_count(private.storage_of(rows)) == 1


@scenario
def spills_and_a_branch_that_one_rank_takes():
    def make():
        model = sharded()
        model[1].register_forward_hook(lambda _, __, out: out.tanh() * 2 if RANK else None)
        return model

    as_plain(make=make, inputs=partial(data, (600, 600)), optimizer=partial(torch.optim.AdamW, fused=True), spill=True)


@scenario
def policies_keep_their_bits():
    for dtypes in ((torch.bfloat16, torch.float32), (torch.bfloat16, None), (None, torch.float16)):
        as_plain(make=partial(sharded, mp_policy=MixedPrecisionPolicy(*dtypes)))
    as_plain(make=partial(sharded, reshard_after_forward=False))


@scenario
def gradients_accumulate_with_and_without_sync_and_plain_steps_come_between():
    def step(skips_sync, model, optimizer, x, y, is_last):
        model.set_requires_gradient_sync(is_last or not skips_sync)
        return clipped(model, optimizer, x, y) if is_last else functional.cross_entropy(model(x).float(), y).backward()

    def inputs():
        return [(*batch, at % 3 == 2) for at, batch in enumerate(data([16] * 6))]

    mixed = partial(sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for skips_sync, make, plain_calls in ((False, sharded, (4,)), (True, sharded, (1, 5)), (True, mixed, (3,))):
        as_plain(partial(step, skips_sync), make, inputs, plain_calls=plain_calls)


@scenario
def one_rank_alone_reads_its_loss_and_is_slow():
    def step(model, optimizer, x, y):
        loss = functional.cross_entropy(model(x), y)
        before = RANK and (time.sleep(0.2), loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return before, RANK or loss.item()

    as_plain(step)


@scenario
def two_updates_in_one_call_and_checkpointed_blocks():
    def make():
        model = sharded()
        for block in model[:-1]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        return model

    as_plain(lambda *args: [unclipped(*args), unclipped(*args)], make)


@scenario
def a_teacher_follows_its_student_within_the_step():
    def make():
        return nn.ModuleList([sharded(), sharded().requires_grad_(False)])

    def step(models, optimizer, x, _):
        with torch.no_grad():
            target = models[1](x)
        models[1].reshard()
        functional.mse_loss(models[0](x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(models[1].parameters()), list(models[0].parameters()), 0.1)

    as_plain(step, make, partial(data, (8, 8 + 200 * RANK)))


@scenario
def a_language_model_with_tied_weights_or_adapters():
    def make(lora):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 101}
        config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes)
        layers = (model := transformers.LlamaForCausalLM(config)).model.layers
        adapters = peft.LoraConfig(r=1, target_modules="all-linear")
        return sharded(peft.get_peft_model(model, adapters) if lora else model, lambda _: layers)

    def step(model, optimizer, x):
        model(input_ids=x, labels=x).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    for lora in (False, True):
        as_plain(step, partial(make, lora), lambda: [(torch.randint(101, (2, 9 + RANK)),) for _ in range(3)])


@scenario
def a_run_resumes_from_a_distributed_checkpoint():
    with tempfile.TemporaryDirectory() as own:
        folder, found = from_all(own)[0], []
        for resumes in (False, True):
            torch.manual_seed(0)
            model = sharded(nn.Sequential(nn.Linear(130, 33), nn.Linear(33, 5)))
            optimizer, (first, second, _) = torch.optim.AdamW(model.parameters()), data()
            step = lowtide.optimize(partial(clipped, model, optimizer), model, optimizer, timeout=0.3)
            step(*(second if resumes else first))
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            (dcp.load if resumes else dcp.save)(state, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            found.append(seen(step(*second), model.state_dict()))
        assert_same(*found)
        distributed.barrier()


@scenario
def a_refusal_on_one_rank_is_raised_on_all_and_changes_no_shard():
    found = []
    for is_refused in (False, True):
        torch.manual_seed(0)
        model = sharded()
        optimizer, (first, second, _) = torch.optim.AdamW(model.parameters()), data()
        step = partial(clipped, model, optimizer)
        step(*first)
        if is_refused:
            with pytest.raises(lowtide.BudgetError, match="no plan") as refusal:
                lowtide.optimize(step, model, optimizer, budget=1000 if RANK else "1GiB", timeout=0.1)(*second)
            assert str(refusal.value).count("as before the call") == 1
        found.append(seen(step(*second), model.state_dict(), optimizer.state_dict()))
    assert_same(*found)


@scenario
def the_budget_that_a_refusal_names_will_do_with_no_room_for_gathers():
    options = {"step": unclipped, "inputs": partial(data, (64, 64)), "optimizer": torch.optim.SGD}
    with pytest.raises(lowtide.BudgetError) as refusal:
        as_plain(budget=1000, **options)
    least_bytes = refusal.value.minimum_bytes
    step = as_plain(budget=least_bytes, **options)
    assert step.plan.arena_peak_bytes <= least_bytes


@scenario
def a_model_that_is_sharded_too_late_or_not_passed_is_refused():
    model = nn.Sequential(nn.Linear(130, 130), nn.Linear(130, 5))
    step = lowtide.optimize(model, model)
    optimizer = torch.optim.SGD(sharded(model).parameters())
    with pytest.raises(lowtide.CaptureError, match="Shard the model first"):
        step(torch.ones(2, 130))
    with pytest.raises(lowtide.CaptureError, match="not passed"):
        lowtide.optimize(partial(unclipped, model, optimizer), optimizer)


@scenario
def what_cannot_be_planned_is_refused_by_name():
    def changing(model, x):
        model(x)
        with torch.no_grad():
            next(model[0].parameters()).mul_(2)

    def hooked(change):
        model = sharded()
        model[1][0].register_forward_pre_hook(lambda layer, _: (change(layer.weight), None)[1])
        return model

    x, square = torch.ones(2, 130), partial(nn.Sequential, nn.Linear(130, 130), nn.Linear(130, 130))
    for words, model, step, options in (
        ("CPUOffloadPolicy", sharded(offload_policy=CPUOffloadPolicy(pin_memory=False)), None, {}),
        ("another dimension", sharded(square(), shard_placement_fn=lambda p: Shard(p.dim() - 1)), None, {}),
        ("static=True", sharded(), None, {"static": True}),
        ("changes a sharded weight", sharded(), changing, {}),
        ("gathered weight", hooked(lambda weight: weight.data.clamp_(0, 1)), lambda m, x: m(x).sum().backward(), {}),
        ("gathered weight", hooked(lambda weight: setattr(weight, "data", weight.data * 2)), None, {}),
    ):
        with pytest.raises(lowtide.CaptureError, match=words):
            lowtide.optimize(partial(step, model) if step else model, model, **options)(x)


def a_rank_that_dies_ends_the_others_call_with_their_shards_unchanged():
    model = sharded()
    optimizer, (first, second, _) = torch.optim.AdamW(model.parameters()), data()
    step = lowtide.optimize(partial(clipped, model, optimizer), model, optimizer, timeout=0.1)
    step(*first)
    before = seen(model.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        if RANK:  # with no farewell, in the middle of its plan
            patch.setattr(turns.Turns, "reduce", lambda *_: os._exit(0))
        with pytest.raises(RuntimeError, match=r"(?i)connection"):
            step(*second)
    assert_same(seen(model.state_dict()), before)


def hybrid_sharding_keeps_its_bits():
    def step(model, optimizer, x, y):
        model.set_requires_all_reduce(False)
        functional.cross_entropy(model(x), y).backward()
        model.set_requires_all_reduce(True)
        return clipped(model, optimizer, x, y)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    as_plain(step, partial(sharded, mesh=mesh), partial(data, (8, 8)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or SCENARIOS, globals())
