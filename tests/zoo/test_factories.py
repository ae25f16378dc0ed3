"""Users' own factories, as `tests.zoo.test_factories:NAME`."""

import json
import os
import sys

import pytest
import torch
from torch import nn

from lowtide.cli.main import main
from lowtide.core.errors import InputError
from lowtide.zoo.build import build
from lowtide.zoo.load import load
from lowtide.zoo.spec import choose

AT = "tests.zoo.test_factories:"


class Scored(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def scored(batch_size):
    return Scored(4, 3), {"x": torch.randn(batch_size, 4), "labels": torch.ones(batch_size, dtype=torch.long)}


def regression(batch_size):
    return nn.Linear(4, 1), torch.randn(batch_size, 4)


def loud(batch_size):
    print("from Python")
    os.write(1, b"from a child\n")
    return regression(batch_size)


def eight():
    return regression(8)


def bare():
    return nn.Linear(4, 1)


def leaves():
    sys.exit(0)


def test_a_loss_under_its_key_is_the_whole_loss():
    work = build(*choose(AT + "scored", batch_size=2))
    expected = work.state[0](**work.kwargs)["loss"]
    assert work.step(**work.kwargs) == expected


def test_a_factorys_labels_reach_its_model_in_inference():
    work = build(*choose(AT + "scored", mode="eval"))
    assert len(work.step(**work.kwargs)) == 2


def test_an_output_with_one_column_still_trains():
    work = build(*choose(AT + "regression"))
    before = work.state[0].bias.item()
    work.step(*work.args)
    assert work.state[0].bias.item() == pytest.approx(before - 0.1)


def test_what_a_model_prints_stays_out_of_the_json(capfd):
    assert main(["plan", AT + "loud", "--costs", "estimate", "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["peak_bytes"] > 0
    assert "from Python" in printed.err
    assert "from a child" in printed.err


def test_fixed_inputs_are_accepted_at_their_own_batch():
    assert load(*choose(AT + "eight", batch_size=8)).operators


@pytest.mark.parametrize(
    ("name", "cause"),
    [("eight", "not a batch of 2"), ("bare", r"of shape \[2, 3, 224, 224\]"), ("leaves", "its code exits with 0")],
)
def test_a_mistake_in_a_factory_is_one_message(name, cause, caplog):
    with pytest.raises(InputError, match=cause):
        load(*choose(AT + name, batch_size=2))
    assert not caplog.records


def test_python_takes_the_same_spellings_as_the_flags():
    _, case = choose("resnet18", optimizer="AdamW", autocast=True)
    assert (case.optimizer, case.autocast) == ("adamw", "bfloat16")
