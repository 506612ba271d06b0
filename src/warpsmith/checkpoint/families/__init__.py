"""The model families. Each file has all that is particular to one: its config, its tensor names and its GGUF keys."""

from warpsmith.checkpoint.families import deepseek, gemma, gpt_oss, granite, llama, olmoe, qwen, qwen3_next, qwen4
from warpsmith.checkpoint.families.base import Family, GgufArchitecture

_FILES = deepseek, gemma, gpt_oss, granite, llama, olmoe, qwen, qwen3_next, qwen4

FAMILIES: dict[str, Family] = dict(sorted((family.model_type, family) for file in _FILES for family in file.FAMILIES))
GGUF_ARCHITECTURES: dict[str, GgufArchitecture] = dict(
    sorted((each.name, each) for file in _FILES for each in file.GGUF_ARCHITECTURES)
)
