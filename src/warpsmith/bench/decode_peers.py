"""Other engines, behind one signature."""

import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from warpsmith.checkpoint.load_plan import USUAL
from warpsmith.checkpoint.random_weights import EMBEDDING, RESIDUAL_WRITE

Prompts = list[list[int]]

# Extends each prompt greedily by exactly so many tokens. It holds its model until it is dropped.
Generate = Callable[[Prompts, int], object]


@dataclass(frozen=True)
class Workload:
    model: str  # a hub id or a folder
    random_weights: bool | str  # which may name their formats
    device: torch.device
    dtype: torch.dtype
    batch: int  # the most sequences
    length: int  # the most tokens in one


Contender = Callable[[Workload], Generate]

# How we draw a weight, by the name that transformers and vLLM give it.
_NORMALS = {"embed_tokens": EMBEDDING} | dict.fromkeys(("o_proj", "out_proj", "down_proj", "w2_weight"), RESIDUAL_WRITE)
_GAIN = re.compile(r"(norm(_\d)?\.weight|scale)$")


def installed(device: torch.device) -> dict[str, Contender]:
    known: dict[str, Contender] = {"transformers": _transformers}
    if device.type == "cuda":
        known["vllm"] = _vllm  # last, since it does not give all of its memory back
    return {name: peer for name, peer in known.items() if importlib.util.find_spec(name)}


def _transformers(work: Workload) -> Generate:
    from transformers import AutoConfig, AutoModelForCausalLM

    if work.random_weights:
        with work.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(work.model), dtype=work.dtype)
        _randomize(model.eval())
    else:
        model = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).to(work.device)

    def generate(prompts: Prompts, count: int) -> object:
        ids = torch.tensor(prompts, device=work.device)
        exactly = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **exactly)

    return generate


def _vllm(work: Workload) -> Generate:
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # so that `apply_model` can reach the weights
    from vllm import LLM, SamplingParams

    engine = LLM(
        work.model,
        dtype=work.dtype,
        load_format="dummy" if work.random_weights else "auto",
        max_model_len=work.length,
        max_num_seqs=work.batch,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
    )
    if work.random_weights:
        engine.apply_model(_randomize)

    def generate(prompts: Prompts, count: int) -> object:
        settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)

    return generate


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Draw the weights as ours are drawn. With a peer's own, every token would pick the same experts."""
    for name, weight in model.named_parameters():
        if _GAIN.search(name):
            weight.fill_(1.0)
        else:
            normal = next((_NORMALS[part] for part in name.split(".") if part in _NORMALS), USUAL)
            weight.normal_(std=normal.deviation)
