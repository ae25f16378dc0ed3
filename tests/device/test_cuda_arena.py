"""The GPU's arena, put in front of the CPU's allocator. That cannot be undone, so it gets a process of its own."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from lowtide.core.errors import InputError
from lowtide.device import cuda, cuda_arena

PROGRAM = """
from contextlib import nullcontext
from unittest.mock import Mock

import torch

from lowtide.device import cuda_arena
from lowtide.device.arena import Script, loaded

torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.stream = Mock(), Mock(), nullcontext
arena = cuda_arena.BlockArena(loaded(cuda_arena._SOURCE, 0, 512), torch.device("cpu"))
start, script = arena.reserve(2**20), Script([(1000, 0), (4096, 1024), (2048, 512)])
with arena.tracing() as events:
    arena.arm(script.address)
    second, first, overlapping, stranger = (torch.empty(n, dtype=torch.uint8) for n in (4096, 1001, 2048, 9000))
    arena.arm(None)
    del first, stranger
assert [size for _, size in events] == [4096, 1024, 2048, 9216, 0, 0], events
assert [address - start for address, _ in events[:2]] == [1024, 0]
assert not any(start <= address < start + 2**20 for address, _ in events[2:4])
assert arena.missed_bytes == 2048 + 9216

second.fill_(7)
arena.release()
assert arena.reserve(2**20) != start and torch.zeros(2**20, dtype=torch.uint8).data_ptr() != start
assert bool((second == 7).all()) and len(arena._in_use) == 1
del second
arena.release()
assert not arena._in_use
"""


def test_planned_requests_get_their_places_and_a_block_outlives_every_tensor_in_it():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def settings(monkeypatch):
    """What lowtide asks of PyTorch's allocator."""
    asked = []
    for name in ("LOWTIDE_CUDA_ALLOCATOR", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "init", Mock())
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr("lowtide.private.set_allocator_settings", asked.append)
    monkeypatch.setattr("lowtide.private.allocator_settings", str)
    monkeypatch.setattr(cuda, "block_arena", Mock())
    monkeypatch.setattr(cuda, "chosen_allocator", cuda_arena.chosen_allocator.__wrapped__)
    return asked


@pytest.mark.parametrize(
    ("choice", "static", "expands", "has_arena"),
    [("", False, True, False), ("", True, True, True), ("arena", False, True, True), ("pytorch", True, False, False)],
)
def test_the_arena_is_for_static_steps_and_all_can_be_declined(
    settings, monkeypatch, choice, static, expands, has_arena
):
    monkeypatch.setenv("LOWTIDE_CUDA_ALLOCATOR", choice)
    assert bool(cuda.Cuda(torch.device("cuda", 0)).prepare_allocator(static)) == has_arena
    assert settings == ["expandable_segments:True"] * expands


def test_a_setting_that_was_made_at_run_time_stays(settings, monkeypatch):
    for own in ("expandable_segments:False", "garbage_collection_threshold:0.5"):
        monkeypatch.setattr("lowtide.private.allocator_settings", lambda own=own: own)
        cuda.chosen_allocator()
    assert settings == ["garbage_collection_threshold:0.5,expandable_segments:True"]


def test_the_users_own_settings_stay_and_an_unknown_choice_is_refused(settings, monkeypatch):
    for own in ("expandable_segments:False", "max_split_size_mb:64"):
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
        cuda.chosen_allocator()
    assert settings == ["max_split_size_mb:64,expandable_segments:True"]
    monkeypatch.setenv("LOWTIDE_CUDA_ALLOCATOR", "arean")
    with pytest.raises(InputError, match="arena"):
        cuda.chosen_allocator()
