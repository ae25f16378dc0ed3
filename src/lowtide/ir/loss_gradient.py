"""The gradient of a cross entropy for some columns of the logits, with the bits that eager gives those columns.

Eager's kernel computes `incoming - exp(log_probability) * sum(incoming)` along a row, with an `exp` of its own. The
incoming gradient has one entry in each row, so that sum is exact wherever the entry stands. The same kernel can
therefore be given a few columns, with the entry among them. Importing this registers the operator.
"""

import torch
from torch import Tensor

from lowtide.ir.calls import Layout

TARGET = "lowtide.loss_gradient.default"
_TRIAL_ROWS = 8


def loss_gradient(log_probabilities: Tensor, entries: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
    """`entries` and `targets` are columns, with one number for each row. `classes` numbers the columns in turn."""
    places = targets - classes[:1]
    found = _backward(log_probabilities, entries, places * ((places > 0) & (places < len(classes))))
    # A row whose target is elsewhere has borrowed the first column.
    found[:, :1] = _backward(log_probabilities[:, :1].repeat(1, 2), entries, (places != 0).long())[:, :1]
    return found


def _backward(log_probabilities: Tensor, entries: Tensor, places: Tensor) -> Tensor:
    incoming = torch.zeros_like(log_probabilities).scatter_(1, places, entries)
    return torch.ops.aten._log_softmax_backward_data(incoming, log_probabilities, 1, incoming.dtype)


def agrees(whole: Layout, parts: list[Layout]) -> bool:
    """Whether a few rows of this width get eager's bits from their maximum and sum, in each of these slices."""
    generator, width = torch.Generator().manual_seed(0), whole.shape[1]
    logits, entries = (
        (3 * torch.randn(_TRIAL_ROWS, count, generator=generator)).to(whole.device, getattr(torch, whole.dtype))
        for count in (width, 1)
    )
    targets = torch.linspace(0, width - 1, _TRIAL_ROWS, device=whole.device).long()[:, None]
    log_probabilities = logits.log_softmax(1)
    expected = _backward(log_probabilities, entries, targets)
    redone = (logits - logits.amax(1, keepdim=True)) + log_probabilities.amax(1, keepdim=True)
    for part in parts:
        classes = torch.arange(part.offset, part.offset + part.shape[1], device=whole.device)
        if not torch.equal(loss_gradient(redone[:, classes], entries, targets, classes), expected[:, classes]):
            return False
    return True


_LIBRARY = torch.library.Library("lowtide", "FRAGMENT")
_LIBRARY.define("loss_gradient(Tensor log_probabilities, Tensor entries, Tensor targets, Tensor classes) -> Tensor")
_LIBRARY.impl("loss_gradient", loss_gradient, "CompositeExplicitAutograd")
