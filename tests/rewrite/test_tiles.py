"""Tiles against eager: the same bits by default, and as accurate with `exact=False`."""

import copy
import random
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from trl.kernels import ChunkedLogProbFunction

import lowtide
from lowtide.core.graph import Tiling
from lowtide.formats import files
from lowtide.ir import loss_gradient
from lowtide.ir.calls import KernelCall, Layout, Part, Trial, View
from lowtide.ir.tensors import layout_of
from lowtide.measure import trials, verdicts
from lowtide.planning import tiling
from lowtide.planning.recording import record
from lowtide.planning.tiling import Level, assume_same_bits, levels
from lowtide.rewrite import tiles
from lowtide.rewrite.tiles.axes import Tile, period_bytes
from tests.loops import Loop, assert_trains_as_eager, training

WIDTH, CLASSES = 16, 2048


@pytest.fixture
def forced(monkeypatch):
    """Tiles of a given share of the largest tensor, whether or not they help."""

    def force(share=1 / 4):
        def choose(graph, budget, exact, *_):
            tile_bytes = int(share * max(graph.sizes_bytes[v] for op in graph.operators for v in op.makes))
            tiling = tiles.find_tiling(graph, tile_bytes, assume_same_bits if exact else None)
            return [Level(tiles.tiled(graph, tiling), tile_bytes) if tiling else Level(graph)]

        monkeypatch.setattr("lowtide.planning.tiling.choose", choose)
        return {"budget": 10**9, "timeout": 0.05}

    return force


def forget_verdicts(monkeypatch):
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(trials, "_lasts", lambda _: False)


def plain(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def per_token(logits, labels):
    picked = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
    return -functional.logsigmoid(picked.sum((1, 2)).diff()).mean()


def distilled(logits, labels):
    teacher = (logits.detach() * 0.5).softmax(-1)
    return -(teacher * logits.log_softmax(-1)).sum(-1).mean()


LOSSES = {
    "mean": plain,
    "sum": lambda logits, labels: plain(logits, labels, reduction="sum"),
    "class zero ignored": lambda logits, labels: plain(logits, labels.clamp(min=0), ignore_index=0),
    "by row": lambda logits, labels: plain(logits, labels, reduction="none").square().mean(),
    "soft-capping": lambda logits, labels: plain((logits / 3).tanh() * 3, labels),
    "label smoothing": lambda logits, labels: plain(logits, labels, label_smoothing=0.1),
    "z-loss": lambda logits, labels: plain(logits, labels) + logits.logsumexp(-1).square().mean() / 10,
    "distillation": distilled,
    "per-token log-probabilities": per_token,
    "read before backward": lambda logits, labels: (loss := plain(logits, labels)) * (loss.item() > 0),
}


def head(loss=plain, lengths=(64, 64), bias=True, frozen=False, dtype=torch.float32, autocast=False, optimizer=None):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES, bias=bias)).to(dtype)
    model[1].requires_grad_(not frozen)
    optimizer = optimizer(model.parameters()) if optimizer else torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(x, labels):
        with torch.autocast("cpu", enabled=autocast):
            return loss(model(x), labels)

    labels = [torch.randint(-200, CLASSES, (4, length)) for length in lengths]
    data = [(torch.randn(*each.shape, WIDTH, dtype=dtype), each.masked_fill(each < 0, -100)) for each in labels]
    return Loop(training(optimizer, loss_of), (model, optimizer), data)


@pytest.mark.parametrize("name", LOSSES)
def test_any_head_and_loss_keeps_eagers_bits_in_less_memory(name):
    plan = assert_trains_as_eager(lambda: head(LOSSES[name], frozen=True), budget="30%", timeout=0.3).plan
    assert plan.tiled_operators >= 4 and plan.exact
    assert "keep eager's bits" in str(plan)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"autocast": True, "bias": False}])
def test_a_head_that_trains_keeps_eagers_bits_at_every_length(forced, options):
    step = assert_trains_as_eager(lambda: head(lengths=(64, 64, 61, 37, 70, 3), **options), **forced())
    assert step.solves <= 3


