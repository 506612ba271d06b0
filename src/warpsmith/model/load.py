"""From a checkpoint to a `LoadPlan`, and from that to a `Decoder`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from warpsmith import jit, progress
from warpsmith.checkpoint import Checkpoint, LayerSpec, LoadPlan, ModelSpec, RopeSpec, WeightName
from warpsmith.checkpoint.load_plan import Destination, stored_formats
from warpsmith.errors import ArgumentError, FileError
from warpsmith.formats import ELEMENTS, Weight
from warpsmith.model.arena import Arena
from warpsmith.model.blocks import FFNS, MIXERS, Block
from warpsmith.model.blocks.block import BodyT
from warpsmith.model.blocks.hyper import HyperBlock, load_connection
from warpsmith.model.decoder import Decoder, Layer, weight_defs
from warpsmith.model.fusion import plan_folds
from warpsmith.model.hyper_decoder import HyperDecoder
from warpsmith.model.offload import Offload, OffloadPlan
from warpsmith.model.quant_plan import choose_quant_plan
from warpsmith.ops.attention import Rope
from warpsmith.ops.linear import Stack
from warpsmith.ops.norm import Norm

# What a suppressed token's logit is lowered by. It is finite, since an infinite logit fails a request.
SUPPRESSION = -1e9


def plan_load(checkpoint: Checkpoint, device: torch.device, quantize: str | None = None) -> LoadPlan:
    """Find every weight in the checkpoint and choose its format. No weight is read."""
    spec, definitions = checkpoint.spec, weight_defs(checkpoint.spec)
    sources = checkpoint.weights.locate(spec, definitions)
    quant = choose_quant_plan(spec, definitions, stored_formats(sources), device, quantize)
    return LoadPlan(spec, definitions, sources, quant)


def load_decoder(
    plan: LoadPlan,
    device: torch.device,
    *,
    context: int | None = None,
    cache_dtype: torch.dtype | None = None,
    offload: OffloadPlan | None = None,
) -> Decoder:
    """Carry out a plan. `context` and `cache_dtype` default to the model's. `offload` keeps experts on the host."""
    spec, cache_dtype = plan.spec, cache_dtype or plan.dtype
    context = spec.context if context is None else context
    if context < 1:
        raise ArgumentError(f"context is {context}, but should be at least 1")
    if has_kernels := jit.gpu_for(device) is not None:
        _check_for_kernels(spec, cache_dtype)
    rope = rope_table(spec.rope, context, device)
    window_rope = rope_table(spec.window_rope, context, device) if spec.window_rope else rope
    folds = plan_folds(plan) if has_kernels and plan.dtype in ELEMENTS else {}
    room = plan.nbytes + sum(fold.nbytes for fold in folds.values()) - (offload.replaced_bytes if offload else 0)
    with progress.task("Loading weights", total=plan.nbytes) as advance:
        arena = Arena(room, len(plan.definitions) + len(folds), device)
        load = Loader(plan, arena, advance, rope, window_rope, Offload(offload, device) if offload else None)
        embedding, layers = load.weight("embedding"), []
        for index, layer_spec in enumerate(spec.layers):
            layer = load_layer(replace(load, layer=index), layer_spec, cache_dtype)
            layers.append(folds[index].apply(layer, arena) if index in folds else layer)
        final_norm = load.norm("final_norm")
        head = embedding if spec.tied else load.weight("head")
        decoder = Decoder(spec, embedding, tuple(layers), final_norm, head, plan.dtype, cache_dtype)
        if spec.layers[0].hyper:
            decoder = HyperDecoder.extending(decoder, load)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the temporaries of repacking
    return replace(decoder, suppression=_suppression(spec, device))


