"""The GGUF types of under four bits. Each has 8 or 4 bytes of codes a run, and a header as `low_bit.cuh` declares it.

A `parse_` takes a file's blocks straight to those two planes, and a `decode_` takes the planes to float32.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpsmith.formats.bits import by_spans, gather, half, spread

Planes = tuple[Tensor, Tensor]

_RUNS = 8  # a block


def parse_q1_0(blocks: Tensor) -> Planes:
    return gather(spread(blocks[:, 2:], 1, 1), 1, 4), blocks[:, :2]


def decode_q1_0(codes: Tensor, headers: Tensor) -> Tensor:
    return half(headers) * (2 * spread(codes, 1, 4).float() - 1)


def parse_q2_0(blocks: Tensor) -> Planes:
    return gather(spread(blocks[:, 2:], 2, 1), 2, 4), blocks[:, :2]


def decode_q2_0(codes: Tensor, headers: Tensor) -> Tensor:
    return half(headers) * (spread(codes, 2, 4).float() - 1)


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
    return blocks[:, 2:66], _header(_signs_and_factor(blocks[:, 66:]), blocks[:, :2])


def decode_iq3_xxs(codes: Tensor, headers: Tensor) -> Tensor:
    scales = half(headers, 16) * (0.5 + (headers[:, 3:32:4] >> 4)) * 0.5
    return by_spans(scales, _signed("IQ3_XXS", codes.int(), _even_sign_bits(headers[:, :32])))


def parse_iq2_xxs(blocks: Tensor) -> Planes:
    indices, words = torch.unflatten(blocks[:, 2:], 1, (_RUNS, 2, 4)).unbind(2)
    return indices.flatten(1), _header(_signs_and_factor(words.flatten(1)), blocks[:, :2])


def decode_iq2_xxs(codes: Tensor, headers: Tensor) -> Tensor:
    scales = _in_eighths(half(headers, 16), headers[:, 3:32:4] >> 4)
    return by_spans(scales, _signed("IQ2_XXS", codes.int(), _even_sign_bits(headers[:, :32])))


def parse_iq2_xs(blocks: Tensor) -> Planes:
    """A point's second byte has the ninth bit of its index, and seven signs. That bit takes the eighth sign's place."""
    second = blocks[:, 3:66:2]
    words = _sign_words(spread(~second >> 1 | second << 7, 1, 1))
    return blocks[:, 2:66:2], _header(words, blocks[:, 66:], blocks[:, :2])


def decode_iq2_xs(codes: Tensor, headers: Tensor) -> Tensor:
    indices = codes.int() | _sign_bits(headers[:, :32])[:, 7::8].int() << 8
    scales = _in_eighths(half(headers, 20), spread(headers[:, 32:40], 4, 1))
    return by_spans(scales, _signed("IQ2_XS", indices, _even_sign_bits(headers[:, :32])))


def parse_iq2_s(blocks: Tensor) -> Planes:
    high_bits_and_factors = torch.stack([blocks[:, 66:74], blocks[:, 74:]], 2).flatten(1)
    return blocks[:, 2:34], _header(_sign_words(spread(~blocks[:, 34:66], 1, 1)), high_bits_and_factors, blocks[:, :2])


def decode_iq2_s(codes: Tensor, headers: Tensor) -> Tensor:
    indices = codes.int() | spread(headers[:, 32:48:2], 2, 1).int() << 8
    scales = _in_eighths(half(headers, 24), spread(headers[:, 33:48:2], 4, 1))
    return by_spans(scales, _signed("IQ2_S", indices, _sign_bits(headers[:, :32])))


def parse_iq1_s(blocks: Tensor) -> Planes:
    return blocks[:, 2:34], torch.cat([blocks[:, 34:], blocks[:, :2]], 1)


def decode_iq1_s(codes: Tensor, headers: Tensor) -> Tensor:
    fields = _three_bit_fields(headers[:, :16])
    down = (headers[:, 1:16:2] >> 7).repeat_interleave(4, 1)
    indices = codes.int() | fields[..., :4].flatten(1) << 8
    return by_spans(_in_eighths(half(headers, 8), fields[..., 4]), _moved(indices, down))


def parse_iq1_m(blocks: Tensor) -> Planes:
    """Each of the last four 16-bit words has four factors, and above them a nibble of the block's FP16 scale."""
    factors = _three_bit_fields(blocks[:, 48:])[..., :4].flatten(1).to(torch.uint8)
    scale = gather(blocks[:, 49::2] >> 4, 4, 1)
    return blocks[:, :32], torch.cat([blocks[:, 32:48], gather(factors, 4, 1), scale], 1)


