"""A GPU's choice of kernels, where there is no GPU.

Autograd needs a driver even for CUDA tensors with no data. So with no GPU a step is recorded on the CPU, and the two
kernels that change its memory most are assumed: fused dropout, and memory-efficient attention.
"""

import math
from collections.abc import Callable

import torch

from lowtide import private


def dropout(
    real: Callable[..., torch.Tensor], input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if fused else real(input, p, training, inplace)


def attention(
    real: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if query.dim() != 4 or query.dtype is torch.float64:
        return real(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = (part.to(dtype) for part in (query, key, value))
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    if attn_mask is not None:
        bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0.0, -math.inf)
        attn_mask = bias.to(dtype).expand(*query.shape[:3], key.shape[2])
    training = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
    return private.efficient_attention(query, key, value, attn_mask, training, dropout_p, is_causal, scale=scale)[0]
