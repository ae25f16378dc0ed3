"""Nothing ends the process, and no signal leaves anything of lowtide's in PyTorch."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lowtide
from lowtide import private
from lowtide.capture import patches
from lowtide.cli.main import main
from lowtide.core import support
from lowtide.ir import switches
from tests.loops import assert_same, batches, classifier, mlp, snapshot


def everything_global():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    attributes = [vars(owner).get(name) for owner, name, _ in patches.TABLE]
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    modes = torch._C._len_torch_dispatch_stack(), switches.thread_modes(), torch.autograd.is_multithreading_enabled()
    return str(keys), attributes, handlers, modes, switches.current(), patches.is_following()


@pytest.fixture
def exits_on_sigterm():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_at_any_moment_leaves_pytorch_clean_and_the_step_done_or_not(number, error, exits_on_sigterm):
    """The signal comes as the n-th function starts, since Python looks for signals there."""
    loop = classifier(nn.Sequential(nn.BatchNorm1d(32), mlp(depth=1, dropout=0.1)), torch.optim.SGD, batches(1, 8))
    step = lowtide.optimize(torch.autocast("cpu", enabled=False)(loop.step), *loop.state)
    for _ in range(3):
        step(*loop.batches[0])
    clean, outcomes, counter = everything_global(), set(), loop.state[0][0].num_batches_tracked

    def at_each_call(frame, event, _):
        if event == "call" and not next(events):
            sys.setprofile(None)
            sent.append(True)
            signal.getsignal(number)(number, frame)

    for moment in itertools.count(0, 3):
        events, sent, before, count = itertools.count(-moment), [], snapshot(loop), int(counter)
        try:
            sys.setprofile(at_each_call)
            step(*loop.batches[0])
            sys.setprofile(None)
        except error:
            outcomes.add(done := int(counter) - count)
            if not done:
                assert_same(snapshot(loop), before)
        else:
            assert not sent
            break
        assert everything_global() == clean
    assert outcomes == {0, 1}


def test_a_handler_that_saves_the_model_waits_until_the_weights_are_whole(monkeypatch):
    loop, seen = classifier(), []
    step, sgd = lowtide.optimize(loop.step, *loop.state), sys.modules["torch.optim.sgd"]
    update, before = sgd.sgd, signal.signal(signal.SIGUSR1, lambda *_: seen.append(snapshot(loop)))
    monkeypatch.setattr(
        sgd, "sgd", lambda *args, **named: (signal.raise_signal(signal.SIGUSR1), update(*args, **named))
    )
    try:
        step(*loop.batches[0])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same(seen[-1], snapshot(loop))


def test_ctrl_c_stops_a_search(monkeypatch):
    loop, asked = classifier(mlp(depth=8)), []

    def clock_s():
        asked.append(signal.raise_signal(signal.SIGINT))
        return 0.0

    monkeypatch.setattr("lowtide.solve.limits.clock_s", clock_s)
    before = snapshot(loop)
    with pytest.raises(KeyboardInterrupt):
        lowtide.optimize(loop.step, *loop.state, budget="min", timeout=1e6)(*loop.batches[0])
    assert len(asked) < 20
    assert_same(snapshot(loop), before)


def test_sparse_buffers_are_no_trouble(either_tracker):
    model = nn.Linear(4, 4)
    model.left, model.right = (nn.Buffer(torch.rand(4, 4).to_sparse()) for _ in range(2))
    function = lambda x: model.left @ (model.right @ model(x))  # noqa: E731
    step = lowtide.optimize(function, model)
    assert all(torch.equal(step(x), function(x)) for x in torch.rand(2, 4, 4))


def test_odd_tensors_elsewhere_in_the_process_are_no_trouble():
    kept = [torch.ones(2).to_mkldnn(), torch.eye(2).to_sparse_csr(), torch.ones(2, device="meta"), nn.LazyLinear(2)]
    kept += torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), torch._efficientzerotensor(2)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        transform(lambda x: kept.append(x) or x.sum())(torch.ones(2))
    with torch.inference_mode():
        kept.append(torch.ones(2)[1:])
    assert lowtide.optimize(lambda: kept[-1] + 1)().item() == 2


def test_a_model_on_an_unknown_device_is_refused_by_name():
    with pytest.raises(lowtide.CaptureError, match=r"weight is on the device 'meta'"):
        lowtide.optimize(nn.Linear(4, 4, device="meta"))(torch.empty(4, 4, device="meta"))
    with pytest.raises(lowtide.CaptureError, match=r"test_process.py.*device 'xpu'"):
        lowtide.optimize(lambda x: aten_copy(x, device="xpu"))(torch.ones(1))


aten_copy = torch.ops.aten._to_copy.default


def test_it_follows_in_python_where_another_library_has_the_dispatch_key():
    program = """
import torch, lowtide
library = torch.library.Library("_", "IMPL")
library.fallback(lambda *_: None, "Fake")
step = lowtide.optimize(lambda x: x + 1)
print([step(torch.ones(())).item() for _ in range(2)])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == ((0, "[2.0, 2.0]\n") if private.CAN_SWAP_DATA else (1, ""))
    assert done.stderr.count("another library has taken PyTorch's dispatch key") == 1


def test_another_platform_gets_one_clear_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(lowtide.InputError, match=r"only on Linux.*darwin"):
        lowtide.optimize(print)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(lowtide.InputError, match=r"win32.*WSL"):
        lowtide.attach  # noqa: B018
    assert (main(["plan", "resnet18"]), capsys.readouterr().err.count("\n")) == (2, 1)


@pytest.mark.parametrize("version", ["2.10.0", "2.15.0.dev20270101+cpu", "3.0.0"])
def test_a_release_of_pytorch_that_was_not_tested_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(lowtide.InputError, match=r"PyTorch 2.11 to 2.14.*pip install"):
        lowtide.optimize  # noqa: B018


def test_the_installer_is_told_the_same_releases():
    oldest, (major, minor) = ".".join(map(str, support.OLDEST_TORCH)), support.NEWEST_TORCH
    assert f'"torch>={oldest},<{major}.{minor + 1}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.mark.parametrize("function", [torch.prod, lambda x: x.cumprod(0), lambda x: x.masked_fill(x > 0, x[0])])
def test_a_backward_with_another_formula_under_a_dispatch_mode_is_eagers_or_refused(either_tracker, request, function):
    def gradient(x):
        return torch.autograd.grad(function(x).sum(), x)[0]

    step, x = lowtide.optimize(gradient), torch.linspace(-1.3, 1.7, 37).requires_grad_()
    if "compiled" in request.node.name:
        assert torch.equal(step(x), gradient(x))
    else:
        with pytest.raises(lowtide.CaptureError, match=r"Backward\d would round differently.*compiler"):
            step(x)
