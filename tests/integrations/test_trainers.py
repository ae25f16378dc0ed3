"""Each framework against its own eager run."""

import logging
import pickle
import subprocess
import sys

import accelerate
import datasets
import lightning
import pytest
import torch
import transformers
import trl

import lowtide
from tests.integrations import runs
from tests.integrations.data import llama, padded, texts, tokenizer, with_adapters
from tests.integrations.runs import arguments, assert_same_run, fitted, hugging_face, lightning_trainer, trained
from tests.loops import Loop, assert_trains_as_eager

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_trainer_with_adapters_mixed_precision_and_a_callback():
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            state.log_history.append({"sum": sum(p.grad.sum().item() for p in model.parameters() if p.requires_grad)})

    def run(attach, folder):
        trainer = hugging_face(folder, llama(lora=True), bf16=True)
        trainer.add_callback(Watcher)
        return trained(attach, trainer)

    step = assert_same_run(run)
    assert 0 < step.solves <= 4
    assert step.plan.recomputed_operators


def test_a_trainer_evaluates_saves_and_resumes():
    def run(attach, folder):
        settings = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
        trained(attach, hugging_face(folder, **settings))
        saved = torch.load(f"{folder}/checkpoint-2/optimizer.pt")["state"][0]["exp_avg"].tolist()
        model, logs = trained(attach, hugging_face(folder, **settings), resume_from_checkpoint=f"{folder}/checkpoint-2")
        return model, [saved, logs]

    assert assert_same_run(run).solves


def test_a_base_in_four_bits():
    def run(attach, folder):
        llama(hidden_size=64).save_pretrained(f"{folder}/base")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base", quantization_config=four_bits)
        return trained(attach, hugging_face(folder, with_adapters(base), max_steps=2))

    assert assert_same_run(run).solves


def test_trl_with_its_own_checkpointing_works_and_is_told_that_it_is_slower(caplog):
    def run(attach, folder):
        settings, data = trl.SFTConfig(**arguments(folder, bf16=False)), datasets.Dataset.from_list(texts())
        return trained(attach, trl.SFTTrainer(llama(), settings, train_dataset=data, processing_class=tokenizer()))

    assert "a buffer cut to" in str(assert_same_run(run).plan)
    assert sum("turning it off is faster" in record.message for record in caplog.records) == 1


def test_trl_generates_text_between_its_planned_steps():
    def run(attach, folder):
        settings = arguments(folder, bf16=False, max_steps=2, num_generations=2, max_completion_length=8)
        data = datasets.Dataset.from_list([{"prompt": f"w{number} w9 w{number + 1}"} for number in range(3, 19)])
        reward = lambda completions, **_: [float(len(text)) for text in completions]  # noqa: E731
        return trained(attach, trl.GRPOTrainer(llama(), reward, trl.GRPOConfig(**settings), data, None, tokenizer()))

    assert assert_same_run(run, budget=None).solves


def test_the_budget_covers_the_optimizer_and_a_second_attach_replaces_it(tmp_path):
    trainer = hugging_face(str(tmp_path), llama(hidden_size=512), per_device_train_batch_size=1, max_steps=1)
    trainer.train_dataset = [{"input_ids": [3, 4, 5]}] * 2
    weights_bytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    lowtide.attach(trainer, budget=3 * weights_bytes, timeout=0.2)  # AdamW needs gradients and two moments as well
    with pytest.raises(lowtide.BudgetError):
        trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters()))
    step = lowtide.attach(trainer, budget=5 * weights_bytes, timeout=0.2)
    trainer.train()
    assert 4 * weights_bytes <= step.plan.arena_peak_bytes <= 5 * weights_bytes
    assert not any(map(torch.equal, before[1:3], list(trainer.model.parameters())[1:3]))


def test_a_trainer_that_finds_its_batch_size_takes_a_refusal_as_out_of_memory(tmp_path):
    trainer = hugging_face(str(tmp_path), auto_find_batch_size=True, per_device_train_batch_size=7, max_steps=1)
    step = lowtide.attach(trainer, budget="1.5MiB", timeout=0.1)
    trainer.train()
    assert trainer._train_batch_size < 7 and step.plan.arena_peak_bytes <= 1.5 * 2**20


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda trainer: setattr(trainer.args, "deepspeed", "zero3.json"), "DeepSpeed"),
        (lambda trainer: setattr(trainer.args, "fsdp", ["full_shard"]), "FSDP1"),
        (lambda trainer: setattr(trainer.args, "torch_compile", True), "torch_compile"),
    ],
)
def test_what_a_trainer_cannot_have_is_refused_by_name_at_once(tmp_path, change, name):
    change(trainer := hugging_face(str(tmp_path)))
    with pytest.raises(lowtide.CaptureError, match=name):
        lowtide.attach(trainer)
    assert "training_step" not in vars(trainer)


def test_each_framework_keeps_its_bits_under_fsdp2(tmp_path):
    runs.assert_same_on_two_ranks("tests.integrations.sharded", tmp_path)


def test_lightning_refuses_fsdp1_and_compiling_and_anything_else_is_no_trainer(tmp_path):
    sharded = lightning_trainer(tmp_path)
    sharded._accelerator_connector.strategy = lightning.pytorch.strategies.FSDPStrategy()  # it insists on a GPU
    with pytest.raises(lowtide.CaptureError, match="FSDP1"):
        lowtide.attach(sharded)
    with pytest.raises(lowtide.CaptureError, match=r"torch\.compile"):
        fitted(lowtide.attach, torch.compile(runs.Automatic(), backend="eager"), lightning_trainer(tmp_path))
    with pytest.raises(TypeError, match=r"use lowtide\.optimize"):
        lowtide.attach(accelerate.Accelerator)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (runs.Automatic, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "precision": "bf16-mixed"}),
        (runs.Manual, {}),
    ],
)
def test_lightning_trains_validates_saves_and_resumes(kind, options):
    def run(attach, folder):
        fitted(attach, kind(), trainer := lightning_trainer(folder, **options))
        again = lightning_trainer(folder, max_epochs=2, **options)
        return fitted(attach, kind(), again, ckpt_path=trainer.checkpoint_callback.best_model_path)

    assert 0 < assert_same_run(run).solves <= 5


def test_an_attached_lightning_trainer_can_be_sent_to_a_spawned_rank(tmp_path, caplog):
    lowtide.attach(trainer := lightning_trainer(tmp_path, max_steps=1), "1GiB", timeout=0.2)
    with caplog.at_level(logging.INFO, "lowtide"):
        fitted(lambda _: None, runs.Automatic(), pickle.loads(pickle.dumps(trainer)))
    assert "plan for training_step" in caplog.text and "of a 1.00 GiB budget" in caplog.text


def test_accelerates_own_loop_needs_only_optimize():
    def make():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), llama()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))

        def step(**batch):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return loss.item()

        return Loop(step, (model, optimizer), [padded(texts()[at : at + 4]) for at in range(0, 28, 4)])

    assert assert_trains_as_eager(make, **runs.OPTIONS).solves <= 8


def test_both_frameworks_under_torchrun_with_ddp():
    runs.assert_same_on_two_ranks(runs.__name__)


def test_attach_imports_no_framework():
    code = "import sys, lowtide; lowtide.attach; print({'transformers', 'lightning', 'accelerate'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