@pytest.mark.parametrize(
    "kind",
    [
        *(getattr(torch.optim, name) for name in ("AdamW", "NAdam", "Adagrad", "Rprop", "ASGD")),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
        partial(torch.optim.Adam, amsgrad=True, foreach=True),
    ],
)
def test_a_large_parameter_is_updated_by_rows_with_eagers_bits_and_state(forced, kind):
    step = assert_trains_as_eager(lambda: head(lengths=[16] * 3, optimizer=kind), **forced(1 / 16))
    assert "updated 512 rows at a time" in str(step.plan)


def test_an_optimizer_that_looks_at_a_whole_matrix_gets_it_whole(forced):
    step = assert_trains_as_eager(lambda: head(lengths=[16] * 2, optimizer=torch.optim.Adafactor), **forced(1 / 16))
    assert step.plan.tiled_operators and "rows at a time" not in str(step.plan)


@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"loss": LOSSES["soft-capping"]}])
def test_a_head_that_trains_never_holds_the_whole_gradient_of_its_logits(forced, monkeypatch, options):
    monkeypatch.setattr(tiles, "_TILES_FOR_COLUMNS", 4)
    step = assert_trains_as_eager(lambda: head(lengths=(128, 117, 128), bias=False, **options), **forced(1 / 16))
    narrowest_bytes = 2 * 4 * 128 * CLASSES
    assert step.plan.exact and step.plan.peak_bytes < narrowest_bytes


@pytest.mark.parametrize("name", ["label smoothing", "z-loss", "read before backward", "class zero ignored", "by row"])
def test_columns_are_redone_only_where_that_keeps_the_bits(forced, monkeypatch, name):
    monkeypatch.setattr(tiles, "_TILES_FOR_COLUMNS", 1)
    step = assert_trains_as_eager(lambda: head(LOSSES[name], bias=False), **forced())
    assert ("loss_gradient" in step.listing()) == (name not in ("label smoothing", "z-loss"))


def test_a_head_whose_columns_fail_their_trial_is_not_worked_out_twice(forced, monkeypatch):
    monkeypatch.setattr(tiles, "_TILES_FOR_COLUMNS", 1)
    forget_verdicts(monkeypatch)
    monkeypatch.setattr(loss_gradient, "agrees", lambda *_: False)
    step = assert_trains_as_eager(lambda: head(bias=False), **forced())
    assert step.plan.tiled_operators and "/again" not in step.listing()


@given(st.integers(1, 9), st.integers(2, 300), st.integers(0, 99))
def test_any_columns_of_the_gradient_have_autograds_bits(rows, width, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = (5 * torch.randn(rows, width, generator=generator)).requires_grad_()
    targets, weights = torch.randint(width, (rows,), generator=generator), torch.randn(rows, generator=generator)
    functional.cross_entropy(logits, targets, reduction="none").backward(weights)
    for classes in torch.arange(width).split(1 + seed):
        scores = logits.detach().log_softmax(1)[:, classes]
        found = loss_gradient.loss_gradient(scores, -weights[:, None], targets[:, None], classes)
        assert torch.equal(found, logits.grad[:, classes])


def test_a_static_step_replays_its_tiles(forced):
    assert assert_trains_as_eager(lambda: head(lengths=[64] * 4), static=True, **forced()).plan.tiled_operators


@pytest.mark.parametrize(("squash", "is_cut"), [(torch.tanh, True), (torch.sigmoid, False)])
def test_at_odd_sizes_a_function_is_cut_only_if_its_scalar_code_rounds_alike(forced, monkeypatch, squash, is_cut):
    monkeypatch.setattr(f"{__name__}.CLASSES", CLASSES + 1)
    monkeypatch.setattr("lowtide.rewrite.tiles.exactness._SAME_IN_MOST_BUILDS", {"tanh", "sigmoid"})
    tried, same_bits = {}, tiling.same_bits

    def noting(trial, room_bytes):
        tried.setdefault(trial.target, found := same_bits(trial, room_bytes))
        return found

    monkeypatch.setattr(tiling, "same_bits", noting)
    assert_trains_as_eager(lambda: head(lambda x, y: plain(squash(x), y), (61, 37), frozen=True), **forced())
    assert tried[f"aten.{squash.__name__}.default"] is is_cut


def test_soft_capping_fits_its_budget_at_odd_sizes_too(monkeypatch):
    monkeypatch.setattr(f"{__name__}.CLASSES", CLASSES + 1)
    assert_trains_as_eager(lambda: head(LOSSES["soft-capping"], (64, 61), frozen=True), budget="30%", timeout=0.3)


def test_no_tiles_where_they_do_not_help():
    for budget in (None, "100%"):
        assert not assert_trains_as_eager(head, budget=budget, timeout=0.1).plan.tiled_operators


def test_a_product_that_was_not_seen_to_keep_the_bits_stays_whole(forced, monkeypatch):
    monkeypatch.setattr("lowtide.planning.tiling.same_bits", lambda *_: False)
    step = assert_trains_as_eager(lambda: head(dtype=torch.bfloat16), **forced())
    source = step.listing()
    assert "_log_softmax" in source and "/tile" in source
    assert not any("/tile" in line for line in source.splitlines() if "mm." in line)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return ((query @ key.mT / 2 + x[:, None, None, :, 0]).softmax(-1) @ value).square().mean()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 2048), nn.Linear(1024, 8)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up).square().mean()


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(2, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(4), nn.Conv2d(32, 2, 1))

    def forward(self, x):
        return super().forward(x).square().mean()


