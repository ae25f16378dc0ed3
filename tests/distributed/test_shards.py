from tests.distributed.sharded import SCENARIOS
from tests.distributed.test_ranks import outcomes


def test_two_ranks_hold_against_plain_fsdp(tmp_path):
    dying = "a_rank_that_dies_ends_the_others_call_with_their_shards_unchanged"
    found, log = outcomes(tmp_path, 2, *SCENARIOS, dying, module="sharded")
    assert found == [dict.fromkeys(names, "passed") for names in ([*SCENARIOS, dying], SCENARIOS)], log


def test_four_ranks_get_the_bits_of_fsdp(tmp_path):
    names = "any_number_of_ranks_get_the_bits_of_fsdp", "hybrid_sharding_keeps_its_bits"
    found, log = outcomes(tmp_path, 4, *names, module="sharded")
    assert found == [dict.fromkeys(names, "passed")] * 4, log
