from dataclasses import replace

import pytest

from lowtide.core.costs import estimate
from lowtide.core.errors import InputError
from lowtide.core.graph import GATHER, Role
from lowtide.solve.homes import choices_in
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, ModelSpec

OPTIONS = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SPEC = ModelSpec("small", transformers="llama", options=OPTIONS | {"vocab_size": 256, "tie_word_embeddings": True})


def graph_of(**settings):
    return load(SPEC, Case(seq_len=8, optimizer="adamw", **settings))


def bytes_of(graph, role):
    return sum(each.size_bytes for each in graph.storages if each.role is role)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_rank_holds_its_share_and_does_all_the_arithmetic(device):
    whole, own = graph_of(device=device), graph_of(ranks=4, shard=True, device=device)
    assert bytes_of(own, Role.PARAMETER) == pytest.approx(bytes_of(whole, Role.PARAMETER) / 4, rel=0.02)
    assert sum(each.flops for each in own.operators) == sum(each.flops for each in whole.operators)
    targets = [each.target for each in own.operators]
    assert (targets.count(GATHER), targets.count("distributed.reduce_scatter")) == (2 * 9 + 2, 3)


def test_shards_stay_on_the_device_as_in_a_real_run():
    wide = replace(SPEC, options=SPEC.options | {"vocab_size": 50_000})
    whole, own = (load(wide, Case(seq_len=8, optimizer="adamw", ranks=2, shard=shard)) for shard in (False, True))
    assert choices_in(whole).possible and not choices_in(own).possible
    assert not any(each.spillable for each in own.storages if each.role is Role.PARAMETER)


def test_frozen_weights_are_gathered_and_not_reduced():
    graph = graph_of(ranks=2, shard=True, lora=2)
    sent_bytes = sum(each.moved_bytes for each in graph.operators if each.target == "distributed.reduce_scatter")
    assert sent_bytes == 2 * (4 * 128 + 3 * 192) * 2 * 4 // 2


def test_the_link_rate_sets_the_time_of_what_is_sent():
    slow, fast = (graph_of(ranks=2, shard=True, link_rate=rate) for rate in (1, 2))
    sent_bytes = sum(each.moved_bytes for each in slow.operators if each.communicates)
    assert estimate(slow).total_s - estimate(fast).total_s == pytest.approx(sent_bytes / 2e9)


@pytest.mark.parametrize("settings", [{"shard": True}, {"link_rate": 5}, {"ranks": 2, "link_rate": 0}], ids=str)
def test_a_setting_that_can_have_no_effect_is_refused(settings):
    with pytest.raises(InputError, match=r"two ranks|positive"):
        Case(**settings)
