"""A case's settings, as the zoo takes them. Imports no torch."""

from lowtide.zoo.spec import Case, ModelSpec, parse_spec
from stages.common import params, whole


def spec_of(model: str) -> ModelSpec:
    return parse_spec(model, params()["models"][model])


def case_of(mode: str, batch_size: int) -> Case:
    shared = {key: params()[key] for key in ("optimizer", "dtype", "autocast", "device")}
    return Case(mode, int(batch_size), whole(params()["seq_len"]), **shared, ranks=int(params()["ranks"]))
