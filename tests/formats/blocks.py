"""Random quantised weights, each with its exact values from an outside decoder."""

import gguf
import numpy as np
import torch

import warpsmith as ws

GGUF_TYPES = ["IQ4_XS", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
GGUF_TYPES += ["Q2_K", "Q3_K", "IQ3_S", "IQ3_XXS"]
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


def random_weight(format, shape, device="cpu", seed=0):
    """Random codes, with scales that give a row a length near 1. Returns the weight and its values."""
    rng = np.random.default_rng(seed + 1)
    if format == "FP8_BLOCK":
        codes = torch.from_numpy(rng.standard_normal(shape, np.float32) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.from_numpy(rng.uniform(0.5, 2, (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))))
        scales = scales.float() / 100 / shape[-1] ** 0.5
        spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
        return ws.Quantized(codes.to(device), format, scales=scales), (codes.float() * spread).to(device)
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
            for at, size in zip(HALVES_AT.get(format, (0,)), sizes, strict=False):
                blocks[..., at : at + 2] = size.astype(np.float16).view(np.uint8)
            sizes /= decoded(format, blocks)[1].norm(dim=-1).mean().item()
    data, values = decoded(format, blocks)
    return ws.Quantized(data.to(device), format), values.to(device)
