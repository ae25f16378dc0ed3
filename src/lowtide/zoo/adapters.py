"""Low-rank adapters (LoRA: Hu et al., ICLR 2022), from the PEFT library."""

import warnings

from torch import nn

from lowtide.core.extras import require


def add_adapters(model: nn.Module, rank: int) -> nn.Module:
    """Freeze the model, and give every linear layer but the head an adapter of the model's own dtype."""
    peft = require("peft")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # it corrects that itself, for GPT-2's layers
        return peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"), model
        )
