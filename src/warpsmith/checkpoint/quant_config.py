"""What a checkpoint says about its quantisation. An encoding that no codec reads is refused here, before a download."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from warpsmith.checkpoint.settings import Settings
from warpsmith.errors import FileError
from warpsmith.formats.quant_formats import FP8_BLOCK

MODELOPT_FILE = "hf_quant_config.json"

_TILE = [FP8_BLOCK, FP8_BLOCK]
_MODELOPT_ALGORITHMS = "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION"
_COMPRESSED_FORMATS = (
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "pack-quantized"),
    *("float-quantized", "naive-quantized", "mixed-precision", "dense"),
)
_COMPRESSED_STRATEGIES = {
    ("float", 8): ("tensor", "channel", "block"),
    ("float", 4): ("tensor_group", "group"),
    ("int", 4): ("group", "channel"),
}
_NO_ROTATION = "Warpsmith does not rotate activations"
_NO_ACT_ORDER = "Warpsmith cannot read groups whose columns are reordered (act-order)"


class QuantConfig(NamedTuple):
    """What the codecs need to know, and the tensors do not show."""

    method: str | None = None
    zero_offset: int = 0  # to add to GPTQ's zero points
    has_zeros: bool = False  # every INT4 weight has zero points


_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": QuantConfig("gptq", zero_offset=1),
    "auto_round:auto_awq": QuantConfig("awq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), QuantConfig("gptq")),
}


def read_quant_config(config: Settings, modelopt: Settings) -> QuantConfig:
    """`modelopt` is MODELOPT_FILE, which older exports have in place of a section of config.json."""
    _modelopt(modelopt.section("quantization"))
    key = "quantization_config"
    section = (config if key in config else config.section("text_config")).section(key)
    if not section.values:
        return QuantConfig()
    method = section.get("quant_method", "modelopt" if "quant_algo" in section else "by an unnamed method")
    if not isinstance(method, str) or method not in _METHODS:
        raise FileError(
            f"{section.path}: {key} says that the weights are quantised ({method}), which Warpsmith cannot read; "
            "use the model's GGUF file, or its NVFP4, FP8, MXFP4, AWQ, GPTQ or unquantised checkpoint"
        )
    return _METHODS[method](section)


def _fp8(section: Settings) -> QuantConfig:
    if section.get("weight_block_size", _TILE) != _TILE:
        raise section.error("weight_block_size", f"{_TILE}, or absent if each tensor or row has one scale")
    return QuantConfig("fp8")


def _modelopt(section: Settings) -> QuantConfig:
    for layer in section, *_sections(section.section("quantized_layers")):
        _one_of(layer, "quant_algo", _MODELOPT_ALGORITHMS)
    return QuantConfig("modelopt")


def _compressed_tensors(section: Settings) -> QuantConfig:
    _one_of(section, "format", _COMPRESSED_FORMATS)
    _one_of(section.section("sparsity_config"), "format", ("dense",))
    for transform in _sections(section.section("transform_config").section("config_groups")):
        if not isinstance(places := transform.get("apply", []), list) or not all(map(_is_in_weights, places)):
            raise transform.error("apply", f"only to weights: {_NO_ROTATION}")
    symmetric = []
    for group in _sections(section.section("config_groups")):
        _one_of(group, "format", _COMPRESSED_FORMATS)
        if not (weights := group.section("weights")).values:
            continue
        kind = weights.text("type") if "type" in weights else "int", weights.integer("num_bits", 8)
        if kind not in _COMPRESSED_STRATEGIES:
            raise weights.error("num_bits", f"4 with the type int, or 4 or 8 with float; the type is {kind[0]}")
        _one_of(weights, "strategy", _COMPRESSED_STRATEGIES[kind])
        if weights.get("strategy") == "block" and weights.get("block_structure") != _TILE:
            raise weights.error("block_structure", str(_TILE))
        if weights.get("actorder") in ("group", "dynamic", True):
            raise weights.error("actorder", f'null or "weight": {_NO_ACT_ORDER}')
        if kind[0] == "int":
            symmetric.append(weights.flag("symmetric", True))
    return QuantConfig("compressed-tensors", has_zeros=bool(symmetric) and not any(symmetric))


def _gptq(section: Settings) -> QuantConfig:
    _four_bits(section)
    if section.flag("desc_act") and not section.flag("static_groups") and section.get("group_size") != -1:
        raise section.error("desc_act", f"false: {_NO_ACT_ORDER}")
    if section.flag("is_marlin_format"):
        raise section.error("is_marlin_format", "false")
    layout = section.spelling("checkpoint_format", "format")
    return QuantConfig("gptq", zero_offset=section.choice(layout, {"gptq": 1, "gptq_v2": 0}, "gptq"))


def _awq(section: Settings) -> QuantConfig:
    _four_bits(section)
    for key in "version", "format", "checkpoint_format":
        _one_of(section, key, ("gemm", "GEMM"))
    if section.get("backend") == "llm-awq":
        raise section.error("backend", "autoawq, whose layout is another")
    return QuantConfig("awq")


def _auto_round(section: Settings) -> QuantConfig:
    """AutoRound chooses the values, and packs them as GPTQ or AWQ does."""
    _four_bits(section)
    _one_of(section, "data_type", ("int",))
    for key in section.values:
        if section.get(key) and any(word in key for word in ("rotation", "hadamard", "spinquant")):
            raise section.error(key, f"absent: {_NO_ROTATION}")
    return section.choice("packing_format", _AUTO_ROUND_PACKINGS)


def _four_bits(section: Settings) -> None:
    if section.integer(key := section.spelling("w_bit", "bits"), 4) != 4:
        raise section.error(key, "4")


def _one_of(section: Settings, key: str, options: tuple[str, ...]) -> None:
    section.choice(key, dict.fromkeys(options), options[0])


def _sections(parent: Settings) -> Iterator[Settings]:
    return map(parent.section, parent.values)


def _is_in_weights(place: object) -> bool:
    return isinstance(place, dict) and place.get("location") in ("weight_input", "weight_output")


_METHODS: dict[str, Callable[[Settings], QuantConfig]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
    "mxfp4": lambda section: QuantConfig("mxfp4"),
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}
