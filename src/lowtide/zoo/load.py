"""A model's step as a graph, captured with no weights allocated."""

from lowtide.core.graph import Graph
from lowtide.core.progress import working
from lowtide.planning.recording import record
from lowtide.zoo.build import blaming, build
from lowtide.zoo.spec import Case, ModelSpec


@working("building the model and recording its step")
def load(spec: ModelSpec, case: Case) -> Graph:
    work = build(spec, case, weights=False)
    name = f"{spec.name}, {case.mode}, batch {case.batch_size}"
    shapes = ", ".join(str(list(each.shape)) for each in (*work.args, *work.kwargs.values()) if hasattr(each, "shape"))
    with blaming(f"run {spec.name} on its inputs, of shape {shapes}"):
        return record(work.step, work.state, work.args, work.kwargs, name, ranks=case.ranks, device=case.device)
