import json
import pstats

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lowtide
from lowtide.analysis.profile.python import call_tree
from lowtide.cli.main import main
from tests.analysis import factories

AT = "tests.analysis.factories:"


def by_module(rows):
    return {row["module"]: row for row in rows}


def functions(frame):
    return [frame, *(found for child in frame["children"] for found in functions(child))]


def test_flops_by_module_are_those_of_pytorchs_counter():
    model, x = factories.convolutions(3)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    expected = {name: sum(found.values()) for name, found in counter.get_flop_counts().items()}
    rows = by_module(lowtide.profile(AT + "convolutions", batch_size=3, costs="estimate").modules)
    assert rows["(step)"]["flops"] == expected["Global"]
    assert [rows[name]["flops"] for name in "024"] == [expected[f"Sequential.{name}"] for name in "024"]


def test_each_call_of_a_shared_module_has_its_own_work_and_memory():
    found = lowtide.profile(AT + "shared", batch_size=5, costs="estimate")
    calls = {(row["module"], row["call"]): row for row in found.calls}
    assert {name: row["calls"] for name, row in by_module(found.modules).items()} == {
        "(step)": 1, "block": 2, "block.linear": 2, "block.act": 4
    }  # fmt: skip
    product, rows_bytes = 2 * 5 * 8 * 8, 5 * 8 * 4
    # The first call's input needs no gradient, so it has two products where the second has three.
    assert [calls["block", call]["flops"] for call in (1, 2)] == [2 * product, 3 * 3 * product]
    for call, size_bytes in enumerate([rows_bytes, rows_bytes, 3 * rows_bytes, 3 * rows_bytes], 1):
        row = calls["block.act", call]
        assert row["operators"] == {"tanh": 1, "tanh_backward": 1}
        assert (row["allocated_bytes"], row["kept_bytes"]) == (2 * size_bytes, size_bytes)
        assert row["moved_bytes"] == (2 + 3) * size_bytes
    # Of a block's four results, autograd keeps those of the two tanh.
    assert [calls["block", call]["kept_bytes"] for call in (1, 2)] == [2 * rows_bytes, 6 * rows_bytes]
    block = by_module(found.modules)["block"]
    assert block["time_s"] == pytest.approx(
        calls["block", 1]["time_s"] + calls["block", 2]["time_s"] + block["update_s"]
    )


def test_inference_keeps_only_a_modules_result():
    found = lowtide.profile(AT + "shared", batch_size=5, mode="eval", costs="estimate")
    first = found.calls[0]
    assert (first["module"], first["allocated_bytes"], first["kept_bytes"]) == ("block", 4 * 160, 160)


def test_a_sequence_to_sequence_model_runs_its_decoder_and_shares_its_embedding(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "decoder_start_token_id": 0, **sizes}))
    rows = by_module(lowtide.profile(tmp_path, seq_len=4, costs="estimate").modules)
    assert rows["decoder"]["flops"] > rows["encoder"]["flops"] > 0
    assert rows["(step)"]["operators"]["embedding"] >= 2


def test_the_command_measures_filters_and_writes_its_files(tmp_path, capsys):
    threads = torch.get_num_threads()
    flags = f"--exclude-models gpt2 --include ^mm$ --repeats 2 --warm-up 2 --threads 3 --json -o {tmp_path}"
    assert main(["profile", AT + "mlp", AT + "constant", "gpt2", *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(row["count"], row["costs"]) for row in found["models"]] == [(17, "measured"), (2, "measured")]
    assert "3 of" in found["models"][0]["hardware"] and torch.get_num_threads() == threads
    assert [(row["operator"], row["share"]) for row in found["operators"]] == [("mm", 1.0)] * 3
    assert json.loads((tmp_path / "modules.json").read_text()) == found["modules"]


def test_the_printed_tables_name_the_dearest_rows(capsys):
    assert main(["profile", AT + "shared", AT + "mlp", "--costs", "estimate"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Mean of 2 models", "costs estimated", "(fan-out)", "Shared modules"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "name a model"),
        (f"{AT}mlp --include (", "not a regular expression"),
        (f"{AT}mlp --include absent", "no operator passes"),
        (f"{AT}mlp --include-models absent", "leave none of"),
        (f"{AT}mlp --budget 1GiB", "--python planned"),
        (f"{AT}mlp -o {__file__}/tables", "not a writable folder"),
        (f"{AT}mlp --python --batch-size 1000000000000", "needs at least"),
    ],
)
def test_bad_input_gets_one_message(flags, words, capsys):
    assert main(["profile", *flags.split()]) == 2
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


def test_the_call_tree_takes_out_operators_but_not_the_python_that_they_call():
    spans = [
        ("python_function", "a.py(1): <module>", 0, 1000),
        ("python_function", "a.py(2): _steps", 10, 100),
        ("python_function", "nn.Module: Linear_0", 20, 30),
        ("python_function", "module.py(3): _call_impl", 21, 28),
        ("cpu_op", "aten::linear", 25, 20),
        ("cpu_op", "aten::mm", 26, 10),
        ("python_function", "nn.Module: Linear_1", 50, 50),
        ("cpu_op", "Custom", 60, 30),
        ("python_function", "<built-in method add of Tensor object at 0x7f01>", 70, 4),
        ("cpu_op", "aten::later", 200, 30),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True), tid=1) for span in spans]
    found = call_tree(events, steps=2)
    assert (found["python_s"], found["operators_s"]) == pytest.approx((27e-6, 23e-6))
    assert [(f["function"], f["calls"], round(f["own_s"] * 2e6)) for f in functions(found["tree"])] == [
        ("(step)", 1, 20), ("nn.Module: Linear", 1, 30), ("<built-in method add>", 0.5, 4)
    ]  # fmt: skip


@pytest.mark.parametrize(("step", "function"), [("eager", "forward"), ("planned", "follow")])
def test_the_interpreters_time_is_a_tree_and_a_file_that_pstats_opens(step, function, tmp_path):
    generator = torch.get_rng_state()
    found = lowtide.profile(AT + "product", mode="eval", costs="estimate", python=step, repeats=4, output=tmp_path)
    (python,) = found.python
    frames = functions(python["tree"])
    assert [frame["calls"] for frame in frames if frame["function"].endswith(f": {function}")] == [1]
    assert python["python_s"] == pytest.approx(sum(frame["own_s"] for frame in frames))
    assert python["operators_s"] > 0 and f"in the {step} step" in str(found)
    (path,) = tmp_path.glob(f"*product.{step}.prof")
    assert pstats.Stats(str(path)).get_stats_profile().func_profiles[function].ncalls == "4"
    assert torch.equal(generator, torch.get_rng_state())
