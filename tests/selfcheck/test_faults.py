"""A fault is planted in each op's kernel. Unchecked it gives a wrong answer, and checked it must not."""

import warnings
from functools import partial

import pytest
import torch

import warpsmith as ws
from tests.ops import test_ngram
from tests.ops.attention import test_sparse
from tests.ops.compare import normal
from tests.ops.moe.layers import random_layer
from tests.ops.test_hyper import random_connection, random_streams
from tests.selfcheck.cards import CPU, Fault
from warpsmith import jit
from warpsmith.errors import DeviceError
from warpsmith.formats.samples import random_weight
from warpsmith.offload import trial as offload_trial
from warpsmith.ops.attention import Heads, LatentAttention, Rope, SelfAttention, attend, attend_latent
from warpsmith.ops.attention.sparse import attend_sparse
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.delta import DeltaHeads, DeltaState, GatedDelta, gated_delta_rule
from warpsmith.ops.draft import Plan, RoundBuffers, accept, propose
from warpsmith.ops.embed import embed
from warpsmith.ops.hyper import mix_streams
from warpsmith.ops.linear.heads import project_heads
from warpsmith.ops.moe import Experts, MoeLayer, feed_forward
from warpsmith.ops.mtp import InputNorms, mtp_inputs
from warpsmith.ops.ngram import NgramState, add_ngrams
from warpsmith.ops.norm import Norm, add_normed, rms_norm
from warpsmith.ops.route import Routing
from warpsmith.ops.sample import Ranking, Rows, Sampling, sample, top_logprobs

floats = partial(normal, dtype=torch.float32)
ZERO = torch.zeros(1, dtype=torch.int32)


def norm_of(width):
    return Norm(1 + floats(width, deviation=0.1), 1e-6)


