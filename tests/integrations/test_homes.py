"""Trainers whose state is larger than the budget."""

import zlib
from pathlib import Path

import datasets
import pytest
import transformers
import trl

import lowtide
from tests.integrations import runs
from tests.integrations.data import llama, texts, tokenizer, with_adapters
from tests.integrations.runs import arguments, assert_same_run, fitted, hugging_face, lightning_trainer, trained

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
TIGHT = {"budget": "4MiB", "spill": True, "timeout": 1}


@pytest.mark.parametrize("offloads", [False, True])
def test_a_trainer_accumulates_clips_evaluates_saves_and_resumes(offloads):
    def run(attach, folder):
        def attach_all(trainer):
            attach(trainer)
            if offloads and "train" in vars(trainer):  # it is attached
                lowtide.offload(trainer.model)

        settings = {
            "save_strategy": "steps",
            "save_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "max_steps": 3,
        }
        trained(attach_all, hugging_face(folder, llama(**SIZES), **settings))
        saved = [Path(folder, "checkpoint-2", name).read_bytes() for name in ("model.safetensors", "optimizer.pt")]
        resumed = hugging_face(folder, llama(**SIZES), **settings)
        model, logs = trained(attach_all, resumed, resume_from_checkpoint=f"{folder}/checkpoint-2")
        return model, [list(map(zlib.crc32, saved)), logs]

    assert assert_same_run(run, **TIGHT).plan.home_bytes > 15 * 2**20


def test_adapters_on_a_base_in_four_bits():
    def run(attach, folder):
        llama(**SIZES | {"intermediate_size": 2048}).save_pretrained(f"{folder}/base")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base", quantization_config=four_bits)
        return trained(attach, hugging_face(folder, with_adapters(lowtide.offload(base)), max_steps=1))

    assert assert_same_run(run, budget="12MiB").plan.home_bytes > 6 * 2048 * 256 // 2 - 1


def test_trl_under_the_automatic_budget(monkeypatch):
    def run(attach, folder):
        settings = trl.SFTConfig(**arguments(folder, max_steps=2, bf16=False))
        data = datasets.Dataset.from_list(texts())
        return trained(
            attach, trl.SFTTrainer(llama(**SIZES), settings, train_dataset=data, processing_class=tokenizer())
        )

    monkeypatch.setattr("lowtide.device.cpu.Cpu.room_bytes", lambda *_: 8 * 2**20)
    assert assert_same_run(run, budget="auto").plan.home_bytes


def test_lightning_accumulates_and_clips():
    def run(attach, folder):
        (module := runs.Automatic()).model = llama(**SIZES)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_steps": 2}
        return fitted(attach, module, lightning_trainer(folder, **options))

    assert assert_same_run(run, **TIGHT).plan.home_bytes
