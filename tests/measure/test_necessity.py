import pytest
import torch

from warpsmith.measure.necessity import necessary_bytes

N = 64
CHOSEN = torch.arange(N) < 2


def necessary_share(function, draw=lambda: torch.randn(N, N)):
    torch.manual_seed(0)
    x = draw()
    return necessary_bytes(function, [x], [draw()]) / x.nbytes


@pytest.mark.parametrize(
    ("function", "needed"),
    [
        (lambda x: 2 * x, 1),
        (lambda x: x.mul_(2), 1),
        (torch.no_grad()(lambda x: x.softmax(-1)), 1),
        (lambda x: x.detach().bfloat16() @ x.bfloat16(), 1),
        (lambda x: x.tril(), (N + 1) / (2 * N)),
        (lambda x: (x @ torch.eye(N)).diagonal(), 1 / N),
        (lambda x: x.softmax(-1)[:8], 8 / N),
        (lambda x: x.softmax(-1) * CHOSEN[:, None], 2 / N),  # every expert, and then a mask
        (lambda x: x[:8] + 1e-6 * x.view(8, 8, N).sum(0), 8 / N),
        (lambda x: (x[:8], 1000 * x[8:16]), 16 / N),
    ],
)
def test_the_bound_is_below_what_is_needed_and_near_it(function, needed):
    assert 0.5 * needed < necessary_share(function) <= needed


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x - x.detach(),
        lambda x: x.softmax(-1).sum(-1),
        lambda x: (x - x.mean(-1, keepdim=True)).mean(-1),
        lambda x: (x + 100).mean(),  # a constant is within any tolerance
        lambda x: x.argmax(-1),
        lambda x: torch.from_numpy(x.numpy() + 1),
    ],
)
def test_nothing_is_necessary_without_a_shown_effect(function):
    assert necessary_share(function) == 0


def test_what_never_changes_could_be_remembered():
    table = torch.randn(N, N)
    assert necessary_share(torch.sin, lambda: table) == 0
    assert 0 < necessary_share(torch.sin, lambda: torch.randn(N, N).tril()) < 0.51


def test_one_of_several_copies_is_enough():
    assert 0 < necessary_share(torch.sin, lambda: (x := torch.randn(N, N)) + x.T) <= 0.5
    assert 0 < necessary_share(torch.sin, lambda: torch.randn(N).expand(N, N)) <= 1 / N


def test_a_selection_by_value_leaves_room_for_a_draw_that_selects_less():
    assert 0 < necessary_share(lambda x: x[x[:, 0].topk(8).indices]) <= 4 / N


def test_the_inputs_are_left_alone():
    x, y = torch.ones(N), torch.zeros(N)
    assert necessary_bytes(lambda x: x.add_(1), [x], [y]) > 0
    assert (x.sum(), y.sum(), x.requires_grad) == (N, 0, False)
