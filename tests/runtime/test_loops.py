"""Each kind of training loop gives eager's bits, with no budget, at the lowest peak, and with spills."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training


def dropout():
    return classifier(mlp(dropout=0.3))


def batch_norm_called_twice():
    norm = nn.BatchNorm2d(4)
    blocks = [part for _ in range(3) for part in (nn.Conv2d(4, 4, 3, padding=1), norm, nn.ReLU(inplace=True))]
    model = nn.Sequential(*blocks, nn.InstanceNorm2d(4, track_running_stats=True), nn.MaxPool2d(16), nn.Flatten())
    return classifier(model, torch.optim.Adam, [(torch.randn(8, 4, 16, 16), torch.arange(8) % 4) for _ in range(3)])


def channels_last_group_norm():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 14), nn.Flatten())
    images = [torch.randn(8, 4, 16, 16).contiguous(memory_format=torch.channels_last) for _ in range(3)]
    return classifier(model.to(memory_format=torch.channels_last), data=[(x, torch.arange(8) % 4) for x in images])


def recurrent_with_carried_state():
    model = nn.ModuleList([nn.LSTM(8, 16, 2), nn.GRU(16, 4)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hidden = (torch.zeros(2, 4, 16), torch.zeros(2, 4, 16))

    def loss_of(x):
        nonlocal hidden
        output, new = model[0](x, hidden)
        hidden = tuple(part.detach() for part in new)
        return model[1](output)[0].square().mean()

    data = [(torch.randn(5, 4, 8),) for _ in range(3)]
    return Loop(training(optimizer, loss_of), (model, optimizer), data, extra=lambda: hidden)


def schedule_and_reload():
    loop = classifier(optimizer=torch.optim.AdamW, data=batches(6))
    model, optimizer = loop.state
    schedule, saved = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8), []

    def between(index):
        schedule.step()
        if index == 1:
            saved.extend(copy.deepcopy(item.state_dict()) for item in loop.state)
        if index == 3:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])

    loop.between = between
    return loop


def clipped_micro_batches():
    model = mlp(dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        for xs, ys in zip(x.chunk(2), y.chunk(2), strict=True):
            functional.cross_entropy(model(xs), ys).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return {"norm": norm, "twice": 2 * norm.item()}

    return Loop(step, (model, optimizer), batches())


def accumulation_across_calls():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y, last):
        functional.cross_entropy(model(x), y).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    return Loop(step, (model, optimizer), [(*batch, at % 3 == 2) for at, batch in enumerate(batches(7))])


def zeroed_gradients_and_a_closure():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)

    def step(x, y):
        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure)

    return Loop(step, (model, optimizer), batches())


def autocast():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(model(x), y)

    return Loop(training(optimizer, loss_of), (model, optimizer), batches())


def adversaries_with_an_average():
    generator, critic = nn.Sequential(nn.Linear(4, 32), nn.Tanh()), mlp()
    critic[0] = nn.utils.spectral_norm(critic[0])
    average = copy.deepcopy(generator).requires_grad_(False)
    optimizers = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters())
    noise = torch.Generator().manual_seed(5)

    def step(x, _):
        made = generator(torch.randn(len(x), 4, generator=noise))
        mixed = (x + made.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        optimizers[1].zero_grad()
        (critic(made.detach()).mean() - critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(made).mean()).backward()
        optimizers[0].step()
        for slow, fast in zip(average.parameters(), generator.parameters(), strict=True):
            slow.data += 0.1 * (fast.data - slow.data)

    return Loop(step, (optimizers[1], generator, critic, optimizers[0], average), batches(), extra=noise.get_state)


def tied_frozen_and_unused():
    model = nn.ModuleList([nn.Embedding(50, 32), mlp()[:-1], nn.Linear(32, 50, bias=False), nn.Linear(3, 3)])
    model[2].weight = model[0].weight
    model[1][3].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)

    def loss_of(*, batch, scale):
        return scale * functional.cross_entropy(model[2](model[1](model[0](batch["ids"]))), batch["ids"])

    data = [{"batch": {"ids": torch.randint(0, 50, (256,))}, "scale": 0.5} for _ in range(3)]
    return Loop(training(optimizer, loss_of), (model, optimizer), data, lambda _: model[1][3].requires_grad_(True))


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < 1)


def custom_function_and_own_checkpoints():
    model = mlp(dropout=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(x, y):
        hidden = RoundThrough.apply(checkpoint(model[:3], x, use_reentrant=False))
        hidden = checkpoint(model[3:9], hidden, use_reentrant=True)
        return functional.cross_entropy(model[9:](hidden), y)

    return Loop(training(optimizer, loss_of), (model, optimizer), batches())


def short_batch_then_eval():
    model = nn.Sequential(nn.BatchNorm1d(32), mlp(dropout=0.5))
    loop = classifier(model, data=[*batches(1), *batches(1, rows=3), *batches(2)])
    loop.between = lambda index: model.train(index != 1)
    return loop


@dataclass
class Batch:
    x: torch.Tensor
    weight: float


def views_of_a_dataset():
    model, data = mlp(), torch.randn(800, 33)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(batch, target):
        hidden = model[:6](batch.x) + 1
        hidden[:, ::2].mul_(batch.weight)
        hidden.t()[1].zero_()
        spectrum = torch.fft.rfft(hidden)
        return (model[6:](hidden) - target[:, 1:5]).square().mean() + (spectrum * spectrum.conj()).real.mean()

    slices = [(Batch(data[at : at + 200, :-1], 0.5), data[at : at + 200, 1:]) for at in (0, 200, 400)]
    return Loop(training(optimizer, lambda b, t: loss_of(b, t)), (model, optimizer), slices)


def gradient_of_the_input():
    model = mlp().requires_grad_(False)

    def step(x):
        model(x).logsumexp(1).sum().backward()
        return x

    data = [(torch.randn(256, 32, requires_grad=True),) for _ in range(3)]
    return Loop(step, (model,), data, extra=lambda: [x.grad for (x,) in data])


def optimizer_in_backward():
    model = mlp()
    own = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def update(parameter):
        own[parameter].step()
        own[parameter].zero_grad()

    for parameter in own:
        parameter.register_post_accumulate_grad_hook(update)
    return Loop(lambda x, y: functional.cross_entropy(model(x), y).backward(), (model, *own.values()), batches())


LOOPS = [
    dropout,
    batch_norm_called_twice,
    channels_last_group_norm,
    recurrent_with_carried_state,
    schedule_and_reload,
    clipped_micro_batches,
    accumulation_across_calls,
    zeroed_gradients_and_a_closure,
    autocast,
    adversaries_with_an_average,
    tied_frozen_and_unused,
    custom_function_and_own_checkpoints,
    short_batch_then_eval,
    views_of_a_dataset,
    gradient_of_the_input,
    optimizer_in_backward,
]


@pytest.mark.parametrize("options", [{}, {"budget": "min", "spill": True}], ids=["free", "lowest"])
@pytest.mark.parametrize("make", LOOPS)
def test_loop_trains_as_eager(make, options):
    plan = assert_trains_as_eager(make, **options).plan
    assert plan.peak_bytes <= plan.eager_peak_bytes


@pytest.mark.parametrize("make", [dropout, batch_norm_called_twice, custom_function_and_own_checkpoints])
def test_recomputation_repeats_random_draws_and_not_side_effects(make):
    assert assert_trains_as_eager(make, budget="min").plan.recomputed_operators > 0
