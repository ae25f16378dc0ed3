"""Finds the blocks of a model, as a user would choose them to checkpoint or to shard."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MARKED_BY_TRANSFORMERS = "GradientCheckpointingLayer"
_LONGEST_CHAIN_BLOCK = 8
_FEWEST_TO_SEGMENT = 3


def find_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, list[list[nn.Module]]]]:
    """Each block, or a flat `nn.Sequential` with the segments that it is cut into. None lies within another.

    A block is an item of a list, or is of a kind that recurs, or stands beside one. A stage, which is mostly lists of
    like blocks, is opened instead.
    """
    kinds = Counter(type(module) for module in model.modules())

    def within(parent: nn.Module) -> Iterator[tuple[nn.Module, list[list[nn.Module]]]]:
        if segments := _segments(parent):
            yield parent, segments
            return
        listed = isinstance(parent, _LISTS)
        among_blocks = listed or any(kinds[type(child)] > 1 and _is_deep(child) for child in parent.children())
        for child in filter(_has_parts, parent.children()):
            if isinstance(child, _LISTS):
                is_block = listed and _is_short_chain(child)
            else:
                marked = any(kind.__name__ == _MARKED_BY_TRANSFORMERS for kind in type(child).__mro__)
                is_block = marked or ((among_blocks or kinds[type(child)] > 1) and not _is_stage(child))
            yield from [(child, [])] if is_block and not _overwrites_input(child) else within(child)

    return within(model)


def _has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _weight(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _is_deep(module: nn.Module) -> bool:
    """More than one matrix or filter, and more than a list."""
    matrices = sum(parameter.dim() > 1 for parameter in module.parameters())
    return matrices > 1 and _has_parts(module) and not isinstance(module, _LISTS)


def _is_stage(module: nn.Module) -> bool:
    def is_stack(part: nn.Module) -> bool:
        blocks = Counter(type(item) for item in part.children() if _is_deep(item))
        return isinstance(part, _LISTS) and max(blocks.values(), default=0) > 1

    stacked = {parameter for part in filter(is_stack, module.modules()) for parameter in part.parameters()}
    return 2 * _weight(stacked) > _weight(module.parameters())


def _is_short_chain(module: nn.Module) -> bool:
    """A few layers in a row, such as a convolution, its norm and its activation."""
    chained = all(isinstance(part, nn.Sequential) for part in module.modules() if _has_parts(part))
    return chained and sum(not _has_parts(part) for part in module.modules()) <= _LONGEST_CHAIN_BLOCK


def _overwrites_input(module: nn.Module) -> bool:
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return getattr(module, "inplace", False) is True


def _segments(module: nn.Module) -> list[list[nn.Module]]:
    """About √n runs of a flat chain's n weighted layers (Chen et al., 2016). Each but the first starts at one."""
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
        return []
    layers = list(module)
    starts = [at for at, layer in enumerate(layers) if _weight(layer.parameters())]
    if any(map(_has_parts, layers)) or len(starts) < _FEWEST_TO_SEGMENT or _overwrites_input(module):
        return []
    cuts = [0, *starts[:: math.ceil(math.sqrt(len(starts)))][1:], len(layers)]
    return [layers[start:stop] for start, stop in itertools.pairwise(cuts)]
