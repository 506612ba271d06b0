"""Seeded random weights, so that a full-size model can be timed from its config.json alone."""

import zlib

import torch

from warpsmith.checkpoint.weights import WeightName

# Large embeddings and small writes to the residual stream keep tokens distinct through every layer.
# Otherwise they converge, all pick the same experts, and a batch reads far fewer bytes than a trained one.
DEVIATIONS = {"embedding": 1.0, "output": 0.004, "down": 0.004}
USUAL_DEVIATION = 0.02


class RandomWeights:
    """Generated in place on the destination's device. Each weight's name is its seed."""

    def read_into(self, name: WeightName, destination: torch.Tensor) -> None:
        if name.role.endswith("_norm"):
            destination.fill_(1.0)
            return
        generator = torch.Generator(destination.device).manual_seed(zlib.crc32(repr(name).encode()))
        deviation = DEVIATIONS.get(name.role, USUAL_DEVIATION)
        for part in (destination,) if destination.is_contiguous() else destination:
            part.normal_(0.0, deviation, generator=generator)
