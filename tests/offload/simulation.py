"""The placement policy on simulated routing. `python -m tests.offload.simulation` prints the figures of the docs."""

from typing import NamedTuple

import numpy as np

from warpsmith.offload.policy import ROUND_STEPS, PlacementPolicy


class Outcome(NamedTuple):
    """Shares of all reads."""

    misses: float
    swaps: float
    best_fixed: float  # the misses of the best placement in hindsight, over all layers together


def zipf_rounds(generator, rounds, exponents, experts, top_k, redrawn=0.0, every=1):
    """Each round's reads, [layers, experts], of tokens that each choose `top_k` experts by a layer's Zipf weights.

    Every so many rounds, a `redrawn` share of each layer's experts exchange their weights at random.
    """
    weights = generator.permuted(np.arange(1.0, experts + 1) ** -np.array(exponents)[:, None], axis=1)
    for index in range(rounds):
        if redrawn and index % every == 0:
            for row in weights:
                chosen = generator.choice(experts, round(redrawn * experts), replace=False)
                row[chosen] = row[generator.permutation(chosen)]
        arrivals = generator.standard_exponential((ROUND_STEPS, *weights.shape)) / weights  # the first k are a sample
        yield (arrivals <= np.partition(arrivals, top_k - 1)[..., top_k - 1, None]).sum(0)


def simulate(rounds, resident):
    """From a cold start, with `resident` experts of each layer on the device."""
    rounds = np.stack(list(rounds))
    offloaded = np.indices(rounds.shape[1:])[1].flatten() >= resident
    rounds, policy = rounds.reshape(len(rounds), -1), PlacementPolicy(len(offloaded))
    misses = swaps = 0
    for reads in rounds:
        misses += reads[offloaded].sum()
        pairs = policy.choose(reads, offloaded)
        offloaded[pairs] = False, True
        swaps += len(pairs)
    totals = np.sort(rounds.sum(0))
    return Outcome(*np.array([misses, swaps, totals[: offloaded.sum()].sum()]) / totals.sum())


def routings(layers):
    """The exponents, and how they drift."""
    return {
        "Uniform": ([0] * layers,),
        "Zipf 0.5": ([0.5] * layers,),
        "Zipf 1": ([1] * layers,),
        "Zipf 0.3 to 1.5, by layer": (np.linspace(0.3, 1.5, layers),),
        "Zipf 1, 2% reshuffled every 16 steps": ([1] * layers, 0.02),
        "Zipf 1, all reshuffled every 1,024 steps": ([1] * layers, 1, 1024 // ROUND_STEPS),
    }


def outcome(routing, steps, experts, resident, top_k=8):
    exponents, *drift = routing
    rounds = zipf_rounds(np.random.default_rng(0), steps // ROUND_STEPS, exponents, experts, top_k, *drift)
    return simulate(rounds, resident)


if __name__ == "__main__":
    for layers, experts, resident in (40, 256, 165), (48, 128, 57):
        print(f"{layers} layers with {resident} of {experts} experts resident: misses, swaps, best fixed")
        for name, routing in routings(layers).items():
            print(f"  {name:42}", *(f"{share:6.1%}" for share in outcome(routing, 4096, experts, resident)))
