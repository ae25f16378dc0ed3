"""Runs of each framework, with and without lowtide. As a program under torchrun, it compares them under DDP."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import lowtide
from lowtide.private import local_of
from tests.integrations.data import llama, padded, texts
from tests.loops import assert_same

OPTIONS = {"budget": "80%", "timeout": 0.5}


def assert_same_run(run, **options):
    """`run(attach, folder)` returns a model and its logs. Returns what `lowtide.attach` did."""
    found, attached = [], []
    for attach in (lambda _: None, lambda trainer: attached.append(lowtide.attach(trainer, **OPTIONS | options))):
        if not torch.distributed.is_initialized():
            AcceleratorState._reset_state(True)
            GradientState._reset_state()
        transformers.set_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            model, logs = run(attach, folder)
        weights = [(name, local_of(each)) for name, each in model.state_dict().items()]
        found.append([*weights, ("logs", logs), ("generator", torch.get_rng_state())])
    assert_same(found[1], found[0])
    return attached[-1]


def arguments(folder, **changes):
    quiet = {"output_dir": folder, "report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    training = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    return quiet | training | {"logging_steps": 1, "learning_rate": 1e-3} | changes


def hugging_face(folder, model=None, **changes):
    settings = transformers.TrainingArguments(**arguments(folder, **changes))
    return transformers.Trainer(model or llama(), settings, padded, texts(), texts(8))


def trained(attach, trainer, **options):
    attach(trainer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(**options)
    timed = ("runtime", "per_second", "time")
    return trainer.model, [{k: v for k, v in row.items() if not k.endswith(timed)} for row in trainer.state.log_history]


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]

    def training_step(self, batch, index):
        self.log("loss", loss := self.model(**batch).loss, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, index):
        self.log("held_out", self.model(**batch).loss, batch_size=4)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.model.parameters(), 1e-3), torch.optim.SGD(self.model.lm_head.parameters())

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()


def lightning_trainer(folder, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return lightning.Trainer(default_root_dir=folder, **{"max_epochs": 1, **quiet, **options})


def fitted(attach, module, trainer, **options):
    attach(trainer)
    loaders = [torch.utils.data.DataLoader(texts(count), 4, collate_fn=padded) for count in (24, 8)]
    trainer.fit(module, *loaders, **options)
    return module, [trainer.global_step, {key: float(value) for key, value in trainer.callback_metrics.items()}]


def assert_same_on_two_ranks(module, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", module, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.stdout.count("the same on this rank") == 2, done.stderr[-4000:]


def under_ddp():
    uneven = {"ddp_backend": "gloo", "gradient_accumulation_steps": 3}  # each epoch ends with a single batch
    assert_same_run(lambda attach, folder: trained(attach, hugging_face(folder, llama(lora=True), **uneven)))
    for kind, options in ((Automatic, {"accumulate_grad_batches": 2}), (Manual, {})):

        def run(attach, folder, kind=kind, options=options):
            trainer = lightning_trainer(folder, strategy="ddp", devices=2, enable_checkpointing=False, **options)
            return fitted(attach, kind(), trainer)

        assert assert_same_run(run).solves
    sys.stdout.write("the same on this rank\n")


if __name__ == "__main__":
    under_ddp()
