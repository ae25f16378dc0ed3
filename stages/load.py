"""Captures each case of one model as a graph, on fake tensors."""

from lowtide.core.files import write_graph
from stages.cases import case_of, spec_of
from stages.common import Done, Record, Refusal, cores, model_argument, params, refusing, require_device, run_stage


def capture(record: Record) -> Done:
    require_device()
    try:
        from lowtide.zoo.load import load
    except ImportError as error:
        raise Refusal(f"capturing needs torch ({error}); install it, or `dvc pull` graphs made elsewhere") from None

    graph = load(spec_of(record.model), case_of(record.mode, record.batch_size))
    write_graph(record.path("load"), graph)
    return Done(f"{len(graph.operators):,} operators")


if __name__ == "__main__":
    with refusing():
        model = model_argument()
        records = [Record(model, mode, int(size)) for mode in params()["modes"] for size in params()["batch_sizes"]]
        run_stage("load", records, capture, cores())
