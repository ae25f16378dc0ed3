"""Small models for `fit` and `profile`, as `tests.analysis.factories:NAME`."""

import torch
from torch import nn


def mlp(batch_size, width=32, depth=6):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width, bias=False), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(batch_size, width)


def normed(batch_size):
    """A batch of one cannot be trained."""
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), torch.randn(batch_size, 64)


def constant():
    print("building")
    return mlp(4, depth=1)


def convolutions(batch_size):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3, stride=2), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers), torch.randn(batch_size, 3, 10, 10)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(8, 8, bias=False), nn.Tanh()

    def forward(self, x):
        return self.act(self.act(self.linear(x)).neg())


class _Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = _Block()

    def forward(self, x):
        return self.block(torch.cat([self.block(x)] * 3))


def shared(batch_size):
    """One block, called on `batch_size` rows and then on three times as many. It calls its tanh twice."""
    return _Shared(), torch.randn(batch_size, 8)


class _Product(nn.Module):
    def forward(self, x):
        return x @ x


def product():
    return _Product(), torch.randn(8, 8)
