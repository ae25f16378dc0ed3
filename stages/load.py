"""Captures each case of one model as a graph, on fake tensors."""

from lowtide.core.extras import install_command
from lowtide.formats.files import write_graph
from stages.cases import case_of, spec_of
from stages.common import Done, Record, Refusal, cores, model_argument, refusing, require_device, run_stage
from stages.schema import settings


def capture(record: Record) -> Done:
    require_device()
    try:
        from lowtide.zoo.load import load
    except ImportError as error:
        raise Refusal(f"capturing needs torch ({error}); install it, or `dvc pull` graphs made elsewhere") from None

    graph = load(spec_of(record.model), case_of(record.mode, record.batch_size))
    write_graph(record.path("load"), graph)
    return Done(f"{len(graph.operators):,} operators")


def cases(model: str) -> list[Record]:
    """None for a model whose optional packages are missing, unless that leaves nothing to run."""
    if (missing := spec_of(model).missing) and not all(spec_of(other).missing for other in settings().models):
        print(f"load: {model} is left out. To add it, run {install_command(*missing)} && dvc repro -sf load@{model}")
        return []
    return [Record(model, mode, size) for mode in settings().modes for size in settings().batch_sizes]


if __name__ == "__main__":
    with refusing():
        model = model_argument()
        run_stage("load", model, cases(model), capture, cores())
