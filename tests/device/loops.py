"""Training loops on either device, for the checks."""

import torch

from lowtide.device.find import require_device
from tests.loops import batches, classifier, mlp

MIB = 2**20


def on(device, model, data, optimizer=torch.optim.AdamW):
    loop = classifier(model.to(device), optimizer, [tuple(part.to(device) for part in batch) for batch in data])
    loop.extra = lambda: [generator.get_state() for generator in require_device(device).generators()]
    return loop


def scale(device):
    """On a GPU, tensors must outweigh cuBLAS's workspace, and take long enough to copy for a missing fence to show."""
    return 1 if device == "cpu" else 64


def wide(device, optimizer=torch.optim.AdamW):
    return on(device, mlp(256, 6, dropout=0.1), batches(3, 1024 * scale(device), 256), optimizer)
