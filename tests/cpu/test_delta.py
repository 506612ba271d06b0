"""Gated DeltaNet against transformers, from slots that start as NaN."""

import pytest
import torch

from tests.ops.compare import assert_rows_close, normal
from tests.ops.delta.layers import decode_batch, expected, packed_batch, random_layer, spoiled_state
from warpsmith.ops.delta import DeltaHeads, gated_delta_rule

CASES = [
    (DeltaHeads(2, 4, 32, 48), torch.float32),
    (DeltaHeads(2, 4, 128, 16, tiled=True), torch.bfloat16),
    (DeltaHeads(1, 2, 16, 16, conv_kernel=3), torch.float16),
]


def scene(heads, dtype, tokens):
    layer, x = random_layer(heads), normal(tokens, heads.columns, dtype=dtype)
    return layer, spoiled_state(layer, 4, dtype), x, expected(x, layer)[0]


def assert_right(output, wanted):
    if output.dtype == torch.float32:
        torch.testing.assert_close(output, wanted, rtol=1e-4, atol=1e-5)
    else:
        assert_rows_close(output, wanted)


@pytest.mark.parametrize(("heads", "dtype"), CASES)
def test_pieces_of_a_prompt_and_their_snapshots_go_on(cpu, heads, dtype):
    layer, state, x, wanted = scene(heads, dtype, 70)
    assert_right(gated_delta_rule(x[:31], layer, state, packed_batch([(0, 0, 31)])), wanted[:31])
    batch = packed_batch([(3, 0, 0), (0, 31, 39)], snapshots=[(0, 1), (32, 2)])
    assert_right(gated_delta_rule(x[31:], layer, state, batch), wanted[31:])
    rows = [*range(64, 70), 32, 33]
    assert_right(gated_delta_rule(x[rows], layer, state, packed_batch([(2, 64, 6), (1, 32, 2)])), wanted[rows])
    assert state.ssm_state[3].isnan().all()


@pytest.mark.parametrize(("heads", "dtype"), CASES)
def test_rejected_drafts_leave_no_trace(cpu, heads, dtype):
    layer, state, x, wanted = scene(heads, dtype, 30)
    position = 0
    for drafts, accepted in (7, 0), (7, 7), (0, 0), (3, 2), (7, 1), (2, 2):
        inputs = torch.cat([x[:8], x[position : position + 8]])
        inputs[9 + accepted :] *= -1
        positions = [-1] * 8 + [position + row if row <= drafts else -1 for row in range(8)]
        output = gated_delta_rule(inputs, layer, state, decode_batch(positions, [2, 1], width=8))
        assert_right(output[8 : 9 + accepted], wanted[position : position + accepted + 1])
        assert not output[:8].any()
        position += accepted + 1
    assert_right(
        gated_delta_rule(x[position:], layer, state, packed_batch([(1, position, 30 - position)])), wanted[position:]
    )
