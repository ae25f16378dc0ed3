"""Factories for the benchmark's models that no library builds by name, or not in a form that can be planned."""

import warnings
from typing import Any

import torch
from torch import nn

from lowtide.core.extras import require

_MOBILENET_BLOCKS = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1))
"""Each block's width and stride, from table 1 of Howard et al., MobileNets (2017)."""


def transformer(**options: Any) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor is True")  # the benchmark's inputs are not batch-first
        return nn.Transformer(**options)


def mobilenet_v1(num_classes: int = 1000) -> nn.Module:
    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    width = 32
    blocks = [nn.Sequential(*layer(3, width, 3, 2))]
    for wider, stride in _MOBILENET_BLOCKS:
        blocks.append(nn.Sequential(*layer(width, width, 3, stride, groups=width), *layer(width, wider, 1)))
        width = wider
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))


class _BackboneAndHead(nn.Module):
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.head(list(self.backbone(images).values()))


def ssd(**options: Any) -> nn.Module:
    detector = require("torchvision").models.detection.ssd300_vgg16(weights_backbone=None, **options)
    return _BackboneAndHead(detector).requires_grad_()


class _FullLengths(nn.Module):
    """Gives an audio model constant lengths: all the frames, less those that only look ahead."""

    def __init__(self, model: nn.Module, look_ahead: int = 0) -> None:
        super().__init__()
        self.model, self.look_ahead = model, look_ahead

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        lengths = torch.full((len(frames),), frames.shape[1] - self.look_ahead, device=frames.device)
        return self.model(frames, lengths)[0]


def conformer(**options: Any) -> nn.Module:
    return _FullLengths(require("torchaudio").models.Conformer(**options))


def emformer(**options: Any) -> nn.Module:
    return _FullLengths(require("torchaudio").models.Emformer(**options), options.get("right_context_length", 0))
