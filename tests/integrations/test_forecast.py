"""The first step says whether the longest sequences will fit."""

import re
import warnings

import datasets
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lowtide
from lowtide.integrations.forecast import longest_in
from tests.integrations import runs
from tests.integrations.data import llama, padded

pytestmark = pytest.mark.filterwarnings("ignore")


def said(folder, lengths, **options):
    changes = {"max_steps": 1, "gradient_accumulation_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = runs.hugging_face(str(folder), llama(attention_dropout=0.1), **changes)
    trainer.train_dataset = [{"input_ids": [5] * length} for length in lengths for _ in range(4)]
    lowtide.attach(trainer, **{"budget": "8MiB", "timeout": 0.3} | options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return [str(each.message) for each in caught if "lowtide" in str(each.message)]


def test_the_length_that_is_named_fits_and_twice_that_does_not(tmp_path):
    (warning,) = said(tmp_path, [32, 4096])
    longest = int(re.search(r"up to about ([\d,]+) tokens", warning)[1].replace(",", ""))
    assert "the dataset has 4,096" in warning
    assert not said(tmp_path, [longest * 9 // 10])
    with pytest.raises(lowtide.BudgetError):
        said(tmp_path, [2 * longest])


def test_a_first_batch_with_no_padding_still_foresees_the_mask(tmp_path):
    changes = {"max_steps": 2, "gradient_accumulation_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = runs.hugging_face(str(tmp_path), llama(intermediate_size=32, vocab_size=16), **changes)
    trainer.train_dataset = [{"input_ids": [5] * length} for length in (24, 24, 24, 24, 1400, 9, 9, 9)]
    lowtide.attach(trainer, budget="16MiB", timeout=0.1)
    with pytest.warns(UserWarning, match="the dataset has 1,400"), pytest.raises(lowtide.BudgetError):
        trainer.train()


def test_nothing_is_said_of_sequences_that_will_fit(tmp_path):
    assert not said(tmp_path, [32, 128])


def test_the_forecast_runs_no_model_and_draws_no_number():
    def run(attach, folder):
        changes = {"max_steps": 1, "train_sampling_strategy": "sequential"}
        trainer, calls = runs.hugging_face(folder, llama(attention_dropout=0.1), **changes), []
        trainer.train_dataset = [*trainer.train_dataset, {"input_ids": [5] * 9000}]
        trainer.model.register_forward_hook(lambda *_: calls.append(1))
        return runs.trained(attach, trainer)[0], calls

    with pytest.warns(UserWarning, match="the dataset has 9,000"):
        runs.assert_same_run(run, budget="8MiB")


def test_a_collators_max_length_stands_in_for_a_dataset_that_cannot_be_scanned(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([{"input_ids": [5] * 32}] * 16)

    class Collator:
        max_length, __call__ = 8192, staticmethod(padded)

    arguments = transformers.TrainingArguments(**runs.arguments(str(tmp_path), max_steps=1))
    lowtide.attach(trainer := transformers.Trainer(llama(), arguments, Collator(), Stream()), budget="4MiB")
    with pytest.warns(UserWarning, match="max_length allows 8,192"):
        trainer.train()


@given(st.lists(st.integers(1, 40), min_size=2, max_size=9), st.integers(1, 8))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_a_table_is_scanned_for_the_rows_that_it_has_selected(lengths, count):
    table = datasets.Dataset.from_list([{"input_ids": [1] * length} for length in lengths]).shuffle(0)
    table = table.select(range(min(count, len(lengths))))
    assert longest_in(table) == max(len(row["input_ids"]) for row in table)
    assert longest_in(table.with_transform(dict)) is None
