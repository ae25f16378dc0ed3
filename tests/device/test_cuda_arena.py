"""The GPU's arena, put in front of the CPU's allocator. That cannot be undone, so it gets a process of its own."""

import subprocess
import sys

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
