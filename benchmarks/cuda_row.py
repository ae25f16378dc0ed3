"""One row of cuda_suite.py, in a process of its own, since the allocator remembers what ran before.

Rows get ready side by side, each with a shared lock on the card. A row is timed once it has the lock to itself.
"""

import fcntl
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.device.cuda import Cuda
from lowtide.device.find import require_device
from lowtide.ir.tensors import checksum, span_of

CAP = 1.03
Step = Callable[..., torch.Tensor]


@contextmanager
def locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield


@contextmanager
def alone_on_card(folder: Path, room_bytes: int) -> Iterator[None]:
    """A large row lets the others go first, until they have left it enough room."""
    while True:
        with locked(folder / "card.lock"):
            if not room_bytes or torch.cuda.mem_get_info()[0] >= room_bytes:
                yield
                return
        time.sleep(0.5)


def language_model(name: str, tiny: bool, liger: bool) -> tuple[Any, tuple[int, int]]:
    import transformers

    if name == "gpt2":
        sizes = {"n_layer": 2, "n_embd": 48} if tiny else {}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes)), (8, 1024)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    width, inner, layers = (64, 128, 2) if tiny else (4096, 14_336, 32) if name == "llama-8b" else (2048, 8192, 16)
    config = transformers.LlamaConfig(
        vocab_size=512 if tiny else 128_256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        tie_word_embeddings=name != "llama-8b",
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name.endswith("lora"):
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False
        )
    return model, (4, 2048)


