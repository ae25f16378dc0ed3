"""Runs a training loop twice, eagerly and planned, and compares everything that can be observed, bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import keystr, tree_leaves_with_path

import lowtide
from lowtide.capture.trees import walk


@dataclass
class Loop:
    step: Callable
    state: tuple
    batches: list
    between: Callable = lambda index: None
    extra: Callable = field(default=lambda: None)


def mlp(width=32, depth=4, dropout=0.0):
    layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))]
    return nn.Sequential(*layers, nn.Linear(width, 4))


def batches(count=3, rows=256, width=32):
    return [(torch.randn(rows, width), torch.randint(0, 4, (rows,))) for _ in range(count)]


def training(optimizer, loss_of):
    def step(*batch, **named):
        loss = loss_of(*batch, **named)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def classifier(model=None, optimizer=None, data=None):
    model = model or mlp()
    optimizer = optimizer(model.parameters()) if optimizer else torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = training(optimizer, lambda x, y: functional.cross_entropy(model(x), y))
    return Loop(step, (model, optimizer), data or batches())


def snapshot(loop, results=()):
    grads = [p.grad for item in loop.state if isinstance(item, nn.Module) for p in item.parameters()]
    seen = {
        "results": results,
        "batches": [item for _, item, _ in walk(loop.batches) if torch.is_tensor(item)],
        "state": [item.state_dict() for item in loop.state],
        "grads": grads,
        "generator": torch.get_rng_state(),
        "extra": loop.extra(),
    }
    leaves = tree_leaves_with_path(seen)
    return [(keystr(path), leaf.detach().clone() if torch.is_tensor(leaf) else leaf) for path, leaf in leaves]


def as_bytes(tensor):
    """So that -0.0 is not 0.0, and a NaN equals itself."""
    dense = tensor.to_dense().resolve_conj().resolve_neg()
    return dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(found, expected):
    assert [path for path, _ in found] == [path for path, _ in expected]
    for (path, ours), (_, theirs) in zip(found, expected, strict=True):
        if torch.is_tensor(theirs):
            assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device), path
            assert torch.equal(as_bytes(ours), as_bytes(theirs)), f"{path}: {ours} instead of {theirs}"
        else:
            assert repr(ours) == repr(theirs), path


def run(make, wrap):
    torch.manual_seed(0)
    loop = make()
    step, results = wrap(loop), []
    for index, batch in enumerate(loop.batches):
        results.append(step(**batch) if isinstance(batch, dict) else step(*batch))
        loop.between(index)
    return snapshot(loop, results), step


def assert_trains_as_eager(make, **options):
    """Returns the planned step."""
    expected, _ = run(make, lambda loop: loop.step)
    found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, **{"timeout": 1, **options}))
    assert_same(found, expected)
    return step
