"""Random quantised weights, each with its exact values from an outside decoder."""

import gguf
import numpy as np
import torch

import warpsmith as ws

GGUF_TYPES = ["IQ4_XS", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
GGUF_TYPES += ["Q2_K", "Q3_K", "IQ3_S", "IQ3_XXS", "IQ2_XS"]
# Products read these as they do IQ2_XS, so only their values are tested.
WIDE_GRID_TYPES = ["IQ2_S", "IQ2_XXS", "IQ1_M", "IQ1_S"]
# `gguf` 0.19 lacks the first two, and NVFP4 there has no global scale.
OTHER_TYPES = ["Q2_0", "Q1_0", "NVFP4", "INT4_G32", "INT4_G64", "INT4_G128"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PLAIN_TYPES = ["F32", "F16", "BF16"]
HALVES_AT = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q4_1": (0, 2), "Q5_1": (0, 2), "Q6_K": (208,)}
HALVES_AT |= {"Q2_K": (80, 82), "Q3_K": (108,)}


def random_bytes(format, shape, seed=0):
    """Any bits at all, in rows of the right length."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    return np.random.default_rng(seed).integers(0, 256, (*shape[:-1], shape[-1] // block, size), np.uint8)


def decoded(format, blocks):
    data = blocks.reshape(*blocks.shape[:-2], -1)
    with np.errstate(all="ignore"):
        return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[format]).copy())


def set_halves(format, blocks, sizes):
    """Write the blocks' FP16 scales. IQ1_M has a nibble of its one atop each of its last four words."""
    for at, size in zip(HALVES_AT.get(format, (0,)), sizes, strict=False):
        halves = np.asarray(size, np.float16)
        if format == "IQ1_M":
            nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        else:
            blocks[..., at : at + 2] = halves.view(np.uint8)


def by_definition(format, shape, seed=0):
    """The arguments of a random `Quantized` in one of OTHER_TYPES, and its values by the format's definition."""
    generator, (*leading, width) = torch.Generator().manual_seed(seed), shape
    bits, group = {"Q2_0": (2, 64), "Q1_0": (1, 128), "NVFP4": (4, 16)}.get(format) or (4, int(format[6:]))
    codes = torch.randint(1 << bits, (*leading, width // group, group), generator=generator)
    data = (codes.unflatten(-1, (-1, 8 // bits)) << torch.arange(0, 8, bits)).sum(-1).byte()
    scales = (0.5 + torch.rand(*leading, width // group, 1, generator=generator)) / width**0.5
    if format == "NVFP4":
        factors = torch.randint(0x60, 0x7F, scales.shape, generator=generator).byte().view(torch.float8_e4m3fn)
        whole = scales[..., 0, :] / 500
        values = E2M1[codes] * (factors.float() * whole[..., None])
        options = {"scales": factors[..., 0], "global_scale": whole}
    elif bits == 4:
        scales, zeros = (scales / 6).bfloat16(), torch.randint(16, scales.shape, generator=generator)
        values, options = scales.float() * (codes - zeros), {"scales": scales[..., 0], "zeros": zeros[..., 0].byte()}
    else:
        values, options = scales.half().float() * (codes * (2 // bits) - 1), {}
        data = torch.cat([scales.half().view(torch.uint8), data], -1)
    return data.flatten(-2), options, values.flatten(-2)


def random_weight(format, shape, device="cpu", seed=0):
    """Random codes, with scales that give a row a length near 1. Returns the weight and its values."""
    rng = np.random.default_rng(seed + 1)
    if format == "FP8_BLOCK":
        codes = torch.from_numpy(rng.standard_normal(shape, np.float32) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.from_numpy(rng.uniform(0.5, 2, (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))))
        scales = scales.float() / 100 / shape[-1] ** 0.5
        spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
        return ws.Quantized(codes.to(device), format, scales=scales), (codes.float() * spread).to(device)
    if format in OTHER_TYPES:
        data, options, values = by_definition(format, shape, seed)
        return ws.Quantized(data.to(device), format, **options), values.to(device)
    if format in PLAIN_TYPES:
        values = rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)[..., None, :]
    elif format == "MXFP4":
        blocks = random_bytes(format, shape, seed)
        blocks[..., 0] = rng.integers(120, 123, blocks.shape[:-1])
    else:
        blocks = random_bytes(format, shape, seed)
        sizes = rng.uniform(0.5, 2, (2, *blocks.shape[:-1], 1)) * rng.choice([-1, 1], (2, *blocks.shape[:-1], 1))
        for _ in range(2):  # the second time at the right size
            set_halves(format, blocks, sizes)
            sizes /= decoded(format, blocks)[1].norm(dim=-1).mean().item()
    data, values = decoded(format, blocks)
    return ws.Quantized(data.to(device), format), values.to(device)