BLOCKS = {Attention: (2, 256, 8), Gated: (2, 128, 8), Convolutions: (8, 2, 32, 32)}


@pytest.mark.parametrize("kind", BLOCKS)
def test_attention_feed_forward_blocks_and_convolutions_keep_eagers_bits(forced, kind):
    def make():
        model = kind()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Loop(training(optimizer, model), (model, optimizer), [(torch.randn(BLOCKS[kind]),)] * 2)

    assert assert_trains_as_eager(make, **forced()).plan.tiled_operators >= 2


def gradients(model, loss_of, batch, **options):
    def step(*batch):
        loss_of(model, *batch).backward()

    step = lowtide.optimize(step, model, **options) if options else step
    model.zero_grad()
    step(*batch)
    return [parameter.grad.double() for parameter in model.parameters()], step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [*BLOCKS, None])
def test_sums_over_tiles_are_about_as_near_to_float64_as_eager_is(forced, kind, dtype):
    torch.manual_seed(0)
    if kind:
        model, batch, loss_of = kind().to(dtype), [torch.randn(BLOCKS[kind], dtype=dtype)], kind.forward
    else:
        loop = head(dtype=dtype)
        model, batch = loop.state[0], loop.batches[0]
        loss_of = lambda model, x, labels: functional.cross_entropy(model(x).flatten(0, 1), labels.flatten())  # noqa: E731
    eager, (ours, step) = (
        gradients(model, loss_of, batch)[0],
        gradients(model, loss_of, batch, exact=False, **forced(1 / 8)),
    )
    truth, _ = gradients(copy.deepcopy(model).double(), loss_of, [batch[0].double(), *batch[1:]])
    for found, usual, true in zip(ours, eager, truth, strict=True):
        assert (found - true).norm() <= 3 * (usual - true).norm() + 1e-6 * true.norm()
    assert not step.plan.exact and "may round differently" in str(step.plan)
    assert step.plan.peak_bytes < 0.7 * step.plan.eager_peak_bytes


def test_a_large_total_is_kept_in_blocks_and_has_the_same_sums(forced, monkeypatch):
    def summed():
        torch.manual_seed(0)
        loop = head(dtype=torch.bfloat16, bias=False)
        loss_of = lambda model, x, labels: plain(model(x), labels)  # noqa: E731
        found, step = gradients(loop.state[0], loss_of, loop.batches[0], exact=False, **forced(1 / 8))
        return found, "/block3" in step.listing()

    whole, in_blocks = summed()
    monkeypatch.setattr("lowtide.rewrite.tiles.emit.LARGE_TOTAL_BYTES", 0)
    found, now_in_blocks = summed()
    assert (in_blocks, now_in_blocks) == (False, True)
    torch.testing.assert_close(found, whole, rtol=1e-2, atol=1e-6)


