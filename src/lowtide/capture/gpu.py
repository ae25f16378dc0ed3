"""What a recording of a CUDA step needs beyond a CPU one, and a GPU's choice of kernels where there is no GPU.

Autograd needs a driver even for fake CUDA tensors. So with no GPU a step is recorded on the CPU's, and the two kernels
that change its memory most are assumed: fused dropout, and memory-efficient attention.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional

from lowtide.capture import private
from lowtide.capture.methods import StandIn, replaced
from lowtide.capture.recorder import Recorder

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_WAITS = (torch.cuda.Stream, "wait_stream"), (torch.cuda.Stream, "wait_event"), (torch.cuda.Event, "wait")


def guarding_gpu(recorder: Recorder) -> AbstractContextManager[None]:
    stand_ins: list[StandIn] = []
    if recorder.builder.device.type == "cuda":
        stand_ins += [
            (o, name, _recurrent(recorder, getattr(o, name))) for o in private.RNN_OWNERS for name in _RECURRENT
        ]
        stand_ins += [(owner, name, _waiting(recorder, getattr(owner, name))) for owner, name in _WAITS]
        # A GPU's foreach norm adds up in another order than its plain one, so a recording must choose as eager does.
        stand_ins.append((*private.FOREACH_TYPES, [*getattr(*private.FOREACH_TYPES), private.FakeTensor]))
    if recorder.builder.is_assumed:
        for name, assumed in (("scaled_dot_product_attention", _attention), ("dropout", _dropout)):
            stand_ins.append((functional, name, assumed(recorder, getattr(functional, name))))
    return replaced(stand_ins)


def _recurrent(recorder: Recorder, real: Callable[..., Any]) -> Callable[..., Any]:
    """Refused before it starts: cuDNN keeps a dropout state of its own, and would keep a fake one for eager to find."""

    def run(sequence: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        on_gpu = not recorder.builder.is_on_host(sequence)
        if recorder in private.active_modes() and on_gpu and torch.backends.cudnn.enabled:
            recorder.refuse(
                "cuDNN's recurrent layers (LSTM, GRU, RNN) cannot be planned. "
                "Call the layer under torch.backends.cudnn.flags(enabled=False)"
            )
        return real(sequence, *args, **kwargs)

    return run


def _waiting(recorder: Recorder, real: Callable[..., Any]) -> Callable[..., Any]:
    """A wait is no operator, so no later call would make it. PyTorch's own are for streams that a plan does not use."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if recorder in private.active_modes() and not caller.startswith(("torch.", "lowtide.")):
            recorder.refuse(f"a CUDA stream's {real.__name__} cannot be replayed. Wait before you call the step")
        return real(*args, **kwargs)

    return wait


def _dropout(recorder: Recorder, real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def drop(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        fused = recorder in private.active_modes() and training and 0 < p < 1 and not inplace
        return torch.native_dropout(input, p, True)[0] if fused else real(input, p, training, inplace)

    return drop


def _attention(recorder: Recorder, real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        if recorder not in private.active_modes() or query.dim() != 4 or query.dtype is torch.float64:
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

    return attend
