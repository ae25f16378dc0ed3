"""A model's step as a graph, captured with no weights allocated."""

from lowtide.capture.step import capture
from lowtide.core.graph import Graph
from lowtide.zoo.build import blaming, build
from lowtide.zoo.spec import Case, ModelSpec


def load(spec: ModelSpec, case: Case) -> Graph:
    workload = build(spec, case, weights=False)
    name = f"{spec.name}, {case.mode}, batch {case.batch_size}"
    with blaming(f"run {spec.name} on its inputs"):
        return capture(
            workload.step, workload.state, workload.args, workload.kwargs, name, ranks=case.ranks, device=case.device
        ).graph
