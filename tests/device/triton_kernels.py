"""A layer that launches its own Triton kernel, as Liger's do. It needs a GPU."""

import torch
import triton
from triton import language


@triton.jit
def _multiply(left, right, out, count, factor, block: language.constexpr):
    at = language.program_id(0) * block + language.arange(0, block)
    product = language.load(left + at, at < count) * language.load(right + at, at < count)
    language.store(out + at, product * factor, at < count)


@triton.jit
def multiply_through_integers(left, right, out, count, factor, block: language.constexpr):
    hidden = out.to(language.int64).to(language.pointer_type(language.float32))
    _inlined(left, right, hidden, count, factor, block)


_inlined = _multiply
tuned = triton.autotune([triton.Config({"block": size}) for size in (128, 256)], ["count"])(_multiply)


def multiply(left, right, factor=1.0):
    out = torch.empty_like(left)
    _multiply[(triton.cdiv(out.numel(), 256),)](left, right, out, out.numel(), factor, 256)
    return out


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return multiply(x, x)

    @staticmethod
    def backward(context, gradient):
        return 2 * multiply(gradient.contiguous(), context.saved_tensors[0])
