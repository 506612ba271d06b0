import statistics

import pytest
import torch

from warpsmith import measure


def test_an_expert_counts_once_and_an_id_outside_not_at_all():
    assert measure.distinct_experts(torch.tensor([[3, 3, -1], [0, 8, 3]]), 8) == 2


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_the_expected_count_is_the_mean_of_uniform_routing(tokens):
    draws = torch.rand(200, tokens, 128, generator=torch.Generator().manual_seed(0)).topk(8).indices
    mean = statistics.fmean(measure.distinct_experts(ids, 128) for ids in draws)
    assert measure.expected_experts(tokens, 128, 8) == pytest.approx(mean, rel=0.02)


def test_a_layers_bytes_are_those_of_the_tensors_that_it_touches():
    x, gate_up, down = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(5, 64), (3, 48, 64), (3, 64, 24)])
    assert measure.moe_bytes(5, 3, 64, 24, torch.bfloat16) == gate_up.nbytes + down.nbytes + 2 * x.nbytes


@pytest.mark.parametrize("share", [0.01, 1, 100])
def test_the_other_sets_displace_a_set_from_the_cache(share):
    cpu = torch.device("cpu")
    size = int(share * measure.cache_bytes(cpu))
    assert (measure.sets_to_stay_cold(size, cpu) - 1) * size >= 2 * measure.cache_bytes(cpu)
