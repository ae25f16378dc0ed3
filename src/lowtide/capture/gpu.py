"""What a recording of a CUDA step needs beyond a CPU one, also on a machine that has no GPU.

There the tensors are fake, so the graph can be costed by estimate, planned, and profiled elsewhere. PyTorch picks
an attention kernel by asking the GPU; with none to ask, the memory-efficient one is assumed, which takes most inputs.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from lowtide.capture import private
from lowtide.capture.calls import is_absent
from lowtide.capture.methods import StandIn, replaced
from lowtide.capture.recorder import Recorder

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@contextmanager
def guarding_gpu(recorder: Recorder) -> Iterator[None]:
    stand_ins: list[StandIn] = [
        (owner, name, _recurrent(recorder, getattr(owner, name))) for owner in private.RNN_OWNERS for name in _RECURRENT
    ]
    if not is_absent(recorder.builder.device):
        with replaced(stand_ins if torch.cuda.is_available() else []):
            yield
        return
    stand_ins += [
        (*private.CUDA_START, lambda: None),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
        (functional, "scaled_dot_product_attention", _attention(functional.scaled_dot_product_attention)),
    ]
    with private.without_driver(), replaced(stand_ins):
        yield


def _recurrent(recorder: Recorder, real: Callable[..., Any]) -> Callable[..., Any]:
    """Refused before it starts: cuDNN keeps a dropout state of its own, and would keep a fake one for eager to find."""

    def run(sequence: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if recorder in private.active_modes() and sequence.is_cuda and torch.backends.cudnn.enabled:
            recorder.refuse(
                "cuDNN's recurrent layers (LSTM, GRU, RNN) cannot be planned. "
                "Call the layer under torch.backends.cudnn.flags(enabled=False)"
            )
        return real(sequence, *args, **kwargs)

    return run


def _attention(real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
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
        if not query.is_cuda or query.dim() != 4 or query.dtype is torch.float64:
            return real(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
        query, key, value = (part.to(dtype) for part in (query, key, value))
        if enable_gqa:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        if attn_mask is not None:
            bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0.0, -math.inf)
            attn_mask = bias.to(dtype).expand(*query.shape[:3], key.shape[2])
        training = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        return private.efficient_attention(query, key, value, attn_mask, training, dropout_p, is_causal, scale=scale)[0]

    return attend
