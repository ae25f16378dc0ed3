"""PyTorch's own samples of its operators, modules and optimizers, as loops that run both eagerly and planned."""

import copy
import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import lowtide
from tests.databases.wasteful import wasteful_plan
from tests.loops import Loop, assert_same, run

# Importing them would forbid setting `torch.backends` flags for good.
with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

KINDS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "complex64": torch.complex64, "autocast": torch.float32}
CALLS = 2
"""The first is followed in Python, and the second by the compiled tracker."""
TOGETHER = 12
"""So many samples of one operator share a step, since planning takes longer than they do."""


@dataclass(frozen=True)
class Case:
    name: str
    loops: Callable
    """Gives a function for each sample, which makes its loop afresh."""


def every_case():
    found = []
    for kind, dtype in KINDS.items():
        for op in op_db:
            if dtype in op.supported_dtypes("cpu") and "empty" not in op.name:  # whose values are whatever was there
                found.append(Case(f"op/{op.full_name}/{kind}", partial(operator_loops, op, kind)))
        for info in module_db:
            if not info.is_lazy and not (dtype.is_complex and dtype not in info.supported_dtypes("cpu")):
                found.append(Case(f"module/{info.name}/{kind}", partial(module_loops, info, kind)))
        for info in optim_db:
            if kind != "autocast" and (info.supports_complex or not dtype.is_complex):
                found.append(Case(f"optim/{info.name}/{kind}", partial(optimizer_loops, info, dtype)))
    return found


def check(case, most=None):
    """Returns how many loops gave eager's bits. One that eager cannot run, or repeat, is left out."""
    torch.manual_seed(0)
    count = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for make in list(islice(case.loops(), most)):
            gc.collect()
            gc.freeze()  # so that no first call has to look through all of the databases
            if (expected := eagerly(make)) is not None:
                for budget in (None, "min"):
                    assert_same(run(make, partial(planned, budget=budget))[0], expected)
                with patch("lowtide.planning.plan.make_plan", wasteful_plan):
                    assert_same(run(make, partial(planned, timeout=0.011))[0], expected)  # stored apart from the others
                count += 1
    return count


def planned(loop, budget=None, timeout=0.01):
    return lowtide.optimize(loop.step, *loop.state, budget=budget, timeout=timeout)


def eagerly(make):
    try:
        first, second = (run(make, lambda loop: loop.step)[0] for _ in range(2))
        assert_same(first, second)
    except Exception:  # noqa: BLE001
        return None
    return first


def fresh(tensor):
    """A new leaf with the same layout."""
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


def computed(tensor):
    """So that a plan may drop it, make it again, or write over it."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_conj()
    return tensor.clone() if is_dense and torch.empty_like(tensor).stride() == tensor.stride() else tensor


def forward_and_backward(function, kind, given, parameters=()):
    args, kwargs = tree_map_only(torch.Tensor, computed, given)
    with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
        results = tree_leaves(function(*args, **kwargs))
    del args, kwargs
    ends = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    starts = [each for each in (*tree_leaves(given), *parameters) if torch.is_tensor(each) and each.requires_grad]
    gradients = ()
    if ends and starts:
        gradients = torch.autograd.grad(ends, starts, [(each.detach() * 2) for each in ends], allow_unused=True)
    return [described(each) for each in (*results, *gradients)]


def described(item):
    if not torch.is_tensor(item):
        return item
    if item.layout is not torch.strided:
        return item.detach()
    return item.detach(), [
        step for size, step in zip(item.shape, item.stride(), strict=True) if size > 1 and item.numel()
    ]


def in_groups(loop_of, samples):
    good = (each for each in samples if eagerly(partial(loop_of, [each])) is not None)
    while some := list(islice(good, TOGETHER)):
        yield partial(loop_of, some)


def operator_loops(op, kind):
    dtype = KINDS[kind]
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = [((each.input, *each.args), each.kwargs) for each in op.sample_inputs("cpu", dtype, learns)]
    by_name = lambda *args, **kwargs: getattr(torch, op.name)(*args, **kwargs)  # noqa: E731  (as a step would call it)
    variants = [
        by_name if op.op is getattr(torch, op.name, None) else op.op,
        *([op.inplace_variant] if op.inplace_variant and kind != "autocast" else []),
    ]

    def loop_of(function, some):
        step = lambda given: [forward_and_backward(function, kind, each) for each in given]  # noqa: E731
        return Loop(step, (), [(tree_map_only(torch.Tensor, fresh, some),) for _ in range(CALLS)])

    for function in variants:
        yield from in_groups(partial(loop_of, function), samples)


def module_loops(info, kind):
    def loop_of(training, some):
        made = [
            (copy.deepcopy(each.constructor_input.args), copy.deepcopy(each.constructor_input.kwargs)) for each in some
        ]
        modules = [info.module_cls(*args, **kwargs).to(KINDS[kind]).train(training) for args, kwargs in made]

        def step(given):
            return [
                forward_and_backward(m, kind, each, [*m.parameters()]) for m, each in zip(modules, given, strict=True)
            ]

        given = [(each.forward_input.args, each.forward_input.kwargs) for each in some]
        return Loop(step, modules, [(tree_map_only(torch.Tensor, fresh, given),) for _ in range(CALLS)])

    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        try:
            samples = info.module_inputs_func(info, "cpu", KINDS[kind], requires_grad=True, training=training)
        except (RuntimeError, TypeError, ValueError):  # it has none of this type
            return
        yield from in_groups(partial(loop_of, training), [each for each in samples if each.forward_input])


def optimizer_loops(info, dtype):
    def loop_of(options):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False, dtype=dtype) for _ in range(2)))
        if info.only_supports_sparse_grads:
            model = torch.nn.Embedding(8, 8, sparse=True, dtype=dtype)
        brief = {"max_iter": 3} if info.step_requires_closure else {}  # each of its rounds reads several values
        optimizer = info.optim_cls(model.parameters(), **copy.deepcopy(options | brief))

        def closure(x):
            optimizer.zero_grad()
            (loss := model(x).abs().square().mean()).backward()
            return loss.detach()

        draw = (
            partial(torch.randint, 8, (4,))
            if info.only_supports_sparse_grads
            else partial(torch.randn, 4, 8, dtype=dtype)
        )
        return Loop(
            lambda x: optimizer.step(partial(closure, x)), (model, optimizer), [(draw(),) for _ in range(CALLS + 1)]
        )

    ways = chain([{}], ({way: True} for way in info.supported_impls))
    for way in ways:
        yield from (partial(loop_of, each.kwargs | way) for each in info.optim_inputs_func(device="cpu", dtype=dtype))
