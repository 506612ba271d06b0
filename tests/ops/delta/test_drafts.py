"""Drafts that are accepted count, and those that are rejected leave no trace."""

import random

import pytest
import torch

from tests.ops.compare import assert_rows_close, normal
from tests.ops.delta.layers import decode_batch, expected, packed_batch, random_layer, spoiled_state
from warpsmith.ops.delta import DeltaHeads, gated_delta_rule

SMALL = DeltaHeads(2, 4, 32, 32)


def in_rounds(x, layer, state, device):
    """The outputs of `x` in slot 1, from rounds of random widths with wrong drafts after the right ones."""
    generator, outputs, position = random.Random(0), [], 0
    while position < len(x):
        width = 8 if position == 0 else generator.choice([1, 2, 4, 8])
        tokens = width if position == 0 else generator.randint(1, width)
        kept = min(generator.choice([tokens, generator.randint(1, tokens)]), len(x) - position)
        rows = normal(2 * width, x.shape[1], dtype=x.dtype, seed=1 + position).to(device)
        rows[width : width + kept] = x[position : position + kept]
        positions = [-1] * width + [position + row if row < tokens else -1 for row in range(width)]
        output = gated_delta_rule(rows, layer, state, decode_batch(positions, [1, 1], device, width))
        assert not output[:width].any()
        assert not output[width + tokens :].any()
        outputs.append(output[width : width + kept])
        position += kept
    return torch.cat(outputs)


def test_the_reference():
    layer, x = random_layer(SMALL), normal(60, SMALL.columns, dtype=torch.float32)
    assert_rows_close(in_rounds(x, layer, spoiled_state(layer, 2, x.dtype), "cpu"), expected(x, layer)[0], 8)


@pytest.mark.parametrize("heads", [SMALL, pytest.param(DeltaHeads(2, 4, 128, 128, tiled=True), marks=pytest.mark.slow)])
def test_rounds_have_the_bits_of_single_steps(device, heads):
    layer, x = random_layer(heads, device), normal(30, heads.columns).to(device)
    state = spoiled_state(layer, 2, x.dtype)
    steps = [gated_delta_rule(x[[at]], layer, state, decode_batch([at], [0], device)) for at in range(len(x))]
    assert torch.equal(in_rounds(x, layer, state, device), torch.cat(steps))


def test_a_prefill_goes_on_from_accepted_drafts(device):
    layer, x = random_layer(SMALL, device), normal(20, SMALL.columns).to(device)
    state = spoiled_state(layer, 1, x.dtype)
    gated_delta_rule(x[[0, 1, 2, 3, 4, 5, 19, 18]], layer, state, decode_batch(range(8), [0], device, 8))
    gated_delta_rule(x[6:9], layer, state, packed_batch([(0, 6, 3)], device))
    gated_delta_rule(x[9:10], layer, state, decode_batch([9], [0], device))
    assert_rows_close(state.ssm_state[0].flatten(1), expected(x[:10], layer)[1].flatten(1), 2, x.dtype)
