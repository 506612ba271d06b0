"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next.

    x = projection([embedding_norm(embed(token)), hidden_norm(h)])
    logits = head(final_norm(layer(x)))

`h` is the normed hidden state from which `token` was drawn: the model's, or after a draft the head's own. Training puts
this pair at the position of `h`. Here it stands one later, at its token's, so that what the head caches for a position
depends on no later token. RoPE is relative, so the results are the same provided that position 0 is never seen.

With several residual streams, `h` is all of them before any norm, each is projected beside the embedding, and
`final_norm` is a hyper-connection. Sparse attention then groups the tokens one position later than in training.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warpsmith import formats, jit, progress
from warpsmith.checkpoint import GatedDeltaNetSpec, LayerSpec, LoadPlan, WeightDef, WeightName, WeightStore
from warpsmith.checkpoint.load_plan import stored_formats
from warpsmith.formats import Weight
from warpsmith.model import decoder as model_decoder
from warpsmith.model.arena import Arena
from warpsmith.model.blocks.block import norm_weight
from warpsmith.model.blocks.hyper import input_weights, load_connection, mix_state
from warpsmith.model.cache import Cache, CacheKind, CacheSpec
from warpsmith.model.decoder import Decoder, Layer, weight_defs
from warpsmith.model.load import Loader, load_layer, rope_table
from warpsmith.model.quant_plan import choose_quant_plan
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.hyper import HyperConnection
from warpsmith.ops.linear import project
from warpsmith.ops.mtp import InputNorms, mtp_inputs
from warpsmith.ops.norm import Norm

# Reading the output head is most of a draft's cost, so a GPU drafts with a 4-bit copy where that saves a quarter.
DRAFT_HEAD_FORMAT = "IQ4_XS"
_MAX_DRAFT_HEAD_SHARE = 0.75

_NORMS = "mtp.embedding_norm", "mtp.hidden_norm", "mtp.final_norm"


@dataclass(frozen=True)
class MtpHead:
    """Its cache is its layer's, and then the model's hidden state for the last token in each page."""

    model: Decoder
    projection: Weight
    embedding_norm: Norm
    hidden_norm: Norm
    final_norm: Norm
    layer: Layer
    head: Weight
    final_connection: HyperConnection | None

    def append(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch, cache: Cache) -> None:
        """Cache tokens for which the model has given `hidden`. Only keys and values are computed."""
        x = self._input(tokens, hidden, cache[1][0], self.model.final_norm, batch)
        self.layer.mixer.body.append(*self.layer.mixer.input_of(x), batch, cache[0])

    def forward(self, tokens: Tensor, state: Tensor | None, batch: ForwardBatch, cache: Cache) -> Tensor:
        """Run a decode row for each sequence. `state` is the previous result, or None for the first draft."""
        carry, norm = (cache[1][0], self.model.final_norm) if state is None else (None, self.final_norm)
        return self.layer.forward(self._input(tokens, state, carry, norm, batch), replace(batch, first_key=1), cache[0])

    def logits(self, state: Tensor) -> Tensor:
        dtype = self.model.dtype
        if self.final_connection:
            return project(
                mix_state(state, self.final_connection, dtype), self.head, dtype=dtype, out_dtype=torch.float32
            )
        return project(state, self.head, norm=self.final_norm, dtype=dtype, out_dtype=torch.float32)

    def _input(
        self, tokens: Tensor, hidden: Tensor | None, carry: Tensor | None, norm: Norm, batch: ForwardBatch
    ) -> Tensor:
        norms, dtype = (
            InputNorms(self.embedding_norm, None if self.final_connection else norm, self.hidden_norm),
            self.model.dtype,
        )
        joined = mtp_inputs(self.model.embed(tokens), hidden, carry, norms, batch, dtype)
        pairs = joined.view(-1, self.projection.shape[1])
        return project(pairs, self.projection, dtype=dtype, out_dtype=torch.float32).view(len(tokens), -1)


def plan_head(weights: WeightStore, model: LoadPlan, device: torch.device, quantize: str | None) -> LoadPlan:
    """As `plan_load`. The head's layer is like the model's last, but always has attention."""
    layers, hidden = model.spec.layers, model.spec.hidden
    mixer = next(layer.mixer for layer in reversed(layers) if not isinstance(layer.mixer, GatedDeltaNetSpec))
    spec = replace(model.spec, layers=(LayerSpec(mixer, layers[-1].ffn, hyper=layers[-1].hyper),))
    definitions = {name: each for name, each in weight_defs(spec).items() if name.layer is not None}
    norms = ("mtp.embedding_norm", norm_weight(hidden)), ("mtp.hidden_norm", norm_weight(spec.state_width))
    final = input_weights("mtp.final", spec.layers[0], hidden, injects=False)
    definitions |= {WeightName(role): each for role, each in (*norms, *final)}
    definitions[WeightName("mtp.projection")] = WeightDef((hidden, 2 * hidden), quantizable=True)
    sources = weights.locate(spec, definitions)
    quant = replace(choose_quant_plan(spec, definitions, stored_formats(sources), device, quantize), dtype=model.dtype)

    head, original = WeightName("head"), WeightName("embedding" if spec.tied else "head")
    if jit.gpu_for(device) is not None and hidden % formats.width_multiple(DRAFT_HEAD_FORMAT) == 0:
        definition = model.definitions[original]
        size, usual = (definition.nbytes(model.dtype, each) for each in (DRAFT_HEAD_FORMAT, model.format_of(original)))
        if size <= _MAX_DRAFT_HEAD_SHARE * usual:
            definitions[head], sources[head] = definition, model.sources[original]
            quant = replace(quant, formats={**quant.formats, head: DRAFT_HEAD_FORMAT})
    return LoadPlan(spec, definitions, sources, quant)


def cache_specs(plan: LoadPlan, cache_dtype: torch.dtype) -> tuple[CacheSpec, ...]:
    carry = CacheSpec(CacheKind.PAGED, (((plan.spec.state_width,), torch.float32),))
    return *model_decoder.cache_specs(plan.spec, plan.dtype, cache_dtype), carry


def load_head(plan: LoadPlan, model: Decoder, context: int) -> MtpHead:
    rope = rope_table(plan.spec.rope, context, model.device)
    with progress.task("Loading the MTP head", total=plan.nbytes) as advance:
        load = Loader(plan, Arena(plan.nbytes, len(plan.definitions), model.device), advance, rope, rope)
        embedding_norm, hidden_norm, final_norm = map(load.norm, _NORMS)
        layer = load_layer(replace(load, layer=0), plan.spec.layers[0], model.cache_dtype)
        head = load.weight("head") if WeightName("head") in plan.definitions else model.head
        connection = (
            load_connection(load, "mtp.final", final_norm, injects=False) if plan.spec.layers[0].hyper else None
        )
        return MtpHead(
            model, load.weight("mtp.projection"), embedding_norm, hidden_norm, final_norm, layer, head, connection
        )
