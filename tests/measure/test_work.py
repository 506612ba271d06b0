import pytest
import torch
from torch.nn import functional

from warpsmith.measure import Unit, count_work

N = 32
ROW = 4 * N
IDS = torch.tensor([3, 5, 3])
LOWER = torch.ones(N, N, dtype=torch.bool).tril()
TRIANGLE = N * (N + 1) // 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * x + x.T, N * ROW),
        (lambda x: x, N * ROW),
        (lambda x: torch.zeros_like(x), 0),
        (lambda x: x[:4] + x[2:6], 6 * ROW),
        (lambda x: x.diagonal().exp(), ROW),
        (lambda x: x[0].expand(N, N).sum(), ROW),
        (lambda x: x[IDS], 2 * ROW),
        (lambda x: x[:, IDS], 2 * ROW),
        (lambda x: x[IDS, IDS], 2 * 4),
        (lambda x: x.take(IDS), 2 * 4),
        (lambda x: x.index_select(1, IDS.int()), 2 * ROW),
        (lambda x: x[None].expand(4, N, N).gather(1, IDS.view(1, 3, 1).expand(4, 3, N)), 2 * ROW),
        (lambda x: functional.embedding(IDS, x), 2 * ROW),
        (lambda x: functional.embedding_bag(IDS[None], x), 2 * ROW),
        (lambda x: (x.double() * 2).T[IDS], 2 * ROW),
        (lambda x: (x * x[:, :1])[IDS], 2 * ROW),
        (lambda x: x.view(torch.uint8) + 1, N * ROW),
    ],
)
def test_only_what_is_selected_is_read(function, expected):
    work = count_work(lambda x, unused, scalar: function(x), [torch.randn(N, N), torch.randn(N), 0.5])
    assert (work.read_bytes, work.uncounted) == (expected, ())


def attend(hide):
    return lambda q, k, v: hide(q.float() @ k.float().mT * 0.25).softmax(-1) @ v.float()


@pytest.mark.parametrize(
    ("function", "scores"),
    [
        (attend(lambda scores: scores), N * N),
        (attend(lambda scores: scores + torch.randn(N, N)), N * N),
        (attend(lambda scores: scores.masked_fill(torch.rand(N, N) < 0.5, -1e9)), N * N),
        (attend(lambda scores: scores.masked_fill(~LOWER, -torch.inf)), TRIANGLE),
        (attend(lambda scores: scores.masked_fill_(~LOWER, -1e9)), TRIANGLE),
        (attend(lambda scores: torch.where(LOWER, scores, -torch.inf)), TRIANGLE),
        (attend(lambda scores: scores + LOWER.float().log().repeat(1, 2, 1, 1)), TRIANGLE),
        (attend(lambda scores: scores.masked_fill(~LOWER.triu(-1), -torch.inf)), 2 * N - 1),
        (lambda q, k, v: (q @ k.mT).tril() @ v, TRIANGLE),
        (lambda q, k, v: (q @ k.mT * LOWER) @ v, TRIANGLE),
        (functional.scaled_dot_product_attention, N * N),
        (lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True), TRIANGLE),
        (lambda *qkv: functional.scaled_dot_product_attention(*qkv, attn_mask=LOWER), TRIANGLE),
        (lambda *qkv: functional.scaled_dot_product_attention(*(x[0] for x in qkv), is_causal=True), TRIANGLE),
    ],
)
def test_a_causal_product_does_half_the_work_in_the_inputs_type(function, scores):
    work = count_work(function, list(torch.randn(3, 1, 2, N, 16).bfloat16()))
    assert work.operations[Unit.MATRIX_BF16] == 2 * scores * 4 * 16
    assert Unit.MATRIX_FP32 not in work.operations


@pytest.mark.parametrize(
    ("left", "right", "unit"),
    [
        (torch.float32, torch.bfloat16, Unit.MATRIX_FP32),
        (torch.float16, torch.int8, Unit.MATRIX_FP16),
        (torch.int8, torch.int8, Unit.MATRIX_INT8),
        (torch.float8_e4m3fn, torch.float8_e5m2, Unit.MATRIX_FP8),
    ],
)
def test_a_product_is_in_the_type_of_its_wider_source(left, right, unit):
    inputs = [torch.ones(4, 8).to(left), torch.ones(8, 2).to(right), torch.ones(2)]
    work = count_work(lambda a, b, scale: a.float() @ (b.float() * scale), inputs)
    assert work.operations == {unit: 2 * 4 * 8 * 2, Unit.VECTOR: 8 * 2}


@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [
        (torch.nn.Linear(8, 5), 2 * 4 * 8 * 5),
        (torch.inference_mode()(torch.nn.Linear(8, 5).forward), 2 * 4 * 8 * 5),
        (torch.nn.Conv1d(4, 6, 3, groups=2), 2 * 6 * 6 * 2 * 3),
        (torch.nn.ConvTranspose1d(4, 6, 3, stride=2), 2 * 4 * 8 * 6 * 3),
        (torch.nn.LSTM(8, 5), 2 * 4 * 4 * 5 * (8 + 5)),
        (torch.nn.GRU(8, 5), 2 * 4 * 3 * 5 * (8 + 5)),
    ],
)
def test_layers_are_products(layer, multiply_adds):
    assert count_work(layer, [torch.randn(2, 4, 8)]).operations[Unit.MATRIX_FP32] == 2 * multiply_adds


def test_an_operator_with_no_rule_is_named_and_its_bytes_still_count():
    work = count_work(torch.fft.rfft, [torch.randn(N)])
    assert (work.read_bytes, work.uncounted) == (ROW, ("aten::_fft_r2c",))


def test_a_function_that_fails_has_no_work():
    work = count_work(lambda x: x @ x, [torch.randn(2, 3)])
    assert not work.amounts
    assert "RuntimeError" in work.uncounted[0]


def test_the_inputs_are_left_alone():
    x = torch.ones(N)
    assert count_work(lambda x: x.add_(1), [x]).read_bytes == ROW
    assert x.sum() == N
