"""Whoever else can see a step's tensors finds what they would beside eager, or gets an error that says why."""

import ctypes
import multiprocessing.pool
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lowtide
from lowtide import private
from lowtide.measure.allocations import traced
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, classifier, mlp, run, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:lowtide has planned")
EXAMPLES = int(os.environ.get("LOWTIDE_TEST_EXAMPLES", 20))


def through_a_capsule(tensor):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)).numpy()


def in_numpys_memory(tensor):
    tensor.data = torch.from_numpy(array := tensor.detach().numpy().copy())
    return array


def in_shared_memory(tensor):
    """As another process sees it: by nothing that this one could count."""
    tensor.share_memory_()
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


VIEWS = {
    "numpy": lambda tensor: tensor.detach().numpy(),
    "dlpack": lambda tensor: np.from_dlpack(tensor.detach() if tensor.requires_grad else tensor),
    "dlpack of a slice": lambda tensor: np.from_dlpack(tensor.detach()[1:]),
    "a capsule": through_a_capsule,
    "from_numpy": in_numpys_memory,
    "shared memory": in_shared_memory,
}


def normed():
    """After one update, so that there is optimizer state, and with gradients that last."""
    loop = classifier(nn.Sequential(nn.BatchNorm1d(32), mlp(depth=1)), torch.optim.Adam, batches(1, rows=8) * 4)
    (model, optimizer), scale = loop.state, torch.ones(32)

    def step(x, y):
        optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(model(x * scale), y).backward()
        optimizer.step()

    step(*loop.batches[0])
    weight = model[1][0].weight
    seen = {"a weight": weight, "a buffer": model[0].running_mean, "an input": loop.batches[0][0], "a closure": scale}
    seen |= {"a gradient": weight.grad, "optimizer state": optimizer.state[weight]["exp_avg"]}
    return Loop(step, loop.state, loop.batches), seen


@pytest.mark.parametrize("role", normed()[1])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_from_before_the_call_is_read_and_written_as_in_eager(kind, role):
    def make():
        loop, tensors = normed()
        step, views = loop.step, []

        def watched(x, y):
            for view in views:
                view *= 0.5
            step(x, y)
            seen = [view.tolist() for view in views]
            for view in views:
                view += 1
            return seen

        loop.step, loop.between = watched, lambda call: call == 1 and views.append(VIEWS[kind](tensors[role]))
        return loop

    assert_trains_as_eager(make, timeout=0.01)


@pytest.mark.parametrize("kind", ["numpy", "dlpack"])
def test_a_view_does_not_dangle_after_a_spill(kind, either_tracker):
    def make():
        loop = classifier(mlp(128, 3), torch.optim.Adam, batches(3, 8, 128))
        weight, views = loop.state[0][3].weight, []
        view_of = lambda *tensors: views.extend(map(VIEWS[kind], tensors))  # noqa: E731
        loop.between = lambda call: call or view_of(weight, loop.state[1].state[weight]["exp_avg"])
        loop.extra = lambda: [view.tolist() for view in views]
        return loop

    assert assert_trains_as_eager(make, budget="min", spill=True, timeout=0.3).plan.spilled_bytes


def test_an_address_that_the_step_takes_stays_good_for_the_rest_of_the_call(either_tracker):
    def refilled():
        address, taken = (staging := torch.zeros(4, dtype=torch.uint8)).data_ptr(), []
        for number in (1, 2, 3):
            ctypes.memset(address, number, 4)
            taken.append(staging * 2)
        return torch.stack(taken)[:, 0].tolist()

    step = lowtide.optimize(refilled)
    assert [step() for _ in range(2)] == [[2, 4, 6]] * 2


def peak_bytes(prepare):
    model = mlp(128)
    kept = prepare(model)
    loop = classifier(model, lambda parameters: torch.optim.SGD(parameters, 0.1), batches(3, 1, 128))
    step = lowtide.optimize(loop.step, *loop.state, timeout=1)
    for batch in loop.batches:
        step(*batch)
    del kept
    return step.plan.peak_bytes


