import pytest
import torch

from tests.checkpoints import write_checkpoint
from tests.loading import load_in, planned
from tests.ops.compare import assert_rows_close, exact_norm, normal
from tests.ops.moe.layers import Layer
from warpsmith import formats
from warpsmith.ops.moe import Experts, MoeLayer, feed_forward
from warpsmith.ops.moe.layer import SHARED_GATE
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing, routing

EXPERTS, TOP_K, HIDDEN, INNER = 40, 4, 64, 32
DTYPE = torch.float16
PLAIN = None, None, None


def mixture(device, count, inner, rule, kinds, seed):
    common = {"dtype": DTYPE, "device": device, "seed": seed}
    gate, up = normal(count, 2 * inner, HIDDEN, deviation=HIDDEN**-0.5, **common).chunk(2, 1)
    plain = gate, up, normal(count, HIDDEN, inner, deviation=inner**-0.5, **common)
    weights = [formats.quantize(one, kind) if kind else one for one, kind in zip(plain, kinds, strict=True)]
    return MoeLayer(Experts(*weights), normal(count, HIDDEN, deviation=0.2, **common) if rule else None, rule)


def exact(x, layer):
    gate, up, down = (formats.plain(weight, torch.float32) for weight in layer.experts[:3])
    ids, weights = torch.zeros_like(x[:, :1], dtype=torch.int32), torch.ones_like(x[:, :1])
    if layer.routing:
        ids, weights = routing.reference(x @ layer.router.double().T, layer.routing)
    return Layer(x, torch.cat([gate, up], 1), down, ids, weights).exact()


def check(device, tokens, width, gated=True, kinds=(PLAIN, PLAIN), normed=False):
    routed = mixture(device, EXPERTS, INNER, Routing(TOP_K, renormalize=False), kinds[0], 0)
    shared = mixture(device, 1, width, SHARED_GATE if gated else None, kinds[1], 1)
    x = normal(tokens, HIDDEN, deviation=3, dtype=torch.float32, device=device, seed=2)
    norm = Norm(1 + normal(HIDDEN, deviation=0.2, dtype=torch.float32, device=device), 0.1)
    rows = exact_norm(x, norm).to(DTYPE) if normed else x
    y = feed_forward(rows, routed, shared=shared, norm=None if normed else norm, residual=x, scale=0.5, dtype=DTYPE)
    expected = sum(exact(rows.double() if normed else exact_norm(x, norm), layer) for layer in (routed, shared))
    assert_rows_close((y - x) / 0.5, expected, roundings=3, dtype=DTYPE if tokens > 1 else torch.float32)


@pytest.mark.parametrize(("slots", "gated"), [(1, True), (9, False)])
def test_one_token(device, slots, gated):
    check(device, 1, slots * INNER, gated)


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_formats_of_its_own(device, slots):
    check(device, 1, slots * INNER, kinds=(("MXFP4", "Q8_0", "MXFP4"), ("Q8_0", "MXFP4", "Q8_0")))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3])
def test_rows_that_are_normed_already(device, tokens):
    check(device, tokens, INNER, kinds=(("MXFP4",) * 3, ("Q8_0",) * 3), normed=True)


def test_a_few_tokens_take_a_small_one(device):
    check(device, 3, INNER)


@pytest.mark.slow
@pytest.mark.portable
def test_without_tensor_cores(device):
    check(device, 1, INNER)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "width"), [(1, INNER + 8), (3, 2 * INNER)])
def test_any_other_has_launches_of_its_own(device, tokens, width):
    check(device, tokens, width)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2"])
def test_models_join_theirs(tmp_path, device, launches, family):
    plan = planned(write_checkpoint(tmp_path, family, tokenizer=False))
    places = (device, torch.bfloat16), (torch.device("cpu"), torch.float32)
    x = normal(1, plan.spec.hidden, dtype=torch.float32, device="cpu")
    y, expected = (load_in(dtype, plan, on).layers[-1].ffn.forward(x.to(on), None, ()).cpu() for on, dtype in places)
    assert launches.count("gemv_down") == 1
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("gated", [False, True])
def test_reference(gated):
    check("cpu", 5, INNER, gated)
