import random
from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.ops.compare import assert_rows_close, misaligned, row_errors
from tests.ops.moe.layers import random_layer

both_decode_kernels = pytest.mark.parametrize("tokens", [2, 19], ids=["gemv", "skinny"])


def check(layer):
    """The skinny GEMM rounds the inner values, and then both round the result."""
    assert_rows_close(layer.run(), layer.exact(), roundings=1.5)


@pytest.mark.parametrize("tokens", [1, 3, 12, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_decode_sizes(device, tokens, dtype):
    check(random_layer(device, tokens, dtype=dtype))


def test_the_gemv_rounds_only_its_result(device):
    layer = random_layer(device, 2, (16, 4, 256, 256))
    exact = layer.exact()
    assert (row_errors(layer.run(), exact) <= 1.02 * row_errors(exact.bfloat16(), exact)).all()


@both_decode_kernels
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu_oai"])
def test_activations_and_biases(device, tokens, activation):
    clamps = {"alpha": 1.3, "limit": 0.9} if activation == "swiglu_oai" else {}
    check(random_layer(device, tokens, dtype=torch.float16, biased=True, activation=activation, **clamps))


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(
    "shape",
    [
        (4, 1, 2880, 8),
        (3, 2, 8, 1408),
        (60, 6, 24, 704),
        (160, 10, 72, 24),
        (1, 1, 520, 1032),
        (40, 32, 16, 16),
    ],
)
def test_awkward_shapes(device, tokens, shape):
    check(random_layer(device, tokens, shape))


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(device, seed):
    draw = random.Random(seed)
    experts = draw.randint(1, 70)
    shape = experts, draw.randint(1, min(experts, 9)), 8 * draw.randint(4, 80), 8 * draw.randint(2, 40)
    for tokens in (1, draw.randint(2, 50)):
        check(random_layer(device, tokens, shape, biased=bool(seed % 2), seed=seed))


@pytest.mark.parametrize("tokens", [513, 1100])
def test_more_tokens_than_one_launch_takes(device, tokens):
    check(random_layer(device, tokens, dtype=torch.float16))


@both_decode_kernels
@pytest.mark.parametrize("absent", [-1, 16, 2**32 + 3, -(2**40)])
def test_an_id_out_of_range_adds_nothing(device, tokens, absent):
    layer = random_layer(device, tokens, biased=True)
    layer.ids = layer.ids.long().clamp(min=1)
    layer.gate_up[0], layer.down[0], layer.options["down_bias"][0] = torch.nan, torch.nan, torch.nan
    layer.ids[0, 0], layer.weights[0, 0] = absent, torch.nan
    layer.ids[1], layer.weights[1] = absent, torch.inf
    check(layer)
    assert not layer.run()[1].any()


@pytest.mark.parametrize("tokens", [2, 19, 100])
def test_every_slot_on_one_expert(device, tokens):
    layer = random_layer(device, tokens)
    layer.ids.fill_(15)
    check(layer)


@both_decode_kernels
def test_a_token_of_nan_leaves_the_others_alone(device, tokens):
    layer = random_layer(device, tokens)
    layer.ids[1] = layer.ids[0]
    before = layer.run()
    layer.x[0, 5] = torch.nan
    after = layer.run()
    assert after[0].isnan().all()
    assert torch.equal(after[1:], before[1:])


def test_zero_tokens(device, launches):
    assert random_layer(device, 0).run().shape == (0, 64)
    assert not launches
    check(random_layer(device, 1))


@both_decode_kernels
@pytest.mark.parametrize(
    "view", [misaligned, lambda t: t.T.contiguous().T, lambda t: t.repeat_interleave(2, 1)[:, ::2]]
)
def test_views_of_activations_and_routing(device, tokens, view):
    layer = random_layer(device, tokens)
    viewed = replace(layer, x=view(layer.x), ids=view(layer.ids), weights=view(layer.weights))
    out = view(torch.full_like(layer.x, torch.nan))
    assert viewed.run(out=out) is out
    assert torch.equal(out, layer.run())


@both_decode_kernels
def test_the_result_may_replace_the_input(device, tokens):
    layer = random_layer(device, tokens)
    expected = layer.run()
    assert torch.equal(layer.run(out=layer.x), expected)


def test_the_result_may_overlap_the_input(device):
    layer = random_layer(device, 513, dtype=torch.float16)
    expected, both = layer.run(), torch.cat([layer.x, layer.x[:1]])
    assert torch.equal(replace(layer, x=both[:-1]).run(out=both[1:]), expected)


@both_decode_kernels
def test_interleaved_and_misaligned_weights(device, tokens):
    layer = random_layer(device, tokens, biased=True)
    expected = layer.run()

    def interleaved(both):
        stored = torch.stack(both.chunk(2, 1), 2).flatten(1, 2)
        return stored[:, ::2], stored[:, 1::2]

    options = dict(layer.options, gate_up_bias=interleaved(layer.options["gate_up_bias"]))
    assert torch.equal(replace(layer, gate_up=interleaved(layer.gate_up), options=options).run(), expected)
    assert torch.equal(replace(layer, gate_up=misaligned(layer.gate_up), down=misaligned(layer.down)).run(), expected)


@both_decode_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_routing_weights_of_other_types(device, tokens, dtype):
    layer = random_layer(device, tokens)
    check(replace(layer, weights=layer.weights.to(dtype)))


@both_decode_kernels
def test_offsets_past_32_bits(device, tokens):
    layer = random_layer(device, tokens)
    layer.ids[:, 0] = 15

    def spread(weight):  # on the CPU, pages that are never touched cost nothing
        stride = 2**31 // 14 // 8 * 8
        return weight.new_empty(16 * stride).as_strided(weight.shape, (stride, weight.shape[2], 1)).copy_(weight)

    assert torch.equal(replace(layer, gate_up=spread(layer.gate_up), down=spread(layer.down)).run(), layer.run())


@both_decode_kernels
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_traces_as_one_graph(device, tokens):
    layer = random_layer(device, tokens)
    router = layer.down[:, :, 0].contiguous()

    def block(x):
        return ws.moe(x, layer.gate_up, layer.down, *ws.route(ws.linear(x, router), 2)) + 1

    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(layer.x), block(layer.x))


def test_autograd_learns_that_out_was_overwritten(device):
    layer = random_layer(device, 2)
    gain = torch.ones_like(layer.x, requires_grad=True)
    loss = (gain * layer.x).sum()
    layer.run(out=layer.x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    layer.run(out=gain + 1).sum().backward()
    assert not gain.grad.any()