def from_a_file(model, folder, save, load):
    save(model.state_dict(), folder / "weights")
    model.load_state_dict(load(folder / "weights"), assign=True)


HARMLESS = {
    "a state dict": lambda model, _: model.state_dict(),
    "an output with its history": lambda model, _: model(torch.ones(1, 128)),
    "arrays that are gone": lambda model, _: (
        [p.detach().numpy().sum() for p in model.parameters()],
        model.state_dict(),
    ),
    "safetensors": lambda model, folder: (from_a_file(model, folder, save_file, load_file), model.state_dict()),
    "torch.load": lambda model, folder: from_a_file(model, folder, torch.save, torch.load),
    "a mapped file": lambda model, folder: from_a_file(model, folder, torch.save, lambda f: torch.load(f, mmap=True)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_weights_that_only_pytorch_can_reach_keep_their_savings(name, tmp_path):
    assert peak_bytes(lambda model: HARMLESS[name](model, tmp_path)) == peak_bytes(lambda _: None)


def test_a_view_that_the_step_drops_again_costs_no_copy():
    weight = torch.ones(2**18)
    step = lowtide.optimize(lambda: (weight.numpy().sum(), (weight * 2).sum())[1])
    assert step().item() == 2**19
    assert step.plan.peak_bytes < 2.1 * weight.nbytes


@pytest.mark.parametrize("pick", [lambda data, rows: data[rows], lambda data, _: data[:32], lambda data, _: data[:, 0]])
def test_only_what_a_kernel_uses_of_a_numpy_dataset_is_copied(pick):
    data = torch.from_numpy(np.arange(2**22, dtype="f").reshape(-1, 256))
    step = lowtide.optimize(lambda rows: pick(data, rows + 1).sin().sum())
    for _ in range(2):
        result, allocations = traced(lambda: step(torch.arange(32)))
        assert torch.equal(result, pick(data, torch.arange(1, 33)).sin().sum())
        assert max(each.size_bytes for each in allocations) < data.nbytes / 16


def test_the_copy_of_a_shared_batch_counts_against_the_budget():
    batch, step = np.ones(2**18, "f"), lowtide.optimize(lambda x: x.sin().sum())
    step(torch.from_numpy(batch))
    assert step.plan.peak_bytes >= 3 * batch.nbytes


def test_a_tensor_that_no_argument_lists_is_not_copied_at_every_call(either_tracker):
    tables = [torch.ones(2**18)]
    step = lowtide.optimize(lambda: torch.cat(tables).sum())
    for _ in range(2):
        for _ in range(2):
            step()
        assert step.plan.peak_bytes < 2.1 * tables[0].nbytes
        tables[0] = torch.ones(2**18)


@contextmanager
def woken_thread():
    """Gives a function that has a waiting thread do some work, in a way that no patch sees."""
    inbox, outbox = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        for work in iter(inbox.get, None):
            try:
                outbox.put(work())
            except RuntimeError as error:
                outbox.put(error)

    def ask(work):
        inbox.put(work)
        if isinstance(answer := outbox.get(), Exception):
            raise answer
        return answer

    (thread := threading.Thread(target=serve)).start()
    try:
        yield ask
    finally:
        inbox.put(None)
        thread.join()


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda model, _: model[0].weight.tolist(), "put off a write"),
        (lambda model, _: model[0].weight.is_shared() or model[0].weight.detach().clone(), "put off a write"),
        (lambda _, x: x.numpy().fill(1), "another thread has written"),
        (lambda _, x: np.from_dlpack(x).fill(1), "another thread has written"),
        (lambda _, x: x.add_(1), r"another thread has written to a tensor of shape \[256, 32\]"),
    ],
)
def test_a_thread_that_is_woken_unseen_gets_an_error_and_nothing_changes(work, cause, either_tracker):
    loop = classifier()
    step = lowtide.optimize(
        lambda x, y, wake: (loop.step(x, y), wake and ask(lambda: work(loop.state[0], x))), *loop.state
    )
    with woken_thread() as ask:
        for _ in range(2):
            step(*loop.batches[0], False)
        before = snapshot(loop)
        with pytest.raises(lowtide.CaptureError, match=f"{cause}.*submit"):
            step(*(part.clone() for part in loop.batches[0]), True)
    assert_same(snapshot(loop), before)


