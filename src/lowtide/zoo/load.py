"""A model's step as a graph, captured with no weights allocated."""

from dataclasses import replace

from lowtide.core.graph import Graph, Role
from lowtide.core.progress import working
from lowtide.planning.recording import record
from lowtide.zoo.build import blaming, build
from lowtide.zoo.spec import Case, ModelSpec


@working("building the model and recording its step")
def load(spec: ModelSpec, case: Case) -> Graph:
    work = build(spec, case, weights=False)
    name = f"{spec.name}, {case.mode}, batch {case.batch_size}" + f", sharded over {case.ranks} ranks" * case.shard
    shapes = ", ".join(str(list(each.shape)) for each in (*work.args, *work.kwargs.values()) if hasattr(each, "shape"))
    with blaming(f"run {spec.name} on its inputs, of shape {shapes}"):
        graph = record(
            work.step, work.state, work.args, work.kwargs, name, 1 if case.shard else case.ranks, case.device
        )
    if case.shard:  # as in a real run, where other ranks may ask for a shard at any moment
        storages = (replace(each, spillable=False) if each.role is Role.PARAMETER else each for each in graph.storages)
        graph = replace(graph, storages=tuple(storages))
    if case.link_rate is None:
        return graph
    rate = 1e9 * case.link_rate
    operators = (replace(each, link_bytes_per_s=rate) if each.communicates else each for each in graph.operators)
    return replace(graph, operators=tuple(operators))