@dataclass(frozen=True)
class Loader:
    """Allocates and fills the plan's destinations as blocks ask for them, by a weight's role or by its group."""

    plan: LoadPlan
    arena: Arena
    advance: Callable[[float], None]
    rope: Rope
    window_rope: Rope
    offload: Offload | None = None
    layer: int | None = None

    @property
    def model(self) -> ModelSpec:
        return self.plan.spec

    @property
    def dtype(self) -> torch.dtype:
        return self.plan.dtype

    def weight(self, role: str) -> Weight:
        [destination] = self._destinations(role)
        return self._fill(destination)

    def tensor(self, role: str) -> Tensor:
        """Load a weight or a group that is not quantizable."""
        return cast("Tensor", self.weight(role))

    def norm(self, role: str, epsilon: float | None = None) -> Norm:
        return Norm(self.tensor(role), self.model.norm_epsilon if epsilon is None else epsilon)

    def stack(self, group: str) -> Stack:
        """Load a group as one matrix, or as few as its formats allow."""
        parts = tuple(map(self._fill, self._destinations(group)))
        return parts if len(parts) > 1 else parts[0]

    def views(self, group: str) -> list[Weight]:
        """Load a group, and return a view of each of its weights."""
        filled = ((destination, self._fill(destination)) for destination in self._destinations(group))
        return [whole[weight.rows] for destination, whole in filled for weight in destination.weights]

    def _destinations(self, name: str) -> tuple[Destination, ...]:
        return self.plan.destinations[WeightName(name, self.layer)]

    def _fill(self, destination: Destination) -> Weight:
        shape, dtype, format, weights = destination
        whole = self.arena.packed(shape, format) if format else self.arena.plain(shape, dtype)
        for weight in weights:
            weight.read_into(view := whole[weight.rows])
            self.advance(view.nbytes)
        return whole


def load_layer(load: Loader, spec: LayerSpec, cache_dtype: torch.dtype) -> Layer:
    def block(name: str, kind: type[BodyT], body: object) -> Block[BodyT]:
        pre_norm, loaded = load.norm(f"{name}.pre_norm"), kind.load(load, body)
        if spec.hyper:
            return HyperBlock(pre_norm, loaded, connection=load_connection(load, f"{name}.pre", pre_norm))
        post_norm = load.norm(f"{name}.post_norm") if spec.post_norms else None
        return Block(pre_norm, loaded, post_norm, load.model.residual_scale)

    mixer = block("mixer", MIXERS[type(spec.mixer)], spec.mixer)
    if cache_dtype.itemsize == 1:
        mixer = replace(mixer, body=mixer.body.with_kv_scales(mixer.bounding_norm))
    ffn = block("ffn", FFNS[type(spec.ffn)], spec.ffn)
    if spec.stream_scale:
        ffn = replace(ffn, stream_scale=load.tensor("ffn.stream_scale").item())  # the kernel takes it as an argument
    return Layer(mixer, ffn)


def _suppression(spec: ModelSpec, device: torch.device) -> Tensor | None:
    if not (tokens := [token for token in spec.suppressed_tokens if 0 <= token < spec.vocabulary]):
        return None
    bias = torch.zeros(spec.vocabulary, dtype=torch.float32, device="cpu")
    bias[tokens] = SUPPRESSION
    return bias.to(device)


def _check_for_kernels(spec: ModelSpec, cache_dtype: torch.dtype) -> None:
    try:
        for layer in spec.layers:
            for body in layer.mixer, layer.ffn:
                (MIXERS | FFNS)[type(body)].check_for_kernels(body, cache_dtype)
    except ArgumentError as error:
        cache = " with an FP8 cache" if cache_dtype.itemsize == 1 else ""
        raise FileError(f"the model's {error}{cache}, so use the CPU") from None


def rope_table(spec: RopeSpec, context: int, device: torch.device) -> Rope:
    """Make the table of cosines and sines. Its angles are FP32, as in training, and every device gets the host's."""
    frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device="cpu")
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device="cpu"), frequencies)
    table = torch.stack((angles.cos(), angles.sin()), dim=-1).mul_(spec.amplitude)
    return Rope(table.to(device), spec.interleaved)
