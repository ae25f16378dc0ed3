"""`x[mask]` as a kernel that is told how many places the mask chooses, so that its result's shape needs no data.

The positions, at 8 bytes for each dimension, are then only its workspace.
"""

import torch

TARGET = "lowtide.index_by_mask.default"


def _index_by_mask(tensor: torch.Tensor, mask: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    return torch.ops.aten.index.Tensor(tensor, [*[None] * dim, mask])


def _fake(tensor: torch.Tensor, mask: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    positions = mask.new_empty(count, dtype=torch.int64)
    return torch.ops.aten.index.Tensor(tensor, [*[None] * dim, *[positions] * mask.dim()])


_LIBRARY = torch.library.Library("lowtide", "FRAGMENT")
_LIBRARY.define("index_by_mask(Tensor tensor, Tensor mask, int dim, SymInt count) -> Tensor")
_LIBRARY.impl("index_by_mask", _index_by_mask, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::index_by_mask", _fake, lib=_LIBRARY)
