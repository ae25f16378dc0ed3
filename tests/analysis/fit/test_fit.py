import json
import os
import subprocess
import sys

import pytest

import lowtide
from lowtide.cli.main import main
from lowtide.device import resident

AT = "tests.analysis.factories:"
LEVERS = ("eager", "reorder", "recompute", "spill")
QUICK = ["--costs", "estimate", "--timeout", "600"]
"""With so long a timeout the solvers end by their own counts, whatever the machine's speed."""


def test_inference_fits_the_batch_that_arithmetic_gives():
    found = lowtide.fit(AT + "mlp", "1MiB", mode="eval", costs="estimate", timeout=1)
    weights_bytes, row_bytes = 6 * 32 * 32 * 4, 32 * 4
    batch_size = (2**20 - weights_bytes) // (3 * row_bytes)  # the input, and one layer's operand and result
    assert found.eager.batch_size == found.reorder.batch_size == batch_size
    assert batch_size < found.tile.batch_size < 1.5 * batch_size  # in tiles, only the input and the result are whole
    parts = {name: size for name, size in found.eager.parts_bytes.items() if size}
    rows_bytes = batch_size * row_bytes
    assert parts == {"weights": weights_bytes, "inputs": rows_bytes, "activations": 2 * rows_bytes}
    assert "workspaces count as zero" in str(found)


def test_the_command_gives_levers_that_only_gain_and_peaks_that_add_up(capsys):
    assert (
        main(["fit", AT + "mlp", "--budget", "1MiB", "--optimizer", "adam", "--option=depth=3", "--json", *QUICK]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    sizes = [found[lever]["batch_size"] for lever in LEVERS]
    assert sizes == sorted(sizes) and sizes[2] > sizes[1]
    for answer in (found[lever] for lever in LEVERS):
        assert sum(answer["parts_bytes"].values()) == answer["peak_bytes"] <= 2**20
        assert 1 <= answer["slowdown"] <= 2
    assert found["eager"]["parts_bytes"]["optimizer_state"] == 3 * (2 * 32 * 32 * 4 + 4)


def test_a_model_that_is_too_large_to_build_is_answered():
    found = lowtide.fit(AT + "mlp", "40TiB", options={"width": 2**20, "depth": 2}, costs="estimate", timeout=0)
    assert found.eager.parts_bytes["weights"] == 2 * 4 * 2**40 and found.eager.batch_size > 1


def test_a_gpu_is_answered_for_without_one_though_its_allocator_rounds_small_batches_alike():
    found = lowtide.fit(AT + "mlp", "78MiB", device="cuda", mode="eval", costs="estimate", timeout=0.5)
    rows_bytes = (2**20 - 6 * 32 * 32 * 4) // 3 // 512 * 512  # the GPU itself holds 77 MiB
    assert found.eager.batch_size == found.spill.batch_size == rows_bytes // (32 * 4)


def test_it_fails_only_if_no_lever_fits_and_then_names_a_budget_that_does(capsys):
    assert main(["fit", AT + "mlp", "--option=depth=2", "--budget", "1000", "--json", *QUICK]) == 1
    printed = capsys.readouterr()
    least_bytes = json.loads(printed.out)["spill"]["peak_bytes"]
    assert f"ask for {least_bytes} bytes" in printed.err
    assert main(["fit", AT + "mlp", "--option=depth=2", "--budget", str(least_bytes), *QUICK]) == 0
    row = next(line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("largest batch"))
    assert row[2] == "none" and row[-1].isdecimal()


def test_a_model_that_cannot_train_on_one_sample_starts_at_two():
    found = lowtide.fit(AT + "normed", 1000, costs="estimate", timeout=0.5)
    assert found.spill.batch_size is None and found.eager.parts_bytes["inputs"] == 2 * 64 * 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("mlp --budget 50%", "needs a batch size"),
        ("mlp --budget min", "needs a batch size"),
        ("mlp --budget 1e30", "too large"),
        ("mlp --budget 1GiB --batch-size 4", "what `fit` finds"),
        ("mlp --budget 1GiB --max-slowdown 0.3", "1 or more"),
        ("mlp --budget 1GiB --max-slowdown nan", "1 or more"),
        ("constant --budget 1GiB --json", "`batch_size` parameter"),
    ],
)
def test_bad_input_gets_one_message(flags, words, capsys):
    assert main(["fit", *(AT + flags).split(), *QUICK]) == 2
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


_REAL_RUN = """
import json, lowtide
from lowtide.device.resident import PeakMeter
from lowtide.zoo.build import build
from lowtide.zoo.spec import choose

SOURCE, BUDGET, OPTIONS = "tests.analysis.factories:mlp", 48 * 2**20, {"depth": 3}
found = lowtide.fit(SOURCE, BUDGET, options=OPTIONS, timeout=60)

def peak_bytes(batch_size, planned):
    meter = PeakMeter()
    work = build(*choose(SOURCE, batch_size=batch_size, options=OPTIONS))
    step = lowtide.optimize(work.step, *work.state, budget=BUDGET, timeout=60) if planned else work.step
    for _ in range(2):
        step(*work.args)
    return meter.peak_bytes

peak_bytes(8, planned=True)  # so that the runtime's own code is resident
sizes = found.eager.batch_size, found.recompute.batch_size
print(json.dumps([*sizes, found.recompute.costs, peak_bytes(sizes[0], False), peak_bytes(sizes[1], True)]))
"""


@pytest.mark.skipif(not resident.is_supported(), reason="peaks are measured under Linux")
def test_the_batches_that_measured_costs_name_really_run_within_the_budget():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", _REAL_RUN], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    eager_size, planned_size, costs, *peaks_bytes = json.loads(done.stdout)
    assert costs == "measured" and planned_size > 1.2 * eager_size
    for peak_bytes in peaks_bytes:  # a budget covers tensors, and the system also sees Python's objects
        assert 42 * 2**20 < peak_bytes < (48 + 4) * 2**20


def test_the_longest_sequence_with_adapters_stops_at_the_models_positions(capsys):
    sizes = "hidden_size=16 intermediate_size=32 num_hidden_layers=1 num_attention_heads=2 max_position_embeddings=3000"
    flags = "--grow seq-len --batch-size 2 --lora 2 --inexact --budget 64MiB --costs estimate --timeout 1 --json"
    assert main(["fit", "llama", *flags.split(), *(f"--option={size}" for size in sizes.split())]) == 0
    found = json.loads(capsys.readouterr().out)
    token_bytes = 2 * 3 * 4 * 32_000  # eager holds three float32 copies of the logits at least
    assert found["eager"]["seq_len"] < 64 * 2**20 // token_bytes < found["tile"]["seq_len"]
    assert found["spill"]["seq_len"] <= 3000 and found["spill"]["batch_size"] == 2
    assert found["eager"]["parts_bytes"]["optimizer_state"] == 0 and found["tile"]["tiled_operators"]


def test_the_sequence_length_that_was_assumed_is_printed():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    found = lowtide.fit("llama", "64MiB", costs="estimate", timeout=0, seq_len=48, options=sizes)
    assert found.seq_len == 48 and "sequences of 48" in str(found)


def test_a_search_that_is_cut_short_says_so():
    hurried, patient = (lowtide.fit(AT + "mlp", "256KiB", costs="estimate", timeout=timeout) for timeout in (0, 600))
    assert (hurried.recompute.timed_out, patient.recompute.timed_out) == (True, False)
    assert "longer --timeout" in str(hurried)
