"""Each framework with FSDP2, with and without lowtide. A program for torchrun."""

import sys

import accelerate
import pytest
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lowtide
from lowtide.private import local_of
from tests.integrations import rescues, runs
from tests.integrations.data import llama, padded, texts


def with_fsdp_on_the_cpu():
    """Accelerate shards only on accelerators, though all its code for that works here."""
    real = accelerate.state.AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        real(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = init


FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}, "ddp_backend": "gloo"}


def under_a_trainer():
    for lora, options in ((False, {}), (True, {"budget": "auto"})):

        def run(attach, folder, lora=lora):
            trainer = runs.hugging_face(folder, llama(lora=lora), eval_strategy="steps", eval_steps=2, **FSDP)
            return runs.trained(attach, trainer)

        assert runs.assert_same_run(run, **options).solves


def in_a_loop_under_accelerate():
    found = []
    for is_planned in (True, False):
        transformers.set_seed(0)
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model := llama(), torch.optim.AdamW(model.parameters()))

        def step(batch, accelerator=accelerator, model=model, optimizer=optimizer):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()

        step = lowtide.optimize(step, model, optimizer, **runs.OPTIONS) if is_planned else step
        for batch in torch.utils.data.DataLoader(texts(16), 4, collate_fn=padded):
            step(batch)
        found.append([local_of(each) for each in model.parameters()])
    assert all(map(torch.equal, *found))


class Sharded(runs.Automatic):
    def configure_model(self):
        for part in (*self.model.model.layers, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def strategy():
    return {"strategy": ModelParallelStrategy(2, 1), "devices": 2}


def under_lightning():
    def run(attach, folder):
        trainer = runs.lightning_trainer(folder, enable_checkpointing=False, accumulate_grad_batches=2, **strategy())
        return runs.fitted(attach, Sharded(), trainer)

    assert runs.assert_same_run(run).solves


def a_refused_run_resumes(folder):
    rescues.assert_trainer_resumes(f"{folder}/trainer", 18, 2, max_steps=3, **FSDP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rescues.Module, "configure_model", lambda module: fully_shard(module.model))
        rescues.assert_lightning_resumes(f"{folder}/lightning", (1, 2), 3, fresh=strategy)


if __name__ == "__main__":
    with_fsdp_on_the_cpu()
    torch.distributed.init_process_group("gloo")
    under_a_trainer()
    under_lightning()
    a_refused_run_resumes(sys.argv[1])
    in_a_loop_under_accelerate()
    sys.stdout.write("the same on this rank\n")
