import pytest
import torch

from tests.judge.cases import assert_status, write_problem
from warpsmith.judge import precision


def test_fp64_overrides_every_type_that_a_reference_names():
    kept = torch.tensor([1 / 3], dtype=torch.bfloat16)

    def run(arguments):
        [x] = arguments
        total = torch.zeros(64)
        total += (x.float() / 3).to(torch.bfloat16)
        total[:32] *= torch.softmax(x[:32], 0, dtype=torch.float32)
        return [total * kept, x.to(torch.float8_e4m3fn).float()]

    x = torch.linspace(-2, 2, 64).half()
    total, quantised = precision.in_fp64(run, [x])
    wanted = x.double() / 3
    wanted[:32] *= x[:32].double().softmax(0)
    assert torch.equal(total, wanted * kept.double())
    assert torch.equal(quantised, x.to(torch.float8_e4m3fn).double())


def test_a_reference_that_reads_a_floats_bits_has_no_fp64_run():
    assert precision.in_fp64(lambda arguments: [arguments[0].view(torch.int32)], [torch.ones(4)]) is None


def test_noise_breaks_ties_and_keeps_masks():
    def run(arguments):
        return [arguments[0].sigmoid().argmax(-1), arguments[1] + 0]

    mask = torch.tensor([-torch.inf, torch.finfo().min] * 50)
    chosen, masked = precision.with_noise(run, [torch.full((100, 8), 50.0), mask])
    assert chosen.any()
    assert torch.equal(masked.isinf(), mask.isinf())


@pytest.mark.gpu
def test_a_stress_draw_cannot_fail_an_assertion_in_the_judges_context(verdict_on, tmp_path):
    source = "def run(x, weight): return weight[(x.abs() * 10).long()]"
    assert_status(verdict_on(source, write_problem(tmp_path, source)), "PASSED")
