"""Factories for comparisons, importable by name from a fresh process."""

import torch
from torch import nn

DEPTH, ROWS, WIDTH = 8, 2**16, 32
ACTIVATION_BYTES = 4 * ROWS * WIDTH


class Block(nn.Module):
    """Keeps one activation for backward: its result, which is also the next one's input."""

    def __init__(self, width=WIDTH, breaks=False, noise=0.0):
        super().__init__()
        self.linear, self.dropout, self.breaks = nn.Linear(width, width), nn.Dropout(noise), breaks

    def forward(self, hidden):
        hidden = self.linear(hidden)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.dropout(hidden.tanh())


def tall():
    return nn.Sequential(*(Block() for _ in range(DEPTH))), torch.randn(ROWS, WIDTH)


def small():
    return nn.Sequential(*(Block(4, noise=0.5) for _ in range(3))), torch.randn(8, 4)


def broken_graph():
    return Block(4, breaks=True), torch.randn(8, 4)


class Greedy(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden) + torch.empty(2**58).sum()


def greedy():
    return Greedy(4, 4), torch.randn(8, 4)


class Pointing(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden + torch._C.TensorBase.data_ptr(hidden * 2) * 0)


def pointing():
    return Pointing(4, 4), torch.randn(8, 4)