LINKS = [
    lambda h, x: h.tanh(),
    lambda h, x: functional.silu(h),
    lambda h, x: functional.gelu(h).add_(1),
    lambda h, x: h.softmax(-1) * 50,
    lambda h, x: h.softmax(1) * 50,
    lambda h, x: h - h.logsumexp(-1, keepdim=True),
    lambda h, x: h * x[..., :1] + x[0, 0, 0],
    lambda h, x: h + x[:1, :, :1],
    lambda h, x: h.bfloat16().exp2().clamp(max=4).float(),
    lambda h, x: torch.where(h > 0, h, h.amax(-1, keepdim=True)),
    lambda h, x: h.transpose(0, 1).contiguous().transpose(0, 1),
    lambda h, x: torch.cat(h.chunk(2, -1)[::-1], -1),
    lambda h, x: h - h.mean(1, keepdim=True),
    lambda h, x: functional.dropout(h, 0.2),
    lambda h, x: h.flip(1) * h,
    lambda h, x: h + h.sum().item() / h.numel(),
    lambda h, x: torch.add(h, h.exp().log(), alpha=0.3),
]


@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(st.sampled_from(LINKS), min_size=1, max_size=5), st.sampled_from([128, 250]), st.integers(0, 99))
def test_a_random_chain_keeps_eagers_bits_at_random_sizes(forced, links, width, seed):
    def make():
        model, draw = nn.ModuleList([nn.Linear(4, width), nn.Linear(width, 2)]), random.Random(seed)
        optimizer = torch.optim.SGD(model[0].parameters(), 0.01)

        def loss_of(x):
            hidden = model[0](x)
            for link in links:
                hidden = link(hidden, x)
            return model[1](hidden).sigmoid().mean()

        shapes = [(4, 64), *((draw.randint(2, 4), draw.randint(20, 66)) for _ in range(3))]
        return Loop(training(optimizer, loss_of), (model, optimizer), [(torch.randn(*each, 4),) for each in shapes])

    assert_trains_as_eager(make, **forced())


@given(st.permutations(range(3)), st.integers(0, 2), st.integers(2, 4), st.integers(32, 50))
def test_the_tiles_of_a_view_are_its_slices(order, dim, count, length):
    shape = [length if at == dim else 3 for at in range(3)]
    whole = torch.arange(9.0 * length).view([shape[at] for at in order]).permute([order.index(at) for at in range(3)])
    layout, slices = layout_of(whole), []
    assert period_bytes(layout, (dim,)) == 4 * length * whole.stride(dim)
    for index in range(count):
        slices.append(whole.as_strided(*Tile((dim,), index, count, False, False)(layout)[:3]))
        assert Tile((dim,), index, count, False, True)(layout) == layout_of(slices[-1].clone())
    assert torch.equal(torch.cat(slices, dim), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trial_sees_a_library_that_sums_small_tiles_in_another_order(monkeypatch, dtype):
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((1024, 600), (600, 9000), (1024, 9000))]
    layouts = [layout_of(each)._replace(device="cpu") for each in tensors]

    def call(found):
        left, right, result = (View(at, layout) for at, layout in enumerate(found))
        return KernelCall((left, right), results=(result,))

    def cut(index, own):
        return [Tile((0,), index, 2, False, own)(each) if at != 1 else each for at, each in enumerate(layouts)]

    trial = Trial("aten.mm.default", call(layouts), tuple(Part(call(cut(at, True)), cut(at, False)) for at in range(2)))
    for small_start, expected in ((200, True), (300, False)):

        def library(a, b, out, small_start=small_start):
            middle, used = 200 if len(a) == 1024 else small_start, a.abs().sum(1).nonzero()[:, 0]
            halves = [a[used][:, part].double() @ b[part].double() for part in (slice(middle), slice(middle, None))]
            out[used] = (halves[0].float() + (halves[1] / 3).float() * 3).to(dtype)
            return out

        monkeypatch.setattr(trials, "find_operator", lambda _, library=library: library)
        forget_verdicts(monkeypatch)
        assert trials.same_bits(trial, room_bytes=0) is expected


@pytest.mark.parametrize(("small_start", "expected"), [(200, True), (300, False)])
def test_a_trial_sees_the_same_in_tiles_of_columns(monkeypatch, small_start, expected):
    shapes = (16, 600), (600, 9000), (16, 9000)
    layouts = [layout_of(torch.empty(shape, device="meta"))._replace(device="cpu") for shape in shapes]

    def call(index, own):
        cut = [Tile((1,), index, 2, False, own)(each) if at and index >= 0 else each for at, each in enumerate(layouts)]
        return KernelCall((View(0, cut[0]), View(1, cut[1])), results=(View(2, cut[2]),)), cut

    def library(a, b, out):
        middle = 200 if b.shape[1] == 9000 else small_start
        halves = [a[:, part].double() @ b[part].double() for part in (slice(middle), slice(middle, None))]
        return out.copy_(halves[0].float() + (halves[1] / 3).float() * 3)

    monkeypatch.setattr(trials, "find_operator", lambda _: library)
    forget_verdicts(monkeypatch)
    parts = tuple(Part(call(at, True)[0], call(at, False)[1]) for at in range(2))
    assert trials.same_bits(Trial("aten.mm.default", call(-1, False)[0], parts), room_bytes=0) is expected


