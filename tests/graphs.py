"""Small graphs for the tests: built by hand, or drawn at random with every feature of the format."""

import random
from dataclasses import replace

from hypothesis import strategies as st

from lowtide.core.costs import Cost, Costs, Transfers
from lowtide.core.graph import Graph, Operator, Role, Storage


class Builder:
    def __init__(self):
        self.storages, self.values, self.operators, self.costs = [], [], [], []

    def value(self, size_bytes, role=Role.ACTIVATION, spillable=True):
        self.storages.append(Storage(size_bytes, role, spillable=spillable))
        self.values.append(len(self.storages) - 1)
        return len(self.values) - 1

    def run(self, reads=(), sizes=(), writes=(), time_s=1.0, workspace_bytes=0, **flags):
        """Add an operator; return its new values, then the next versions of those that it writes."""
        makes = tuple(self.value(size) for size in sizes)
        pairs = []
        for old in writes:
            self.values.append(self.values[old])
            pairs.append((old, len(self.values) - 1))
        reads = tuple(dict.fromkeys((*reads, *writes)))
        self.operators.append(Operator(f"op{len(self.operators)}", reads, makes, tuple(pairs), **flags))
        self.costs.append(Cost(time_s, workspace_bytes))
        return self.operators[-1].results

    def finish(self, outputs=(), alignment_bytes=64, transfers=None):
        graph = Graph(tuple(self.storages), tuple(self.values), tuple(self.operators), tuple(outputs), alignment_bytes)
        return graph, Costs(graph.digest, tuple(self.costs), transfers or Transfers(2000.0, 2000.0))


def random_problem(seed, operator_count):
    """State, inputs, in-place writes, overwrites, random operators, side effects, workspaces and shortcuts."""
    rng, builder = random.Random(seed), Builder()

    def size():
        return rng.choice([0, 4, 100]) if rng.random() < 0.15 else 64 * rng.randint(1, 40)

    state = [builder.value(size(), Role.PARAMETER) for _ in range(rng.randint(0, 3))]
    inputs = [builder.value(size(), Role.INPUT, spillable=False)]
    dropped = [builder.value(size(), Role.GRADIENT, spillable=False) for _ in range(rng.randint(0, 1))]
    temporaries = []
    for index in range(operator_count):
        pool = state + inputs + dropped + temporaries + 2 * temporaries[-3:]
        reads = rng.choices(pool, k=rng.randint(0, 3))
        flags = {
            "time_s": rng.choice([0.1, 1.0, 1.0, 5.0]),
            "workspace_bytes": size() if rng.random() < 0.2 else 0,
            "random": rng.random() < 0.15,
            "once": rng.random() < 0.05,
            "after": (rng.randrange(index),) if index and rng.random() < 0.1 else (),
        }
        kind = rng.random()
        if kind < 0.12 and state:
            at = rng.randrange(len(state))
            (state[at],) = builder.run(reads, writes=[state[at]], **flags | {"once": True})
        elif kind < 0.27 and temporaries:
            old = temporaries.pop(rng.randrange(len(temporaries)))
            temporaries += builder.run(reads, [size()] * (rng.random() < 0.2), writes=[old], **flags)
        elif kind < 0.45 and temporaries:
            donor = rng.choice(temporaries[-3:])
            donor_bytes = builder.storages[builder.values[donor]].size_bytes
            temporaries += builder.run([donor, *reads], [donor_bytes], overwrites=donor, **flags)
        else:
            temporaries += builder.run(reads, [size() for _ in range(rng.choice([1, 1, 1, 2]))], **flags)
    results = rng.sample(temporaries, min(len(temporaries), rng.randint(0, 2)))
    transfers = Transfers(2000.0, 3000.0, 0.01, overlap=rng.random() < 0.3, refault_bytes_per_s=1e6)
    builder.costs = [replace(c, shortcut_s=c.time_s / 4) if rng.random() < 0.2 else c for c in builder.costs]
    return builder.finish(state + inputs + results, transfers=transfers)


def problems(max_operators=30):
    """A strategy for (graph, costs)."""
    return st.builds(random_problem, st.integers(0, 2**32), st.integers(1, max_operators))


def training_chain(layers, activation_bytes=1024, weight_bytes=256):
    """Forward, backward and update of a stack of equal layers, with the updates last as in eager."""
    builder = Builder()
    weights = [builder.value(weight_bytes, Role.PARAMETER) for _ in range(layers)]
    activations = [builder.value(activation_bytes, Role.INPUT, spillable=False)]
    for weight in weights:
        activations += builder.run([activations[-1], weight], [activation_bytes])
    (flowing,) = builder.run([activations[-1]], [activation_bytes])
    gradients = {}
    for layer in reversed(range(layers)):
        (gradients[layer],) = builder.run([flowing, activations[layer]], [weight_bytes])
        if layer:
            (flowing,) = builder.run([flowing, weights[layer]], [activation_bytes])
    updated = [builder.run([gradients[at]], writes=[weights[at]], once=True)[0] for at in range(layers)]
    return builder.finish([activations[0], *updated])
