import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.distributed.ranks import SCENARIOS


def outcomes(folder, ranks, *names, module="ranks"):
    """One launch of gloo ranks on loopback runs these scenarios, or all."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [sys.executable, *launch, "-m", f"tests.distributed.{module}", folder, *names],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))], done.stderr[-3000:]


def test_two_ranks_hold_against_plain_ddp(tmp_path):
    found, log = outcomes(tmp_path, 2)
    assert found == [dict.fromkeys(SCENARIOS, "passed")] * 2, log


def test_three_ranks_get_the_bits_of_ddp(tmp_path):
    names = "any_number_of_ranks_get_the_bits_of_ddp", "the_reducer_goes_before_the_first_forward"
    found, log = outcomes(tmp_path, 3, *names)
    assert found == [dict.fromkeys(names, "passed")] * 3, log
