"""Runs the GPU's checks, then sets lowtide beside eager, expandable segments, checkpointing and torch.compile.

It ends within its time limit, and what did not fit is a row that says so. It needs torch, torchvision, transformers,
numba and pandas, and no installed lowtide. `--device cpu` tries the command itself, at tiny sizes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))

import pandas as pd  # noqa: E402
import torch  # noqa: E402

from lowtide.analysis.compare import CompareSettings, Method, Row, choose_methods  # noqa: E402
from lowtide.analysis.compare.process import Job, run_job  # noqa: E402
from lowtide.core.errors import LowtideError  # noqa: E402
from lowtide.device.find import require_device  # noqa: E402
from lowtide.formats import files  # noqa: E402
from lowtide.zoo.spec import choose  # noqa: E402

SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "cuda": {"resnet50": {"batch_size": 64}, "vit": {"batch_size": 64}, "gpt2": {"batch_size": 4}},
    "cpu": {
        "resnet50": {"batch_size": 2},
        "vit": {"batch_size": 1},
        "gpt2": {"batch_size": 2, "seq_len": 256, "options": {"n_layer": 4, "n_embd": 48, "vocab_size": 512}},
    },
}
PREPARING_SHARE = 0.4
"""The most that the checks and the first compilations may take of the time."""
_LEAST_S = 5


def methods(device: str, folder: Path) -> list[Method]:
    """The most telling first, since the last may not fit in the time."""
    gpu = device == "cuda"
    budgets, backend = ["50%" if gpu else "min", None], "inductor" if gpu else "aot_eager"
    kinds = "eager,checkpoint,compile,lowtide"
    eager, checkpoint, compiled, tight, free = choose_methods(
        kinds, budget=budgets, timeout=8 if gpu else 2, backend=backend
    )
    expandable = Method("eager", "expandable segments", environment={"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    return [eager, tight, checkpoint, replace(compiled, environment=caches), expandable, free]


def run_checks(device: str, deadline_s: float) -> bool:
    command = [sys.executable, "-m", "tests.device.checks", device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=deadline_s - time.monotonic())
    except subprocess.TimeoutExpired:
        print("FAIL the remaining checks ran out of time")
        return False
    return done.returncode == 0


def measure(model: str, settings: dict[str, Any], method: Method, reference: Path, deadline_s: float) -> Row:
    """Eager's row must come first: it leaves the tensors that the others are held against."""
    left_s = deadline_s - time.monotonic()
    if left_s < _LEAST_S:
        return Row(method.kind, method.label, "skipped", "the time limit was reached")
    reference.mkdir(exist_ok=True)
    how = CompareSettings(steps=10 if settings["device"] == "cuda" else 1, method_timeout_s=left_s)
    row, _ = run_job(Job(*choose(model, **settings), method, how, str(reference), method.label == "eager", None))
    return replace(row, status="skipped", cause="the time limit was reached") if row.status == "timed out" else row


def tabulate(rows: list[dict[str, Any]]) -> pd.DataFrame:
    figures = ["step_s", "warm_peak_bytes", "reserved_peak_bytes", "promised_peak_bytes"]
    found = pd.DataFrame(rows).astype(dict.fromkeys(figures, float)).sort_values("model", kind="stable")
    eager = found[found.label == "eager"].set_index("model").loc[found.model].set_index(found.index)
    table = found[["model", "label", "status"]].rename(columns={"label": "method"})
    for name, column in (("allocated", "warm"), ("reserved", "reserved"), ("promised", "promised")):
        table[f"{name}_mib"] = (found[f"{column}_peak_bytes"] / 2**20).round()
    return table.assign(
        step_ms=(found.step_s * 1000).round(1),
        peak_over_eager=(found.warm_peak_bytes / eager.warm_peak_bytes).round(2),
        time_over_eager=(found.step_s / eager.step_s).round(2),
        equal=found.equal,
        cause=found.cause,
    )


def main(arguments: list[str] | None = None) -> int:
    start_s, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--models", nargs="+", choices=SIZES["cuda"], default=list(SIZES["cuda"]))
    parser.add_argument("--timeout", type=float, default=450, metavar="S", help="for everything (default: 450)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.csv", help="also write the table here")
    options = parser.parse_args(arguments)
    print(require_device(options.device).hardware(), flush=True)
    gpu = options.device == "cuda"
    autocast = ("bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16") if gpu else None
    shared = {"device": options.device, "optimizer": "adamw", "autocast": autocast}
    cases = {model: SIZES[options.device][model] | shared for model in options.models}

    with tempfile.TemporaryDirectory(prefix="lowtide-") as name:
        folder, prepared_s = Path(name), start_s + PREPARING_SHARE * options.timeout
        chosen = methods(options.device, folder)
        with ThreadPoolExecutor(len(cases)) as pool:  # nothing is timed yet, so the compiler's caches fill meanwhile
            for model in cases if gpu else ():
                compiled = next(method for method in chosen if method.kind == "compile")
                pool.submit(measure, model, cases[model], compiled, folder / model, prepared_s)
            passed = run_checks(options.device, prepared_s)
        rows = [
            {"model": model, **asdict(measure(model, settings, method, folder / model, start_s + options.timeout))}
            for method in chosen
            for model, settings in cases.items()
        ]
    table = tabulate(rows)
    print(
        table.to_string(index=False, na_rep=""),
        f"All measured but the promise, in {time.monotonic() - start_s:.0f} s.",
        sep="\n",
    )
    if options.output:
        files.write_text(options.output, table.to_csv(index=False))
    return int(not passed or any(row["status"] not in ("ok", "skipped") for row in rows if row["method"] == "lowtide"))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LowtideError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
