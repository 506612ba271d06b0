import torch

from tests.ops.compare import assert_rows_close, exact_norm, normal
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.mtp import InputNorms, mtp_inputs
from warpsmith.ops.norm import Norm

WIDTH = 72


def test_each_token_gets_the_state_before_it_across_passes_and_pages(device):
    embedded, hidden = (normal(40, WIDTH, dtype=torch.float32, seed=seed) for seed in (0, 1))
    norms = [Norm(1 + normal(WIDTH, deviation=0.3, dtype=torch.float32, seed=seed), 0.25) for seed in (2, 3, 4)]
    previous = torch.cat([torch.zeros(1, WIDTH), hidden[:-1]])
    expected = torch.cat([exact_norm(embedded, norms[0]), exact_norm(exact_norm(previous, norms[1]), norms[2])], 1)

    table, carry = (
        torch.tensor([[2, 0]], dtype=torch.int32, device=device),
        torch.full((3, WIDTH), torch.nan).to(device),
    )
    on_device = InputNorms(*(Norm(norm.weight.to(device), norm.epsilon) for norm in norms))
    rounds = [ForwardBatch(table.new_tensor(rows), table, width=4) for rows in ([30, 31, 32, -1], [33, -1, -1, -1])]
    for batch in ForwardBatch.of_spans([Span(0, 30)], table), *rounds, ForwardBatch.of_spans([Span(34, 6)], table):
        rows = batch.positions.cpu()
        inputs = embedded[rows].to(device), hidden[rows].to(device)
        output = mtp_inputs(*inputs, carry, on_device, batch, torch.bfloat16).cpu()
        assert_rows_close(output[rows >= 0], expected[rows[rows >= 0]])
    assert torch.equal(carry[[2, 0]].cpu(), hidden[[31, 39]])