def workload(name: str, method: str, device: str) -> tuple[Step, tuple[Any, ...], tuple[torch.Tensor, ...]]:
    """The step, its state and its batch. On the CPU they are tiny."""
    tiny, loss_of = device == "cpu", None
    torch.manual_seed(0)
    with torch.device(device):
        if name in ("resnet50", "vit"):
            import torchvision

            model = torchvision.models.get_model({"vit": "vit_b_16"}.get(name, name))
            model.to(memory_format=torch.channels_last)
            images = torch.randn(2 if tiny else 256 if name == "resnet50" else 64, 3, 224, 224)
            batch = images.contiguous(memory_format=torch.channels_last), torch.randint(1000, (len(images),))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            loss_of = lambda x, y: nn.functional.cross_entropy(model(x), y)  # noqa: E731
        else:
            model, shape = language_model(name, tiny, method == "liger")
            batch = (torch.randint(model.config.vocab_size, (2, 64) if tiny else shape),)
            optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    model.train()
    for block in model.modules() if method in ("checkpoint", "liger") else ():
        if type(block).__name__ in ("Bottleneck", "EncoderBlock", "GPT2Block", "LlamaDecoderLayer"):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if method == "compile":
        model.compile()

    def step(*batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=not (tiny or name.startswith("llama"))):
            loss = loss_of(*batch) if loss_of else model(*batch, labels=batch[0]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, (model, optimizer), batch


def budget_of(row: dict[str, Any], folder: Path) -> Any:
    """It may be a share of what another row has needed."""
    if "beside" not in row:
        return row.get("budget")
    other, share = row["beside"]
    while not (path := folder / f"{row['model']} {other}.json").exists():
        time.sleep(0.2)
    return int(share * found) if (found := json.loads(path.read_text()).get("allocated_bytes")) else "min"


def measure_trainer(row: dict[str, Any], folder: Path) -> None:
    """A Trainer's whole run, where each batch has another length. A step's time is the mean from the fifth on."""
    import transformers

    gpu, ends_s = row["device"] == "cuda", list[float]()

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            require_device(row["device"]).synchronize()
            ends_s.append(time.perf_counter())

    def batch_of(lengths: list[int]) -> dict[str, torch.Tensor]:
        ids = torch.randint(512, (4, lengths[0]), device="cpu")
        return {"input_ids": ids, "labels": ids}

    lengths = random.Random(0).sample(range(256, 1024) if gpu else range(16, 64), 24 if gpu else 6)
    budget = budget_of(row, folder)
    with alone_on_card(folder, 0):
        model = workload("llama-1b-lora", row["method"], row["device"])[1][0]
        quiet = {"use_cpu": not gpu, "disable_tqdm": True, "save_strategy": "no", "report_to": []}
        settings = transformers.TrainingArguments(
            str(folder / row["name"]), per_device_train_batch_size=1, num_train_epochs=1, **quiet
        )
        trainer = transformers.Trainer(model, settings, batch_of, lengths, callbacks=[Timer()])
        step = row["method"] == "lowtide" and lowtide.attach(trainer, budget=budget, timeout=10 if gpu else 1)
        start_s = time.perf_counter()
        loss = trainer.train().training_loss
    found = {"first_s": ends_s[3] - start_s, "step_s": (ends_s[-1] - ends_s[3]) / len(ends_s[4:]), "loss": loss}
    if gpu:
        found |= {
            "allocated_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }
    if step:
        print(step, step.plan, sep="\n")
    (partial_file := folder / f"{row['name']}.partial").write_text(json.dumps(found))
    partial_file.replace(folder / f"{row['name']}.json")


def measure_offloaded(row: dict[str, Any], folder: Path) -> None:
    """All weights of an 8B model, with clipping, on 128K tokens an update. The second update is timed."""
    gpu, device = row["device"] == "cuda", require_device(row["device"])
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    with alone_on_card(folder, 70 * 2**30 * gpu):
        _, (model, optimizer), (tokens,) = workload(row["model"], row["method"], row["device"])

        def step(is_last: bool) -> torch.Tensor:
            (loss := model(tokens, labels=tokens).loss).backward()
            if is_last:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        if row["method"] == "lowtide":
            step = lowtide.optimize(step, lowtide.offload(model, row["device"]), optimizer, budget="22GiB", timeout=10)
            if gpu:
                torch.cuda.set_per_process_memory_fraction(24 * 2**30 / device.memory_bytes())
                torch.cuda.reset_peak_memory_stats()
        times_s, count = [], 16 if gpu else 2
        for _ in range(2):
            start_s = time.perf_counter()
            loss = [step(at + 1 == count) for at in range(count)][-1].item()
            device.synchronize()
            times_s.append(time.perf_counter() - start_s)
        found = {"first_s": times_s[0], "step_s": times_s[1], "loss": loss}
        if gpu:
            found |= {"allocated_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": device.usage_bytes()[1]}
        found["bits"] = sum(checksum(span_of(each.detach())) for each in model.parameters())
        (folder / f"{row['name']}.json").write_text(json.dumps(found))
        if plan := getattr(step, "plan", None):
            print(plan)


def measure(row: dict[str, Any], folder: Path) -> tuple[Step, tuple[torch.Tensor, ...], dict[str, Any]]:
    gpu, found = row["device"] == "cuda", dict[str, Any]()
    synchronize = torch.cuda.synchronize if gpu else lambda: None

    def report(**figures: Any) -> None:
        found.update(figures)
        (partial_file := folder / f"{row['name']}.partial").write_text(json.dumps(found))
        partial_file.replace(folder / f"{row['name']}.json")

    def in_turn(device: Cuda, run: Any, time_s: Any = Cuda.time_s) -> float:
        with locked(folder / "kernel.lock"):
            return time_s(device, run)

    Cuda.time_s = in_turn
    if "allocator" in row:
        os.environ["LOWTIDE_CUDA_ALLOCATOR"] = row["allocator"]
    with locked(folder / "card.lock", fcntl.LOCK_SH):
        step, state, batch = workload(row["model"], row["method"], row["device"])
        if row["method"] == "lowtide":
            budget = budget_of(row, folder)
            if gpu and row.get("capped"):
                torch.cuda.empty_cache()
                torch.cuda.set_per_process_memory_fraction(CAP * budget / torch.cuda.mem_get_info()[1])
            step = lowtide.optimize(step, *state, budget=budget, timeout=10 if gpu else 1, **row.get("options", {}))
        with locked(folder / ("large.lock" if row["method"] == "eager" else f"{row['name']}.lock")):
            start_s = time.perf_counter()
            step(*batch).item()
            report(first_s=time.perf_counter() - start_s)
            for _ in range(4 if gpu else 1):
                step(*batch).item()
            if gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                step(*batch).item()
                report(allocated_bytes=torch.cuda.max_memory_allocated())
                torch.cuda.empty_cache()
    with alone_on_card(folder, torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() if gpu else 0):
        times_s, queueing_s = [], []
        for _ in range(12 if gpu else 3):
            retries = torch.cuda.memory_stats()["num_alloc_retries"] if gpu else 0
            start_s = time.perf_counter()
            loss = step(*batch)
            queueing_s.append(time.perf_counter() - start_s)
            synchronize()
            times_s.append(time.perf_counter() - start_s)
        report(step_s=statistics.median(times_s[2:]), host_s=statistics.median(queueing_s[2:]), loss=float(loss))
        if gpu:
            retries = torch.cuda.memory_stats()["num_alloc_retries"] - retries
            report(reserved_bytes=torch.cuda.max_memory_reserved(), retries=retries)
            torch.cuda.empty_cache()
    if plan := getattr(step, "plan", None):
        print(plan)
        report(promised_bytes=plan.arena_peak_bytes, predicted_s=plan.time_s)
    return step, batch, found


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    {"trainer": measure_trainer, "llama-8b": measure_offloaded}.get(given["model"], measure)(given, Path(sys.argv[2]))
