"""Trains a Hugging Face GPT-2 under a memory budget, on the bytes of a text file. Nothing is downloaded.

python examples/train_gpt2.py README.md --budget 40%
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lowtide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--budget", default="40%")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    tokens = torch.tensor(list(options.text.read_bytes()))
    windows = tokens.unfold(0, min(128, len(tokens)), 1)
    config = GPT2Config(
        vocab_size=256, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    def train_step(batch: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = lowtide.optimize(train_step, model, optimizer, budget=options.budget)
    for number in range(options.steps):
        loss = step(windows[torch.randint(len(windows), (8,))])
        scheduler.step()
        print(f"step {number + 1}: loss {loss:.3f}")
    print(step.plan)


if __name__ == "__main__":
    main()
