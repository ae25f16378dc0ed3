"""A case's settings, as the zoo takes them. Imports no torch."""

from lowtide.zoo.spec import Case, ModelSpec, parse_spec
from stages.schema import settings


def spec_of(model: str) -> ModelSpec:
    return parse_spec(model, settings().models[model])


def case_of(mode: str, batch_size: int) -> Case:
    chosen = settings()
    shared = chosen.seq_len, chosen.optimizer, chosen.dtype, chosen.autocast, chosen.device, chosen.ranks
    return Case(mode, batch_size, *shared, clip=chosen.clip, shard=chosen.shard, link_rate=chosen.link_rate)