def test_a_woken_thread_may_read_what_the_step_only_reads():
    model = mlp()
    with woken_thread() as ask:
        step = lowtide.optimize(lambda x: (model(x).sum().item(), ask(model[0].bias.tolist))[1], model)
        assert step(torch.ones(1, 32)) == model[0].bias.tolist()


def test_a_view_that_a_woken_thread_takes_sees_the_update(either_tracker):
    def make():
        loop, views = classifier(mlp(depth=1)), []
        model, optimizer = loop.state

        def step(x, y):
            nn.functional.cross_entropy(model(x), y).backward()
            views[:] = [ask(lambda: model[0].bias.detach().numpy())]
            optimizer.step()
            return views.pop().tolist()

        return Loop(step, loop.state, loop.batches)

    with woken_thread() as ask:
        assert_trains_as_eager(make, timeout=0.01)


@pytest.mark.parametrize("kind", [queue.Queue, multiprocessing.Queue])
def test_a_tensor_that_is_put_in_a_queue_can_be_read_at_the_other_end(kind):
    line, seen = kind(), []
    step = lowtide.optimize(
        lambda x: (line.put({"loss": x.sum() * 2}), seen.append(ask(lambda: line.get()["loss"].item())))
    )
    with woken_thread() as ask:
        for number in range(3):
            step(torch.full((2,), float(number)))
    assert seen == [0, 4, 8]


def test_a_static_step_refuses_to_write_memory_that_two_storages_share():
    one, other = map(torch.from_numpy, [np.ones(4, "f")] * 2)
    with pytest.raises(lowtide.CaptureError, match=r"shares its memory.*Leave `static` out"):
        lowtide.optimize(lambda: (one * 2, other.add_(1))[0] + one, static=True)()
    assert one.tolist() == [1] * 4


def test_an_extension_cannot_read_a_weight_whose_update_is_pending():
    loop = classifier()
    step = lowtide.optimize(
        lambda *b: (loop.step(*b), torch._C.TensorBase.data_ptr(loop.state[0][0].bias)), *loop.state
    )
    with pytest.raises(lowtide.CaptureError, match=r"test_visibility.py.*C\+\+ extension"):
        step(*loop.batches[0])


def test_a_new_shape_or_new_data_for_an_input_is_no_write_by_another_thread(either_tracker):
    def function(x, y):
        before = x + y
        x.unsqueeze_(0)
        y.data = y + 1
        return before + x + y.mul_(2)

    step = lowtide.optimize(function)
    assert [step(torch.ones(1), torch.ones(1)).item() for _ in range(3)] == [7] * 3


def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


@pytest.fixture(scope="module")
def helpers():
    with ThreadPoolExecutor(1) as executor, multiprocessing.pool.ThreadPool(1) as pool:
        yield [in_a_thread, lambda work: executor.submit(work).result(), pool.apply]