def rope_of(dim):
    angles = floats(PAGE_TOKENS, dim // 2)
    return Rope(torch.stack([angles.cos(), angles.sin()], 2))


def batch_of(tokens):
    if tokens == 1:
        return ForwardBatch(ZERO + 9, ZERO[None], state_slots=ZERO)
    return ForwardBatch.of_spans([Span(3, tokens)], ZERO[None], state_slots=ZERO)


def linear(tokens):
    return ws.linear(normal(tokens, 64), normal(48, 64))


def moe(tokens):
    return random_layer(CPU, tokens, (4, 2, 64, 32)).run()


def sublayer():
    layer = random_layer(CPU, 1, (4, 2, 64, 32))
    routed = MoeLayer(Experts(*layer.gate_up.chunk(2, 1), layer.down), normal(4, 64), Routing(2))
    return feed_forward(floats(1, 64), routed, norm=norm_of(64), dtype=torch.bfloat16)


def moe_gradient():
    layer = random_layer(CPU, 40, (4, 2, 64, 32))
    layer.down.requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # that PyTorch takes over
        return torch.autograd.grad(layer.run(), layer.down, normal(40, 64))[0]


def route_gradient():
    logits = floats(5, 16).requires_grad_()
    return torch.autograd.grad(ws.route(logits, 2)[1], logits, floats(5, 2))[0]


def sampling():
    rows = Rows.of([([1], Sampling(2.0, top_k=2, seed=seed)) for seed in range(4)], 4, 300)
    sample(floats(4, 300), rows, torch.zeros(4, 300, dtype=torch.int32))
    return rows.tokens


def logprobs():
    top_logprobs(floats(1, 300), ZERO, ranking := Ranking.empty(1, 300, CPU))
    return ranking.logprobs[:, 0]


def attention(queries, keys=40):
    q, k, v = normal(1, 2, queries, 64), normal(1, 1, keys, 64), normal(1, 1, keys, 64, seed=1)
    with warnings.catch_warnings(action="ignore"):
        return ws.attention(q, k, v, causal=True)


def attention_layer(tokens):
    keys, values = (normal(1, 1, PAGE_TOKENS, 64, seed=seed) for seed in (0, 1))
    layer = SelfAttention(Heads(2, 1, 64), 0.125, rope_of(64))
    return attend(normal(tokens, 4 * 64), layer, keys, values, batch_of(tokens))


def hyper_connection(tokens):
    return mix_streams(random_streams(CPU, tokens, 4, 128), random_connection(CPU, 4, 128, 32), torch.bfloat16).x


def ngrams():
    shape = test_ngram.SHAPE
    state = NgramState(torch.ones(1, shape.ring, dtype=torch.int32), normal(1, shape.ring, 512))
    return add_ngrams(floats(1, 4, 128), normal(1, 640), ZERO, test_ngram.random_layer(shape, CPU), state, batch_of(1))


def sparse_layer():
    heads, shape = test_sparse.HEADS, test_sparse.INDEX
    layers, cache = test_sparse.random_layer(heads, shape, 32, CPU), test_sparse.random_cache(heads, shape, 1)
    return attend_sparse(normal(1, 1056), *layers, cache, ForwardBatch(ZERO + 30, ZERO[None]))


def latent_layer():
    layer = LatentAttention(0.05, rope_of(16), norm_of(64), normal(2, 64, 32, deviation=0.1), normal(2, 32, 64))
    return attend_latent(normal(1, 2 * 48, deviation=4), normal(1, 80), layer, normal(1, PAGE_TOKENS, 80), batch_of(1))


def each_head():
    project_heads(jit.gpu_for(CPU), normal(2, 3, 64), normal(3, 24, 64), y := normal(2, 3, 24))
    return y


def delta_layer(tokens):
    heads = DeltaHeads(2, 4, 32, 32)
    layer = GatedDelta(heads, floats(heads.channels, 4), torch.full((4,), -0.1), floats(4), norm_of(32))
    state = DeltaState(*(floats(1, *shape).to(kind) for shape, kind in heads.slot_layout(torch.bfloat16)))
    gated_delta_rule(normal(tokens, heads.columns), layer, state, batch_of(tokens))
    return state.ssm_state


def accepted_drafts():
    rows, buffers = Rows.of([([1, 2], Sampling())], 1, 300), RoundBuffers.zeros(1, CPU).view(1, 3, 0)
    buffers.plans[0], buffers.drawn[0] = torch.tensor(Plan(9, 0, 2, 1, [2, 3, 4]).packed()), torch.tensor([3, 9, 9])
    propose(rows, buffers)
    accept(rows, torch.zeros(1, 300, dtype=torch.int32), buffers)
    return rows.positions


def head_inputs():
    norms = InputNorms(*[norm_of(64)] * 3)
    return mtp_inputs(floats(6, 64), floats(6, 64, seed=1), floats(1, 64), norms, batch_of(6), torch.bfloat16)


def quantized(format="Q8_0"):
    return random_weight((40, 256), format, torch.Generator().manual_seed(0))


def case(call, *fault, quick=False, **kind):
    return pytest.param(call, Fault(*fault), kind, id=fault[0], marks=() if quick else pytest.mark.slow)


CASES = [
    case(partial(linear, 1), "gemv_linear", "y, scale}", "y, blockIdx.x ? scale : 0.0f}", quick=True),
    case(lambda: ws.linear(normal(2, 256), quantized("MXFP4")), "imma_linear", "total + offset", "0.8f * total"),
    case(each_head, "gemv_heads", "<Element>(total)", "<Element>(0.8f * total)"),
    case(partial(linear, 7), "skinny_linear", "scale, total)", "scale, token == 6 ? 0.0f : total)"),
    case(partial(linear, 40), "gemm_linear", "weight, tokens, outputs,", "weight, tokens, 0 * outputs,", hopper=True),
    case(sublayer, "gemv_down", "total + bias)", "0.8f * total + bias)"),
    case(partial(moe, 9), "skinny_gate_up", "acc[kRowTiles + tile] +", "acc[tile] +"),
    case(partial(moe, 70), "moe_combine", "expert == kNoExpert ?", "expert == 3 ?"),
    case(moe_gradient, "weight_gradient", "int64{tile.expert} * kM", "int64{tile.expert ^ 1} * kM"),
    case(lambda: ws.route(floats(5, 16), 2)[0], "route", "lane_index()] = expert;", "lane_index()] = expert | 1;"),
    case(route_gradient, "route_gradient", "value = theirs;", "value = -theirs;"),
    case(
        lambda: rms_norm(floats(3, 64), norm_of(64), torch.bfloat16), "rms_norm", "(1.0f / kWidth)", "(2.0f / kWidth)"
    ),
    case(lambda: add_normed(floats(3, 64), floats(3, 64), norm_of(64), 0.5), "add_normed", "row, scale)", "row, 1.0f)"),
    case(lambda: embed(normal(40, 64), ZERO + 39), "embed", "kHeight - 1", "kHeight - 2", quick=True),
    case(lambda: quantized().dequantize(), "dequantize", "[owner][chunk];", "[owner ^ 1][chunk];"),
    case(sampling, "pick_token", "kNoToken && settings.filtered()", "kNoToken && false", quick=True),
    case(accepted_drafts, "accept_drafts", "token == tokens[count] && ", ""),
    case(head_inputs, "mtp_inputs", "offset(row - 1)", "offset(row)"),
    case(logprobs, "top_logprobs", "logprobs[0] = logprob(", "logprobs[0] = 2 * logprob("),
    case(partial(attention, 1), "decode_attention", "inputs, scale}", "inputs, 2 * scale}"),
    case(partial(attention, 1, 900), "merge_splits", "max_splits, splits, index", "max_splits, splits - 1, index"),
    case(partial(attention, 20), "prefill_attention", "kMTiles + m, scale)", "kMTiles + m, 2 * scale)"),
    case(
        partial(attention, 20), "hopper_attention", "consume(params, scale,", "consume(params, 2 * scale,", hopper=True
    ),
    case(partial(attention_layer, 1), "decode_attention", "inputs}, context, window", "inputs}, context, 4"),
    case(partial(attention_layer, 6), "rope_and_append", "(tables, head, position)", "(tables, head, 0)"),
    case(latent_layer, "append_latents", "0 : position + 1", "0 : position"),
    case(partial(hyper_connection, 2), "hyper_up", "sum / kStreams", "sum / 3"),
    case(partial(hyper_connection, 130), "hyper_mix", "sigmoid(logit[i])", "sigmoid(-logit[i])"),
    case(ngrams, "ngram_conv", "= from_slot[i];", "= 0;"),
    case(sparse_layer, "index_scores", "fmaxf(dots[i / 4][i % 4], 0.0f)", "fmaxf(-dots[i / 4][i % 4], 0.0f)"),
    case(partial(delta_layer, 1), "delta_step", "S[i].blend(decay,", "S[i].blend(0.5f * decay,"),
    case(partial(delta_layer, 6), "delta_scan", "  store_state(slot, span.stop);", ""),
]


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize(("call", "fault", "kind"), CASES)
def test_a_broken_kernel_gives_way_to_one_that_passes(unverified, caplog, call, fault, kind):
    expected = call()  # the CPU runs the references
    with unverified(fault, **kind) as gpu:
        gpu.verified = True
        assert not distance(call(), expected) < 0.05
    with unverified(fault, **kind):
        assert distance(call(), expected) < 0.01
    assert len(caplog.messages) == 1
    assert "failed its self-check" in caplog.text


def test_with_no_kernel_that_passes_it_is_an_error(unverified):
    with unverified(Fault("embed", "kHeight - 1", "kHeight - 2", everywhere=True)):
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"no embed kernel passes.*warpsmith doctor --check"):
                embed(normal(40, 64), ZERO)


@pytest.mark.slow
def test_a_kernel_that_does_not_compile_gives_way_too(unverified):
    with unverified(Fault("embed", "kHeight - 1", "kNothing")):
        assert torch.equal(embed(normal(40, 64), ZERO), normal(40, 64)[:1].float())


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        Fault("swap_experts", "*chunk(1, i) = held[i][0];", "*chunk(1, i) = held[i][1];"),
        Fault("gather_experts", "words - 1)]", "words - 2)]"),
    ],
)
def test_experts_are_copied_by_kernels_that_pass(unverified, fault):
    with unverified() as gpu:
        assert offload_trial.checked(gpu, CPU) is gpu
    with unverified(fault) as gpu:
        gpu.compiler = "another"
        assert not offload_trial.checked(gpu, CPU).has_tensor_cores
