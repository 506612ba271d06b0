"""Other implementations of the MoE layer, behind one signature."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from warpsmith.bench.shapes import LayerShape
from warpsmith.errors import FileError

# (x [T,H], gate_up [E,2I,H], down [E,H,I], ids int32 [T,k], weights float32 [T,k]) -> [T,H], with SiLU
Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# A contender offers one layer for each of its settings at this shape and token count. The fastest counts.
Contender = Callable[[LayerShape, int], list[Layer]]


def gather(files: Sequence[Path], device: torch.device, *, installed: bool) -> dict[str, Contender]:
    """The installed peers that run on `device`, if asked for, and one for each file, under its name."""
    known: dict[str, Contender] = {"transformers": _transformers}
    if device.type == "cuda":
        known["vllm"] = _vllm
    peers = {name: peer for name, peer in known.items() if installed and importlib.util.find_spec(name)}
    for path in files:
        peers[str(path) if path.name in peers else path.name] = _from_file(path)
    return peers


def _from_file(path: Path) -> Contender:
    """Run a Python file that defines a peer:

    `tile_choices(tokens, experts, hidden, inner, top_k)` lists the settings to try, and
    `experts(x, gate_up, down, ids, weights, tiles)` computes the layer with one of them.
    """
    spec = importlib.util.spec_from_file_location(f"warpsmith_peer_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileError(f"the peer {path} should be an existing .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise FileError(f"the peer {path} failed to load: {type(error).__name__}: {error}") from error
    for name in ("tile_choices", "experts"):
        if not callable(getattr(module, name, None)):
            raise FileError(f"the peer {path} should define the function {name}")

    def layer(tiles: object, *tensors: Tensor) -> Tensor:
        result: Tensor = module.experts(*tensors, tiles)
        return result

    def layers(shape: LayerShape, tokens: int) -> list[Layer]:
        choices = list(module.tile_choices(tokens, shape.experts, shape.hidden, shape.inner, shape.top_k))
        return [functools.partial(layer, tiles) for i, tiles in enumerate(choices) if tiles not in choices[:i]]

    return layers


def _transformers(shape: LayerShape, tokens: int) -> list[Layer]:
    from transformers.integrations.moe import grouped_mm_experts_forward

    def apply_gate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up

    def layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        module = SimpleNamespace(
            num_experts=shape.experts,
            gate_up_proj=gate_up,
            down_proj=down,
            has_gate=True,
            has_bias=False,
            is_transposed=False,
            has_post_expert_norm=False,
            _is_expert_parallel=False,
            _apply_gate=apply_gate,
        )
        result: Tensor = grouped_mm_experts_forward(module, x, ids, weights)
        return result

    return [layer]


def _vllm(shape: LayerShape, tokens: int) -> list[Layer]:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = fused_experts(x, gate_up, down, weights, ids)
        return result

    return [layer]