class Program:
    """Each move does one thing that a training script might, between or around the kernels of a step."""

    def __init__(self, helpers, optimizer, sharing):
        self.model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.weight, self.helpers, self.seen, self.views = self.model[0].weight, helpers, [], []
        if sharing == "tied":
            self.model[3].weight = nn.Parameter(self.weight.data)
        elif sharing == "flat":
            nn.utils.vector_to_parameters(
                nn.utils.parameters_to_vector(self.model.parameters()).detach(), self.model.parameters()
            )
        self.optimizer, self.staging, self.hooks = optimizer(self.model.parameters()), torch.randn(4, 8), []
        self.state = self.optimizer.state

    def learn(self, _):
        self.model(self.staging.clone()).square().mean().backward()

    def update(self, _):
        self.optimizer.step()

    def drop_gradients(self, choice):
        self.optimizer.zero_grad(set_to_none=choice % 2 == 0)

    def _tensor(self, choice):
        state = self.state.get(self.weight, {})
        tensors = self.weight, self.staging, self.model[1].running_mean, self.weight.grad, *state.values()
        tensors = [tensor for tensor in tensors if tensor is not None and tensor.dim()]
        return tensors[choice % len(tensors)]

    def take_a_view(self, choice):
        self.views.append(VIEWS["numpy" if choice % 3 else "dlpack"](self._tensor(choice // 3)))

    def drop_the_views(self, _):
        self.views.clear()

    def read_the_views(self, _):
        self.seen.append([view.tolist() for view in self.views])

    def write_the_views(self, _):
        for view in self.views:
            view *= 0.75

    def read_in_a_thread(self, choice):
        tensor = self._tensor(choice // 3)
        self.helpers[choice % 3](lambda: self.seen.append(tensor.tolist()))

    def write_in_a_thread(self, choice):
        tensor = self._tensor(choice // 3).detach()
        self.helpers[choice % 3](lambda: tensor.mul_(0.5))

    def write_in_place(self, choice):
        self._tensor(choice).detach().mul_(0.9)

    def read_a_value(self, choice):
        self.seen.append(self._tensor(choice).detach().sum().item())

    def clear_state(self, choice):
        (self.state if choice % 2 else self.state.get(self.weight, {})).clear()

    def replace_state(self, choice):
        entry = self.state.get(self.weight, {})
        entry.update({key: item * 0.5 if choice % 2 else item.clone() for key, item in entry.items() if item.dim()})

    def reload_state(self, _):
        self.optimizer.load_state_dict(self.optimizer.state_dict())
        self.state = self.optimizer.state

    def edit_the_group(self, choice):
        group = self.optimizer.param_groups[0]
        group.update(lr=0.01 * (1 + choice), weight_decay=0.1 * (choice % 2))

    def add_hooks(self, _):
        def before(optimizer, *_):
            optimizer.param_groups[0]["lr"] *= 0.9

        def after(optimizer, args, kwargs):
            self.seen.append((args[0] is optimizer, len(args), kwargs, sorted(optimizer.state.get(self.weight, ()))))

        self.hooks += self.optimizer.register_step_pre_hook(before), self.optimizer.register_step_post_hook(after)


class OwnAdam(torch.optim.Adam):
    pass


CALLS = 4
MOVES = [name for name in vars(Program) if not name.startswith("_")]
OPTIMIZERS = [
    torch.optim.Adam,
    OwnAdam,
    lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
]
moves = st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 20), st.integers(1, 2**CALLS - 1)), max_size=4)


@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(
    st.tuples(moves, moves, moves, moves),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from(["apart", "apart", "tied", "flat"]),
    st.sampled_from([{}, {"budget": "min"}, {"budget": "min", "spill": True}]),
    st.booleans(),
)
def test_aliases_threads_and_edits_to_optimizer_state_give_eagers_results(
    helpers, parts, optimizer, sharing, options, compiled
):
    before, middle, after, outside = parts
    inside = [*before, ("learn", 0, -1), *middle, ("update", 0, -1), *after]

    def make():
        program = Program(helpers, optimizer, sharing)

        def play(listed, call):
            for name, choice, calls in listed:
                if calls >> call & 1:
                    getattr(program, name)(choice)

        extra = lambda: (program.seen, program.staging, [view.tolist() for view in program.views])  # noqa: E731
        state, data = (program.model, program.optimizer), [(call,) for call in range(CALLS)]
        return Loop(lambda call: play(inside, call), state, data, lambda call: play(outside, call), extra)

    expected, _ = run(make, lambda loop: loop.step)
    with pytest.MonkeyPatch.context() as patch:
        if not compiled and private.CAN_SWAP_DATA:
            patch.setattr("lowtide.capture.loading._has_compiled_tracker", lambda: False)
        found, _ = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, timeout=0.01, **options))
    assert_same(found, expected)
