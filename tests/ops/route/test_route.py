import pytest
import torch

import warpsmith as ws
from tests.ops.compare import normal
from warpsmith.ops.route.routing import Routing, reference

GROUPED = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
RULES = [
    (128, 8, False, {}),
    (60, 4, False, {"renormalize": False}),
    (512, 10, True, {}),
    (1, 1, False, {"scoring": "sigmoid", "renormalize": False}),
    (32, 32, False, {"scoring": "sigmoid"}),
    (256, 8, True, GROUPED),
    (
        160,
        6,
        False,
        {"groups": 8, "top_groups": 3, "group_score": "max", "renormalize": False, "scale": 16.0},
    ),
    (8, 2, True, GROUPED),
]


@pytest.mark.parametrize(("experts", "top_k", "biased", "options"), RULES)
def test_the_kernel_is_the_reference(device, experts, top_k, biased, options):
    logits = normal(14, experts, deviation=2, dtype=torch.float32)
    logits[1], logits[2], logits[3, ::2], logits[4, ::2], logits[5, 1::2] = (
        torch.nan,
        0.5,
        torch.nan,
        -torch.inf,
        0.0,
    )
    bias = normal(experts, deviation=0.1, dtype=torch.float32) - 1 if biased else None
    on_device = None if bias is None else bias.to(device)

    ids, weights = ws.route(logits.to(device), top_k, selection_bias=on_device, **options)

    expected_ids, expected_weights = reference(logits, Routing(top_k, selection_bias=bias, **options))
    assert all(len(set(row)) == top_k and 0 <= min(row) <= max(row) < experts for row in ids.tolist())
    assert weights[[1, 3]].isnan().all()
    torch.testing.assert_close(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected_weights, rtol=1e-5, atol=1e-7, equal_nan=True)


def test_ties_go_to_the_lower_id(device):
    logits = torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    logits[1, [100, 33, 65]], logits[2, :3] = 1, -0.0
    assert ws.route(logits, 4)[0].tolist() == [[0, 1, 2, 3], [33, 65, 100, 0], [0, 1, 2, 3]]


def test_views_and_zero_tokens(device):
    logits = normal(128, 6, device=device).T
    torch.testing.assert_close(ws.route(logits, 4), ws.route(logits.contiguous(), 4), rtol=0, atol=0)
    assert [result.shape for result in ws.route(logits[:0], 4)] == [(0, 4), (0, 4)]


def by_id(ids, weights, experts):
    return torch.zeros(len(ids), experts).scatter(1, ids.long(), weights.float())


@pytest.mark.parametrize("renormalize", [False, True])
def test_deepseeks_rule_is_transformers(renormalize):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    config = DeepseekV3Config(hidden_size=32, norm_topk_prob=renormalize)
    router = DeepseekV3TopkRouter(config).requires_grad_(False)
    router.weight.copy_(normal(256, 32, deviation=0.3))
    router.e_score_correction_bias.copy_(normal(256, deviation=0.1))
    logits, expected_weights, expected_ids = router(normal(50, 32).float())
    result = ws.route(logits, 8, renormalize=renormalize, selection_bias=router.e_score_correction_bias, **GROUPED)
    torch.testing.assert_close(by_id(*result, 256), by_id(expected_ids, expected_weights, 256))


def test_softmax_before_and_after_the_top_k():
    logits = normal(20, 64, dtype=torch.float32)
    best, ids = logits.topk(4)
    torch.testing.assert_close(ws.route(logits, 4), (ids.int(), best.softmax(1)))
    torch.testing.assert_close(ws.route(logits, 4, renormalize=False)[1], logits.softmax(1).gather(1, ids))


@pytest.mark.parametrize(
    ("top_k", "options", "message"),
    [
        (0, {}, "top_k is 0; it should be a whole number from 1 to 16"),
        (2.0, {}, "top_k is 2.0"),
        (5, {"groups": 4, "top_groups": 1}, "top_k is 5; it should be a whole number from 1 to 4"),
        (2, {"groups": 3, "top_groups": 1}, "groups is 3; it should divide the 16 experts"),
        (2, {"groups": 4}, "top_groups is None"),
        (2, {"scoring": "tanh"}, "scoring is 'tanh'"),
        (2, {"scale": float("nan")}, "scale is nan"),
        (2, {"selection_bias": torch.zeros(3)}, r"selection_bias has shape \[3\]; it should be \[16\]"),
    ],
)
def test_bad_arguments_are_named(top_k, options, message):
    with pytest.raises(ws.WarpsmithError, match=message):
        ws.route(torch.zeros(2, 16), top_k, **options)


def check_gradient(device, experts, top_k, options):
    logits = normal(9, experts, deviation=2, dtype=torch.float32, device=device).requires_grad_()
    ids, weights = ws.route(logits, top_k, **options)
    of_weights = normal(top_k, 9, dtype=torch.float32, device=device).T
    exact = logits.double()
    chosen = (exact.sigmoid() if options.get("scoring") == "sigmoid" else exact.softmax(1)).gather(1, ids.long())
    chosen = options.get("scale", 1) * chosen / (chosen.sum(1, keepdim=True) if options.get("renormalize", True) else 1)
    found, expected = (torch.autograd.grad(own, logits, of_weights.to(own.dtype)) for own in (weights, chosen))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("experts", "top_k", "biased", "options"), RULES)
def test_the_gradient_of_the_reference(experts, top_k, biased, options):
    check_gradient("cpu", experts, top_k, options)


@pytest.mark.parametrize(("experts", "top_k", "biased", "options"), [*RULES[:2], *RULES[3:6]])
def test_the_gradient_of_the_kernel(device, launches, experts, top_k, biased, options):
    check_gradient(device, experts, top_k, options)
    assert launches == ["route", "route_gradient"]
