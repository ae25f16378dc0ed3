"""Evaluation, prediction and generation under a trainer, against eager's."""

import warnings

import datasets
import pytest
import torch
import transformers
import trl

import lowtide
from lowtide.device.cpu import Cpu
from tests.integrations import runs
from tests.integrations.data import llama, padded, texts, tokenizer
from tests.integrations.runs import arguments, assert_same_run, lightning_trainer, trained

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS, BUDGET_BYTES = 4096, 7 * 2**20
"""One batch's logits take 6 MiB, and the state 1.4."""


def accuracy(found):
    best = found.predictions if found.predictions.ndim == 2 else found.predictions.argmax(-1)
    return {"accuracy": float((best % 2 == found.label_ids % 2).mean())}


def wordy(folder, metrics=(), kind=transformers.Trainer, **changes):
    (model := llama(vocab_size=WORDS)).requires_grad_(False).model.layers.requires_grad_(True)
    changes = {"max_steps": 1, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 4} | changes
    settings = transformers.TrainingArguments(**arguments(folder, eval_strategy="steps", eval_steps=1, **changes))
    return kind(model, settings, padded, texts(), texts(8), **dict(metrics))


def evaluation_peak_bytes(step):
    return step._evaluation._planner.account.highest_promise_bytes


def test_logits_that_the_user_reduces_are_never_whole():
    calls = []

    def best(logits, labels):
        calls.append(logits.shape[-1])
        return logits.argmax(-1)

    def run(attach, folder):
        model, logs = trained(
            attach, trainer := wordy(folder, {"preprocess_logits_for_metrics": best, "compute_metrics": accuracy})
        )
        return model, [logs, trainer.predict(texts(4)).predictions.tolist()]

    step = assert_same_run(run, budget=BUDGET_BYTES)
    assert 0 < evaluation_peak_bytes(step) <= BUDGET_BYTES
    assert calls == [WORDS] * 6 and "Evaluation: 3 of 3 batches planned" in str(step)


def test_logits_that_the_user_keeps_are_said_before_training_and_end_no_run(recwarn):
    def run(attach, folder):
        trainer = wordy(folder, {"compute_metrics": accuracy})
        trainer.eval_dataset = [{"input_ids": [5] * 100}] * 12
        return trained(attach, trainer)

    assert_same_run(run, budget=BUDGET_BYTES)
    (said,) = [str(each.message) for each in recwarn if "lowtide" in str(each.message)]
    assert f"{12 * 100 * WORDS * 4 / 2**20:.1f} MiB" in said and "preprocess_logits_for_metrics" in said


def test_a_subclass_that_asks_for_a_prediction_gets_the_logits_themselves(tmp_path):
    trainer = wordy(str(tmp_path), {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)})
    lowtide.attach(trainer, budget=BUDGET_BYTES, timeout=0.2)
    assert trainer.prediction_step(trainer.model, padded(texts(2)), False)[1].shape[-1] == WORDS


def test_batches_with_ample_room_run_in_eager_until_one_is_much_longer(tmp_path):
    step = lowtide.attach(trainer := runs.hugging_face(str(tmp_path), per_device_eval_batch_size=2), budget="4MiB")
    trainer.evaluate([{"input_ids": [5] * 20}] * 8 + [{"input_ids": [5] * 400}] * 2)
    assert "Evaluation: 2 of 5 batches planned" in str(step)


def test_an_evaluation_that_cannot_fit_says_so_once_and_goes_on(tmp_path):
    rows = [{"input_ids": [5] * length} for length in (900, 900, 1000, 1000)]
    expected = (trainer := runs.hugging_face(str(tmp_path), per_device_eval_batch_size=2)).evaluate(rows)["eval_loss"]
    lowtide.attach(trainer, budget="0.5MiB", timeout=0.1)
    with pytest.warns(UserWarning, match="evaluation takes .* over the budget of 512.0 KiB") as caught:
        assert trainer.evaluate(rows)["eval_loss"] == expected
    assert sum("lowtide" in str(each.message) for each in caught) == 1


def test_trl_evaluates_with_its_own_metrics():
    def run(attach, folder):
        settings = trl.SFTConfig(**arguments(folder, bf16=False, max_steps=1, eval_strategy="steps", eval_steps=1))
        train, held_out = (datasets.Dataset.from_list(texts(count)) for count in (16, 12))
        return trained(attach, trl.SFTTrainer(llama(), settings, None, train, held_out, tokenizer()))

    assert evaluation_peak_bytes(assert_same_run(run))


def test_generation_is_not_planned_and_says_once_that_it_passes_the_budget(monkeypatch):
    peaks = iter(range(0, 2**50, 2**30))
    monkeypatch.setattr(Cpu, "usage_bytes", lambda _: (0, next(peaks)))

    def run(attach, folder):
        sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=128, **sizes))
        settings = arguments(folder, predict_with_generate=True, generation_max_length=6, per_device_eval_batch_size=4)
        attach(trainer := transformers.Seq2SeqTrainer(model, transformers.Seq2SeqTrainingArguments(**settings), padded))
        found = trainer.predict(texts(12))
        return model, [found.predictions.tolist(), found.metrics["test_loss"]]

    real = transformers.GenerationMixin.generate
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_same_run(run, budget="64MiB")._evaluation._planner.quick.count <= 3
    assert sum("generating text took" in str(each.message) for each in caught) == 1
    assert transformers.GenerationMixin.generate is real


def test_lightning_validates_tests_and_predicts_within_the_budget():
    class Wordy(runs.Automatic):
        def __init__(self):
            super().__init__()
            self.model = llama(vocab_size=WORDS)

        def test_step(self, batch, index):
            self.log("tested", self.model(**batch).loss, batch_size=4)

        def predict_step(self, batch, index):
            return self.model(batch["input_ids"]).logits.argmax(-1)

    def run(attach, folder):
        attach(trainer := lightning_trainer(folder))
        module, loader = Wordy(), torch.utils.data.DataLoader(texts(8), 4, collate_fn=padded)
        found = [how(module, loader, verbose=False) for how in (trainer.validate, trainer.test)]
        return module, [found, [each.tolist() for each in trainer.predict(module, loader)]]

    assert 0 < evaluation_peak_bytes(assert_same_run(run, budget=BUDGET_BYTES)) <= BUDGET_BYTES
