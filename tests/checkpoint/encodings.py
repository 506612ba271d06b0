"""The quantised encodings of safetensors. Each takes a weight to its tensors, and to the values that they stand for.

Those of compressed-tensors are packed and unpacked by that package.
"""

import shutil
from functools import partial

import torch

from tests.checkpoints import edit_json, edit_tensors
from tests.formats.blocks import E2M1

E4M3 = torch.float8_e4m3fn


def write_encoded(plain, root, encoding_of, config):
    """Two checkpoints of the same values: with each module that `encoding_of` names encoded so, and in FP32."""
    packed, exact = (shutil.copytree(plain, root / name) for name in ("packed", "exact"))
    values = {}

    def encode(tensors):
        for name in list(tensors):
            if name.endswith(".weight") and (encoding := encoding_of(module := name.removesuffix(".weight"))):
                parts, values[name] = encoding(tensors.pop(name).float())
                tensors |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}

    edit_tensors(packed, encode)
    edit_tensors(exact, lambda tensors: tensors.update({name: each.contiguous() for name, each in values.items()}))
    edit_json(packed / "config.json", quantization_config=config)
    return packed, exact


def modelopt_fp8(weight, by_row=False):
    scale = (weight.abs().amax(1) if by_row else weight.abs().max()) / 448
    codes = (weight / scale[..., None]).to(E4M3)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.5)}, codes.float() * scale[..., None]


def modelopt_nvfp4(weight):
    spans, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    factors = (spans.abs().amax(2) / 6 / whole).to(E4M3)
    scales = (factors.float() * whole)[..., None]
    codes = ((spans / scales)[..., None] - E2M1).abs().argmin(-1)
    nibbles = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).byte()
    parts = {"weight": nibbles, "weight_scale": factors, "weight_scale_2": whole, "input_scale": torch.tensor(0.5)}
    return parts, (E2M1[codes] * scales).flatten(1)


def _int4(weight, group):
    """Codes [N, K], scales and zero points [N, groups], and the values. The zero points include 0 and 15."""
    groups = weight.unflatten(1, (-1, group or weight.shape[1]))
    scales = (groups.abs().amax(2, keepdim=True) / 8).half()
    zeros = torch.randint(16, scales.shape, generator=torch.Generator().manual_seed(0))
    codes = ((groups / scales).round().long() + zeros).clamp(0, 15)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], (scales.float() * (codes - zeros)).flatten(1)


def _words(nibbles, order=tuple(range(8))):
    """Along the last dimension: the i-th nibble of a word is the `order[i]`-th of its eight."""
    return (nibbles.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def gptq(weight, group=128, version=1):
    codes, scales, zeros, values = _int4(weight, group)
    parts = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - int(version == 1) & 15)}
    return parts | {"g_idx": torch.arange(weight.shape[1]).int() // (group or weight.shape[1])}, values


def awq(weight, group=128):
    codes, scales, zeros, values = _int4(weight, group)
    words = partial(_words, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return {"qweight": words(codes.T), "scales": scales.T, "qzeros": words(zeros.T)}, values


def compressed_tensors(preset, dtype=torch.bfloat16, **changes):
    """One of the package's schemes, as an encoding and its `quantization_config`. `dtype` is that of the model."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)

    def encode(weight):
        state = {"weight": (weight := weight.to(dtype))}
        if args.strategy == "block":
            sets = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
        elif args.strategy == "tensor":
            sets = weight.view(1, -1)
        else:
            sets = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(sets.amin(-1), sets.amax(-1), args, state.get("weight_global_scale"))
        parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        wide = {"weight_scale": parts["weight_scale"].float()} if parts["weight_scale"].itemsize == 2 else {}
        return parts, compressor.decompress(parts | wide, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    return encode, config.model_dump(mode="json")
