"""The peer for language models: a loss that never holds all the logits, written by hand as Liger's is.

Each chunk of rows goes forward and backward at once, so no product is repeated, and its gradient overwrites its logits.
Its bits are not eager's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lowtide.core.errors import LowtideError

ROWS = 256
_IGNORED = -100


class NoLanguageHead(LowtideError):
    pass


def chunk_loss(model: Any, inputs: Mapping[str, Any]) -> None:
    """Changes the model, so that its forward returns the loss alone."""
    head = model.get_output_embeddings() if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")) else None
    if type(head) is not nn.Linear or head.bias is not None or "labels" not in inputs:
        raise NoLanguageHead("a chunked loss needs a causal language model whose head is one linear layer with no bias")
    if rescaling := [
        key for key, item in model.config.to_dict().items() if "logit" in key and item not in (None, 0, 1)
    ]:
        raise NoLanguageHead(f"the chunked loss does not know this model's {rescaling[0]}")

    def forward(labels: torch.Tensor, **given: Any) -> dict[str, torch.Tensor]:
        hidden, shifted = model.base_model(**given)[0], functional.pad(labels, (0, 1), value=_IGNORED)[:, 1:]
        return {"loss": _ChunkedLoss.apply(hidden.flatten(0, 1), head.weight, shifted.flatten())}

    model.forward = forward


def _loss_and_gradient_(logits: torch.Tensor, labels: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """These rows' share of the mean cross entropy. The logits become its gradient: the softmax, less 1 at the label."""
    shares, columns = ((labels != _IGNORED) / count)[:, None], labels.clamp(min=0)[:, None]
    picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, columns)
    sums = logits.exp_().sum(1, keepdim=True)
    logits.mul_(shares / sums).scatter_add_(1, columns, -shares)
    return (shares * (sums.log() - picked)).sum()


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        count, loss = (labels != _IGNORED).sum(), hidden.new_zeros((), dtype=torch.float32)
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        for rows, wanted, gradient in zip(*(each.split(ROWS) for each in (hidden, labels, of_hidden)), strict=True):
            logits = rows @ weight.t()
            precise = logits.float()
            loss += _loss_and_gradient_(precise, wanted, count)
            of_logits = logits.copy_(precise)
            gradient.copy_(of_logits @ weight)
            if of_weight is not None:
                of_weight.addmm_(of_logits.t().to(weight.dtype), rows.to(weight.dtype))
            del logits, precise, of_logits
        context.gradients = of_hidden, of_weight
        return loss

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(each if each is None else each.mul_(given[0]) for each in vars(context).pop("gradients")), None
