"""Runs that meet a batch which is far too long, and then go on from the checkpoint that the refusal names."""

import random
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import lowtide
from lowtide.private import local_of
from tests.integrations import runs
from tests.integrations.data import llama, padded

BUDGET = {"budget": "3MiB", "timeout": 0.1}


class Counting(nn.Module):
    """A buffer that each batch changes, and that the result depends on; and draws from Python's own generator."""

    def __init__(self):
        super().__init__()
        self.inner = llama(attention_dropout=0.1, num_hidden_layers=1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, input_ids, attention_mask, labels):
        self.seen += self.training
        loss = self.inner(input_ids, attention_mask, labels=labels, use_cache=False).loss
        return {"loss": loss * (self.seen + random.random())}


class Growing:
    """Collates, and pads one batch to a length that no plan fits."""

    def __init__(self, long_row):
        self.long_row = long_row

    def __call__(self, rows):
        is_long = any(row["input_ids"][0] == self.long_row + 3 for row in rows)
        return padded([{"input_ids": row["input_ids"] * (64 if is_long else 1)} for row in rows])


def rows(count):
    return [{"input_ids": [3 + at, *random.Random(at).choices(range(3, 100), k=15)]} for at in range(count)]


def trainer_of(folder, long_row, **changes):
    transformers.set_seed(0)
    usual = {"save_strategy": "steps", "save_steps": 99, "max_steps": 5, "per_device_train_batch_size": 2}
    settings = runs.arguments(folder, train_sampling_strategy="sequential", **usual | changes)
    trainer = transformers.Trainer(Counting(), transformers.TrainingArguments(**settings), Growing(long_row), rows(24))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def refusal_of(run):
    with pytest.raises(lowtide.BudgetError) as caught:
        run()
    return str(caught.value)


def assert_same_weights(one, other):
    assert all(map(torch.equal, *(map(local_of, each.state_dict().values()) for each in (one, other))))


def assert_trainer_resumes(folder, long_row, updates, **changes):
    (unbroken := trainer_of(f"{folder}/unbroken", long_row, **changes)).train()
    lowtide.attach(trainer := trainer_of(folder, long_row, **changes), **BUDGET)
    assert f"resume_from_checkpoint='{folder}/checkpoint-{updates}'" in refusal_of(trainer.train)
    (resumed := trainer_of(folder, long_row, **changes)).train(resume_from_checkpoint=f"{folder}/checkpoint-{updates}")
    assert_same_weights(resumed.model, unbroken.model)


class Module(runs.Automatic):
    """One batch of the run is made long."""

    def __init__(self, long_at):
        super().__init__()
        self.model, self.long_at = Counting(), long_at

    def training_step(self, batch, index):
        is_long = (self.current_epoch, index) == self.long_at and self.global_rank == self.trainer.world_size - 1
        return self.model(**{key: each.repeat(1, 64 if is_long else 1) for key, each in batch.items()})["loss"]

    def validation_step(self, batch, index):
        self.log("held_out", self.model(**batch)["loss"], batch_size=2)


def assert_lightning_resumes(folder, long_at, updates, workers=0, own_generator=False, fresh=dict, **options):
    def fitted(budget, **fitting):
        transformers.set_seed(0)
        module, trainer = (
            Module(long_at),
            runs.lightning_trainer(folder, max_epochs=2, accumulate_grad_batches=2, **options, **fresh()),
        )
        if budget:
            lowtide.attach(trainer, **BUDGET | {"budget": budget})
        data = torch.utils.data.DataLoader(
            rows(8 * trainer.num_devices),
            2,
            True,
            collate_fn=padded,
            num_workers=workers,
            generator=torch.Generator().manual_seed(1) if own_generator else None,
        )
        trainer.fit(module, data, torch.utils.data.DataLoader(rows(4), 2, collate_fn=padded), **fitting)
        return module

    path = re.search("ckpt_path='(.*)'", refusal_of(lambda: fitted(BUDGET["budget"])))[1]
    assert torch.load(f"{path}/meta.pt" if Path(path).is_dir() else path, weights_only=True)["global_step"] == updates
    assert_same_weights(fitted("1GiB", ckpt_path=path), fitted(None))


if __name__ == "__main__":  # under torchrun. Only the last rank meets the long batch, in the middle of an accumulation
    assert_trainer_resumes(f"{sys.argv[1]}/trainer", 18, 2, ddp_backend="gloo", max_steps=3)
    assert_lightning_resumes(f"{sys.argv[1]}/lightning", (1, 2), 3, strategy="ddp", devices=2)
    sys.stdout.write("the same on this rank\n")