def test_a_scratch_buffer_loses_the_columns_that_nothing_uses():
    def make():
        weight = torch.randn(8, 100)

        def step(x):
            scratch = torch.empty(len(x), 8192)
            return torch.mm(x, weight, out=scratch[:, :100]).exp_().sum(1)

        return Loop(step, (), [(torch.randn(rows, 8),) for rows in (200, 150, 210)])

    plan = assert_trains_as_eager(make, budget="10%").plan
    assert "a buffer cut to 128 columns" in str(plan)


def test_a_tiled_graph_comes_back_from_a_file_with_eagers_own_peak(tmp_path):
    loop = head()
    graph = record(loop.step, loop.state, loop.batches[0], {})
    *_, finest = levels(graph, exact=True)
    files.write_graph(tmp_path / "tiled.json", finest.graph)
    read = files.read_graph(tmp_path / "tiled.json")
    assert (read.digest, read.tiling) == (finest.graph.digest, finest.graph.tiling)
    assert isinstance(read.tiling, Tiling) and read.tiling.eager_peak_bytes > 3 * 4 * 4 * 64 * CLASSES


@pytest.mark.parametrize(("words", "bias"), [(500, False), (1100, True)])
def test_trls_chunked_loss_is_cut_by_rows_at_every_length(words, bias):
    def make():
        body, output = nn.Linear(16, 16), nn.Linear(16, words, bias).requires_grad_(False)

        def loss_of(x, y):
            found = ChunkedLogProbFunction.apply(
                body(x), output.weight, output.bias, y, 1.0, 512, None, 1.0, ("entropy",)
            )
            return -found[0].mean()

        data = [(torch.randn(rows, 16), torch.randint(words, (rows,))) for rows in (2048, 1999, 2048)]
        return Loop(
            training(optimizer := torch.optim.SGD(body.parameters(), 0.1), loss_of), (body, output, optimizer), data
        )

    buffer_bytes = 2048 * 512 * 4
    assert assert_trains_as_eager(make, budget=buffer_bytes).plan.tiled_operators


@pytest.mark.parametrize("dim", [1, 2])
def test_a_broadcast_product_that_is_summed_over_a_middle_dimension_is_never_whole(dim):
    def make():
        first, second = nn.Linear(32, 32), nn.Linear(32, 32)

        def loss_of(x):
            return (first(x)[:, :, None] * second(x)[:, None]).sum(dim).square().mean()

        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01)
        return Loop(training(optimizer, loss_of), (first, second, optimizer), [(torch.randn(2, 192, 32),)] * 2)

    product_bytes = 2 * 192 * 192 * 32 * 4
    assert assert_trains_as_eager(make, budget=product_bytes // 2).plan.exact


def test_a_trial_sees_a_sum_whose_tiles_add_up_in_another_order(monkeypatch):
    whole, result = (
        Layout((64, 40, 16), (640, 16, 1), 0, "float32", "cpu"),
        Layout((64, 16), (16, 1), 0, "float32", "cpu"),
    )

    def trial():
        parts = []
        for at in range(4):
            own, sources = (
                [Tile((0,), at, 4, False, is_own)(each) for each in (whole, result)] for is_own in (True, False)
            )
            parts.append(Part(KernelCall((View(0, own[0]), (1,)), (), (View(1, own[1]),)), tuple(sources)))
        forget_verdicts(monkeypatch)
        call = KernelCall((View(0, whole), (1,)), (), (View(1, result),))
        return trials.same_bits(Trial("aten.sum.dim_IntList", call, tuple(parts)), 2**20)

    assert trial() is True
    monkeypatch.setattr(
        trials._Run, "_launch", lambda _, call, given: [(x.flip(1) if len(x) < 64 else x).sum(1) for x in given]
    )
    assert trial() is False
