"""A model as one rank has it under `fully_shard` on each block and on the whole. It can be recorded, but not run."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lowtide.capture import patches
from lowtide.core.graph import Phase
from lowtide.distributed.collectives import Collectives, unseen_by_autograd
from lowtide.distributed.shards import packed
from lowtide.ir.gather import gather_shards
from lowtide.zoo.blocks import find_blocks


def shard(model: nn.Module, ranks: int) -> None:
    """The shards have no data. A weight that several blocks use belongs to the whole model."""
    blocks = [
        part
        for block, segments in dict(find_blocks(model)).items()
        for part in ([layer for layers in segments for layer in layers] or [block])
    ]
    slots = [
        (module, name, each)
        for module in model.modules()
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    uses, owners = Counter(each for *_, each in slots), {each: block for block in blocks for each in block.parameters()}
    groups, shards = dict[nn.Module, _Group](), dict[nn.Parameter, nn.Parameter]()
    for module, name, whole in slots:
        rows = (math.ceil(len(whole) / ranks), *whole.shape[1:]) if whole.dim() else (1,)
        setattr(
            module,
            name,
            shards.setdefault(whole, nn.Parameter(whole.new_empty(rows, device="meta"), whole.requires_grad)),
        )
        owner = owners.get(whole, model) if uses[whole] == 1 else model
        groups.setdefault(owner, _Group(ranks)).slots.append((module, name, whole.shape))
    for owner, group in groups.items():
        owner.register_forward_pre_hook(group.show_wholes)
        owner.register_forward_hook(group.show_shards, always_call=True)


class _Group:
    def __init__(self, ranks: int) -> None:
        self.slots: list[tuple[nn.Module, str, torch.Size]] = []
        self._ranks, self._shards = ranks, list[torch.Tensor]()

    def show_wholes(self, *_: object) -> None:
        self._shards = [getattr(module, name) for module, name, _ in self.slots]
        shapes = {each: shape for each, (*_, shape) in zip(self._shards, self.slots, strict=True)}
        wholes = dict(zip(shapes, _Gather.apply(self._ranks, list(shapes.values()), *shapes), strict=True))
        self._show([wholes[each] for each in self._shards])

    def show_shards(self, *_: object) -> None:
        self._show(self._shards)

    def _show(self, tensors: Sequence[torch.Tensor]) -> None:
        for (module, name, _), tensor in zip(self.slots, tensors, strict=False):
            vars(module)["_parameters"][name] = tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: int, shapes: list[torch.Size], *shards: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = [gather_shards(each.view(-1), str(at), ranks, each.dtype) for at, each in enumerate(shards)]
        wholes = [each.view(-1)[: shape.numel()].view(shape).detach() for each, shape in zip(rows, shapes, strict=True)]
        ctx.ranks, ctx.shapes = ranks, [each.shape for each in shards]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, own in zip(wholes, shards, strict=True) if not own.requires_grad))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step = patches.current()
        assert step
        found = {at: each for at, each in enumerate(gradients) if each is not None}
        counts, collectives = [ctx.shapes[at].numel() for at in found], Collectives(step.follower, ctx.ranks)
        with unseen_by_autograd(step.follower, Phase.BACKWARD):
            flat = packed(list(found.values()), counts, ctx.ranks, None)
            collectives.start("reduce_scatter", flat, _refuse, None)
            collectives.wait(flat)
            parts = dict(zip(found, flat[0].split(counts), strict=True))
            own = [parts[at].view(shape).clone() if at in parts else None for at, shape in enumerate(ctx.shapes)]
        return None, None, *own


def _refuse(_: torch.Tensor) -> None:
    raise AssertionError("the other ranks are not there")
