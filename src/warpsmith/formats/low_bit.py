"""The GGUF types of under four bits. Each has 8 bytes of codes a run, and a header as `low_bit.cuh` declares it.

A `parse_` takes a file's blocks straight to those two planes, and a `decode_` takes the planes to float32.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpsmith.formats.bits import by_spans, gather, half, spread

Planes = tuple[Tensor, Tensor]

_RUNS = 8  # a block


def parse_q2_k(blocks: Tensor) -> Planes:
    return gather(spread(blocks[:, 16:80], 2, 32), 2, 4), torch.cat([blocks[:, 80:], blocks[:, :16]], 1)


def decode_q2_k(codes: Tensor, headers: Tensor) -> Tensor:
    scales, minima = half(headers) * (headers[:, 4:] & 15), half(headers, 1) * (headers[:, 4:] >> 4)
    return by_spans(scales, spread(codes, 2, 4)) - minima.repeat_interleave(16, 1)


def parse_q3_k(blocks: Tensor) -> Planes:
    third_bits = gather(spread(blocks[:, :32], 1, 32), 1, 4)
    factors = gather(spread(blocks[:, 96:104], 4, 8), 4, 1), gather(spread(blocks[:, 104:108], 2, 4), 2, 1)
    return gather(spread(blocks[:, 32:96], 2, 32), 2, 4), _header(third_bits, *factors, blocks[:, 108:])


def decode_q3_k(codes: Tensor, headers: Tensor) -> Tensor:
    factors = spread(headers[:, 32:40], 4, 1) | spread(headers[:, 40:44], 2, 1) << 4
    values = spread(codes, 2, 4) | spread(headers[:, :32], 1, 4) << 2
    return by_spans(half(headers, 22) * (factors.float() - 32), values.float() - 4)


def parse_iq3_s(blocks: Tensor) -> Planes:
    signs = _sign_words(spread(~blocks[:, 74:106], 1, 1))
    return blocks[:, 2:66], _header(signs, blocks[:, 66:74], blocks[:, 106:], blocks[:, :2])


def decode_iq3_s(codes: Tensor, headers: Tensor) -> Tensor:
    indices = codes.int() | spread(headers[:, 32:40], 1, 1).int() << 8
    scales = half(headers, 22) * (2 * spread(headers[:, 40:44], 4, 1) + 1)
    return by_spans(scales, _signed("IQ3_S", indices, _sign_bits(headers[:, :32])))


def parse_iq3_xxs(blocks: Tensor) -> Planes:
    """A run's word has seven signs for each eight weights, and a factor, which takes the place of the eighth signs."""
    bits = spread(blocks[:, 66:], 1, 1).view(-1, 32)
    fields = torch.cat([bits[:, :28].view(-1, 4, 7) ^ 1, bits[:, 28:, None]], 2)
    return blocks[:, 2:66], _header(_sign_words(fields.view(len(blocks), -1)), blocks[:, :2])


def decode_iq3_xxs(codes: Tensor, headers: Tensor) -> Tensor:
    signs = _sign_bits(headers[:, :32]).view(len(codes), -1, 8)
    signs[..., 7] = signs[..., :7].sum(2) & 1
    scales = half(headers, 16) * (0.5 + (headers[:, 3:32:4] >> 4)) * 0.5
    return by_spans(scales, _signed("IQ3_XXS", codes.int(), signs.flatten(1)))


@functools.cache
def grid_type(format: str) -> str:
    """The format's code book as a `Grid` of `low_bit.cuh`."""
    sizes, levels = torch.unique(_grid(format), return_inverse=True)
    points = sum(levels[:, place] << 4 * place for place in range(4))
    packed_sizes = int.from_bytes(bytes(sizes.int().tolist()), "little")
    return f"Grid<{packed_sizes:#x},{','.join(map(hex, torch.as_tensor(points).tolist()))}>"


@functools.cache
def _grid(format: str) -> Tensor:
    """float32 [points, 4]: each point is the magnitudes of four weights, and there are eight magnitudes."""
    import gguf  # slow to import, and the usual types need none of it

    kind = getattr(gguf.quants, format)
    kind.init_grid()
    return torch.tensor(kind.grid.reshape(-1, 4), device="cpu")


def _signed(format: str, indices: Tensor, positive: Tensor) -> Tensor:
    sizes = _grid(format).to(indices.device).index_select(0, indices.flatten()).view(positive.shape)
    return torch.where(positive.bool(), sizes, -sizes)


def _sign_words(bits: Tensor) -> Tensor:
    """From a byte a weight to a word a run, whose bit 4j + i belongs to weight 8i + j."""
    return gather(bits.view(-1, _RUNS, 4, 8).mT.flatten(1), 1, 1)


def _sign_bits(words: Tensor) -> Tensor:
    return spread(words, 1, 1).view(-1, _RUNS, 8, 4).mT.flatten(1)


def _header(*fields: Tensor) -> Tensor:
    """Join a header's fields. The last is an FP16 scale, which is padded to a word."""
    return pad(torch.cat(fields, 1), (0, 2))
