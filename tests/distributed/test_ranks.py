import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.ranks import SCENARIOS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One launch of two gloo ranks on loopback runs every scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "tests.distributed.ranks", folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))], done.stderr[-3000:]


def test_two_ranks_hold_against_plain_ddp(outcomes):
    found, log = outcomes
    assert found == [dict.fromkeys(SCENARIOS, "passed")] * 2, log
