"""A layer that launches its own Triton kernel, as Liger's do. It needs a GPU."""

import torch
import triton
from triton import language


@triton.jit
def _multiply(left, right, out, count, block: language.constexpr):
    at = language.program_id(0) * block + language.arange(0, block)
    language.store(out + at, language.load(left + at, at < count) * language.load(right + at, at < count), at < count)


def multiply(left, right):
    out = torch.empty_like(left)
    _multiply[(triton.cdiv(out.numel(), 256),)](left, right, out, out.numel(), 256)
    return out


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return multiply(x, x)

    @staticmethod
    def backward(context, gradient):
        return 2 * multiply(gradient.contiguous(), context.saved_tensors[0])
