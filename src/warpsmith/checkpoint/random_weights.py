"""Seeded random weights, so that a full-size model can be timed from its config.json alone."""

import zlib
from dataclasses import dataclass

import torch

from warpsmith.checkpoint.codecs import pieces, put
from warpsmith.checkpoint.load_plan import Normal, Source, Uniform, WeightDef, WeightDefs, WeightName
from warpsmith.checkpoint.random_mixes import Mix
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.formats import Quantized, Weight, samples

# Large embeddings and small writes to the residual stream keep tokens distinct through every layer.
# Otherwise they converge, all pick the same experts, and a batch reads far fewer bytes than a trained one.
EMBEDDING = Normal(1.0)
RESIDUAL_WRITE = Normal(0.004)


@dataclass(frozen=True)
class RandomWeights:
    """Each weight is drawn as its `WeightDef` says, with its name as the seed. With a `mix`, they come packed."""

    mix: Mix | None = None

    def locate(self, spec: ModelSpec, definitions: WeightDefs) -> dict[WeightName, Source]:
        return {
            name: _RandomSource(definition.random, zlib.crc32(repr(name).encode()), self._format(name, definition))
            for name, definition in definitions.items()
        }

    def _format(self, name: WeightName, definition: WeightDef) -> str | None:
        return self.mix.format_of(name.role, definition) if self.mix else None


@dataclass(frozen=True)
class _RandomSource:
    """The values are generated in place, on the destination's device."""

    values: Normal | Uniform | float
    seed: int
    format: str | None

    def read_into(self, destination: Weight) -> None:
        generator = torch.Generator(destination.device).manual_seed(self.seed)
        if self.format and isinstance(self.values, Normal):
            pool = samples.random_pool(destination.shape, self.format, generator, self.values.deviation)
            for index in pieces(destination.shape):
                put(part := destination[index], samples.drawn_from(pool, part.shape, generator))
        elif isinstance(destination, Quantized):
            self._encode(destination, generator)
        else:
            for part in (destination,) if destination.is_contiguous() else destination:
                self._draw(part, generator)

    def _draw(self, tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        match self.values:
            case Normal(deviation):
                return tensor.normal_(0.0, deviation, generator=generator)
            case Uniform(low, high):
                return tensor.uniform_(low, high, generator=generator)
            case constant:
                return tensor.fill_(constant)

    def _encode(self, destination: Quantized, generator: torch.Generator) -> None:
        """Encoding is slow, so the other experts draw their rows from the first one."""
        *experts, height, _ = destination.shape
        first, device = destination[0] if experts else destination, destination.device
        for index in pieces(first.shape):
            values = torch.empty(first[index].shape, dtype=torch.float32, device=device)
            put(first[index], self._draw(values, generator))
        if experts and experts[0] > 1:
            rows = torch.randint(height, (experts[0] - 1, height), generator=generator, device=device)
            put(destination[1:], first._map(lambda plane: plane[rows]))
