import dataclasses

import pytest
import torch

from tests.ops.compare import assert_rows_close, misaligned, normal, row_errors
from tests.ops.delta.layers import decode_batch, expected, packed_batch, random_layer, spoiled_state
from warpsmith.errors import ArgumentError
from warpsmith.ops.delta import DeltaHeads, check_for_kernels, gated_delta_rule

BF16 = torch.bfloat16
SMALL = DeltaHeads(2, 4, 32, 32)
CASES = [
    (SMALL, BF16),
    (DeltaHeads(2, 4, 128, 128, tiled=True), torch.float16),
    pytest.param(DeltaHeads(1, 4, 128, 64, conv_kernel=3), BF16, marks=pytest.mark.slow),
    pytest.param(SMALL, torch.float16, marks=[pytest.mark.portable, pytest.mark.slow]),
]


def assert_as_close_as_transformers(output, tokens, layer, rows=slice(None)):
    """A prefill rounds its queries and keys, which moves some rows far. So does transformers in the same type."""
    exact = expected(tokens, layer)[0][rows]
    ours, theirs = row_errors(output, exact), row_errors(expected(tokens, layer, tokens.dtype)[0][rows], exact)
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= 2 * theirs.max()


def scene(device, heads, dtype, tokens, slots=4):
    layer = random_layer(heads, device)
    return layer, spoiled_state(layer, slots, dtype), normal(tokens, heads.columns, dtype=dtype).to(device)


@pytest.mark.parametrize(("heads", "dtype"), CASES)
def test_decode_steps_match_transformers(device, launches, heads, dtype):
    layer, state, x = scene(device, heads, dtype, 13)
    first, second = x[:7], x[7:]  # the second starts a step late
    steps = [
        gated_delta_rule(x[[step, 0, 6 + step]], layer, state, decode_batch([step, -1, step - 1], [3, 3, 0], device))
        for step in range(7)
    ]
    assert launches == ["delta_step"] * 7
    outputs = torch.stack(steps, 1)
    assert not outputs[1].any()
    for slot, tokens, output in (3, first, outputs[0]), (0, second, outputs[2, 1:]):
        wanted, ssm_state = expected(tokens, layer)
        assert_rows_close(output, wanted)
        assert_rows_close(state.ssm_state[slot].flatten(1), ssm_state.flatten(1))
    assert state.ssm_state[1:3].isnan().all()
    assert state.conv_state[1:3].isnan().all()


@pytest.mark.parametrize(("heads", "dtype"), CASES)
def test_packed_pieces_match_transformers_and_decode_goes_on_from_them(device, launches, heads, dtype):
    layer, state, x = scene(device, heads, dtype, 140)
    tokens, outputs, starts = {2: x[:102], 1: x[102:]}, {2: [], 1: []}, {2: 0, 1: 0}
    for counts in {2: 2, 1: 32}, {1: 0, 2: 1}, {1: 5, 2: 98}:
        runs = [(slot, starts[slot], count) for slot, count in counts.items()]
        inputs = torch.cat([tokens[slot][start : start + count] for slot, start, count in runs])
        output = gated_delta_rule(misaligned(inputs), layer, state, packed_batch(runs, device))
        for slot, part in zip(counts, output.split(list(counts.values())), strict=True):
            outputs[slot].append(part)
            starts[slot] += len(part)
    assert launches == ["delta_chunks", "delta_scan"] * 3
    last = gated_delta_rule(x[[101, 139]], layer, state, decode_batch([101, 37], [2, 1], device))
    for slot, row in zip(tokens, last, strict=True):
        assert_as_close_as_transformers(torch.cat([*outputs[slot], row[None]]), tokens[slot], layer)
        assert_rows_close(state.ssm_state[slot].flatten(1), expected(tokens[slot], layer)[1].flatten(1), 2, dtype)
    assert state.ssm_state[[0, 3]].isnan().all()


def test_snapshots_continue_in_a_chain_whose_spare_rows_repeat_its_last(device):
    layer, state, x = scene(device, SMALL, BF16, 70)
    gated_delta_rule(x[:30], layer, state, packed_batch([(0, 0, 30)], device))
    gated_delta_rule(x[30:], layer, state, packed_batch([(0, 30, 40)], device, snapshots=[(1, 1), (33, 2)]))
    rows = [*range(32, 35), *range(64, 70), 69, 69, 69]
    output = gated_delta_rule(
        x[rows], layer, state, packed_batch([(1, 32, 3), (2, 64, 6), (0, 0, 0)], device, repeats=3)
    )
    assert_as_close_as_transformers(output, x, layer, rows)
    assert torch.equal(output[-3:], output[-4].expand(3, -1))
    assert torch.equal(state.ssm_state[2], state.ssm_state[0])
    window = torch.arange(67, 70) % state.conv_state.shape[1]
    assert torch.equal(state.conv_state[2, window], state.conv_state[0, window])


def test_more_sequences_than_a_warp_has_lanes(device):
    layer, state, x = scene(device, SMALL, BF16, 34, slots=35)
    counts = [34, 0, *[1] * 31, 2, 33]
    runs = [(slot, 0, count) for slot, count in enumerate(counts)]
    rows = [row for count in counts for row in range(count)]
    assert_as_close_as_transformers(gated_delta_rule(x[rows], layer, state, packed_batch(runs, device)), x, layer, rows)


def test_a_repeated_token_that_is_never_forgotten_and_one_of_zeros(device):
    """Equal keys at full strength are the worst case of the triangular system."""
    layer, state, x = scene(device, SMALL, BF16, 1)
    layer, x = dataclasses.replace(layer, decay_rate=layer.decay_rate * 1e-6), x.repeat(100, 1)
    x[:, -8:-4], x[:4] = 8, 0
    output = gated_delta_rule(x, layer, state, packed_batch([(0, 0, 100)], device))
    assert not output[:4].any()
    assert_as_close_as_transformers(output[4:], x, layer, slice(4, None))


@pytest.mark.parametrize("heads", [DeltaHeads(2, 4, 96, 128), DeltaHeads(2, 4, 128, 256), DeltaHeads(2, 2, 32, 32)])
def test_sizes_that_the_kernels_lack_are_refused(heads):
    with pytest.raises(ArgumentError, match="on a GPU each head_dim"):
        check_for_kernels(heads)
