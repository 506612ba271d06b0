import numpy as np
import pytest

from tests.offload import simulation
from warpsmith.offload.policy import SWAPS_PER_MISS, PlacementPolicy

ROUTINGS = simulation.routings(layers=6)


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize(("experts", "resident"), [(256, 165), (128, 57)])
def test_misses_are_within_five_points_of_the_best_fixed_placement(name, experts, resident):
    outcome = simulation.outcome(ROUTINGS[name], 4096, experts, resident)
    assert outcome.misses + outcome.swaps < outcome.best_fixed + 0.05


def test_it_beats_any_fixed_placement_when_routing_drifts():
    outcome = simulation.outcome(ROUTINGS["Zipf 1, all reshuffled every 1,024 steps"], 4096, 128, 57)
    assert outcome.misses + outcome.swaps < outcome.best_fixed


def test_chance_alone_moves_few_experts():
    outcome = simulation.outcome(ROUTINGS["Uniform"], 2048, 256, 165)
    assert outcome.swaps < 0.05 * outcome.misses


def test_the_most_read_replace_the_least_read():
    reads, offloaded = np.array([50, 0, 40, 3, 30, 41]), np.array([True, False, False, False, True, True])
    assert PlacementPolicy(6).choose(reads, offloaded).tolist() == [[0, 1], [5, 3]]


def test_a_small_lead_is_not_enough():
    policy, offloaded = PlacementPolicy(2), np.array([True, False])
    assert not any(len(policy.choose(np.array([16, 15]), offloaded)) for _ in range(200))


def test_a_lone_miss_a_round_is_in_time_enough():
    policy, offloaded = PlacementPolicy(2), np.array([True, False])
    assert any(len(policy.choose(np.array([1, 0]), offloaded)) for _ in range(8))


@pytest.mark.parametrize("seed", range(20))
def test_any_choice_is_a_valid_exchange_within_its_allowance(seed):
    generator = np.random.default_rng(seed)
    experts = generator.integers(1, 60)
    policy, offloaded, allowance = PlacementPolicy(experts), generator.random(experts) < generator.random(), 1e-9
    for _ in range(30):
        reads = generator.integers(0, 100, experts) * (generator.random(experts) < 0.2)
        pairs = policy.choose(reads, offloaded)
        allowance += SWAPS_PER_MISS * reads[offloaded].sum() - len(pairs)
        assert allowance >= 0
        assert (offloaded[pairs] == [True, False]).all()
        assert len(np.unique(pairs)) == pairs.size
        offloaded[pairs] = False, True