def decode_iq1_m(codes: Tensor, headers: Tensor) -> Tensor:
    fields = spread(headers[:, :16], 4, 1)
    scales = _in_eighths(half(headers, 12), spread(headers[:, 16:24], 4, 1))
    return by_spans(scales, _moved(codes.int() | (fields & 7).int() << 8, fields >> 3))


@functools.cache
def grid_type(format: str) -> str:
    """The format's code book as a `Grid` of `low_bit.cuh`."""
    sizes, levels = torch.unique(_grid(format), return_inverse=True)
    points = sum(levels[:, place] << 4 * (place % 4) + 2 * (place // 4) for place in range(levels.shape[1]))
    packed_sizes = int.from_bytes(bytes(sizes.abs().int().tolist()), "little")
    return f"Grid<{packed_sizes:#x},{','.join(map(hex, torch.as_tensor(points).tolist()))}>"


@functools.cache
def _grid(format: str) -> Tensor:
    """float32 [points, 4 or 8]. A point of four weights draws on eight values, and one of eight weights on three."""
    import gguf  # slow to import, and the usual types need none of it

    kind = getattr(gguf.quants, format)
    kind.init_grid()
    return torch.tensor(kind.grid.reshape(kind.grid_shape), device="cpu")


def _points(format: str, indices: Tensor) -> Tensor:
    return _grid(format).to(indices.device).index_select(0, indices.flatten()).view(len(indices), -1)


def _signed(format: str, indices: Tensor, positive: Tensor) -> Tensor:
    sizes = _points(format, indices)
    return torch.where(positive.bool(), sizes, -sizes)


def _moved(indices: Tensor, down: Tensor) -> Tensor:
    """IQ1's points in eighths, each moved up or down by one."""
    return 8 * _points("IQ1_S", indices) + (1 - 2 * down.float()).repeat_interleave(8, 1)


def _in_eighths(scale: Tensor, factors: Tensor) -> Tensor:
    return scale * (0.125 + 0.25 * factors)


def _three_bit_fields(data: Tensor) -> Tensor:
    """int32 [blocks, words, 5]: the fields of each 16-bit word."""
    words = data[:, ::2].int() | data[:, 1::2].int() << 8
    return torch.stack([words >> shift & 7 for shift in range(0, 15, 3)], 2)


def _signs_and_factor(words: Tensor) -> Tensor:
    """A file's word has seven signs for each eight weights, and a factor, which takes the place of the eighth signs."""
    bits = spread(words, 1, 1).view(-1, 32)
    fields = torch.cat([bits[:, :28].view(-1, 4, 7) ^ 1, bits[:, 28:, None]], 2)
    return _sign_words(fields.view(len(words), -1))


def _even_sign_bits(words: Tensor) -> Tensor:
    """`_sign_bits`, where each eighth sign is the one that makes an even number positive."""
    signs = _sign_bits(words).view(len(words), -1, 8)
    signs[..., 7] = signs[..., :7].sum(2) & 1
    return signs.flatten(1)


def _sign_words(bits: Tensor) -> Tensor:
    """From a byte a weight to a word a run, whose bit 4j + i belongs to weight 8i + j."""
    return gather(bits.view(-1, _RUNS, 4, 8).mT.flatten(1), 1, 1)


def _sign_bits(words: Tensor) -> Tensor:
    return spread(words, 1, 1).view(-1, _RUNS, 8, 4).mT.flatten(1)


def _header(*fields: Tensor) -> Tensor:
    """Join a header's fields. The last is an FP16 scale, which is padded to a word."""
    return pad(torch.cat(fields, 1), (0, 2))
