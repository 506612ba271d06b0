import dataclasses

import pytest
import torch

from tests.ops.compare import assert_rows_close, normal
from tests.ops.delta.layers import decode_batch, expected, packed_batch, random_layer, spoiled_state
from warpsmith.errors import ArgumentError
from warpsmith.ops.delta import DeltaHeads, gated_delta_rule

HEADS = DeltaHeads(2, 6, 16, 24)


def scene(heads, tokens):
    layer = random_layer(heads)
    return layer, spoiled_state(layer, 4, torch.float32), normal(tokens, heads.columns, dtype=torch.float32)


@pytest.mark.parametrize(
    "heads", [HEADS, DeltaHeads(2, 4, 8, 8, conv_kernel=2, tiled=True), DeltaHeads(1, 1, 5, 3, conv_kernel=1)]
)
@pytest.mark.parametrize("counts", [[150], [1, 1, 2, 70, 3]])
def test_a_sequence_in_any_pieces_matches_transformers(heads, counts):
    layer, state, x = scene(heads, sum(counts) + 5)
    outputs, start = [], 0
    for count in counts:
        outputs.append(gated_delta_rule(x[start : start + count], layer, state, packed_batch([(2, start, count)])))
        start += count
    for position in range(start, len(x)):
        padded = gated_delta_rule(x[[0, position]], layer, state, decode_batch([-1, position], [2, 2]))
        assert not padded[0].any()
        outputs.append(padded[1:])
    output, ssm_state = expected(x, layer)
    assert_rows_close(torch.cat(outputs), output, 8)
    assert_rows_close(state.ssm_state[2].flatten(1), ssm_state.flatten(1))
    assert state.ssm_state[[0, 1, 3]].isnan().all()


def test_a_snapshot_continues_as_its_sequence_would_have():
    layer, state, x = scene(HEADS, 50)
    batch = packed_batch([(0, 0, 3), (3, 0, 0), (1, 0, 40)], snapshots=[(3 + 31, 2)])
    gated_delta_rule(torch.cat([x[-3:], x[:40]]), layer, state, batch)
    rows = [*range(32, 50), 49, 49]
    output = gated_delta_rule(x[rows], layer, state, packed_batch([(2, 32, 18)], repeats=2))
    assert_rows_close(output, expected(x, layer)[0][rows], 8)


def test_bad_arguments_are_named():
    layer, state, x = scene(HEADS, 2)
    batch = decode_batch([0, 0], [0, 1])
    for name, call in {
        "projected": lambda: gated_delta_rule(x[:, 1:], layer, state, batch),
        "conv_state": lambda: gated_delta_rule(x.bfloat16(), layer, state, batch),
        "state_slots": lambda: gated_delta_rule(x, layer, state, decode_batch([0, 0], [0])),
        "has no state_slots": lambda: gated_delta_rule(x, layer, state, dataclasses.replace(batch, state_slots=None)),
        "decay_rate": lambda: dataclasses.replace(layer, decay_rate=layer.decay_rate[1:]),
        "whole groups": lambda: DeltaHeads(2, 3, 8, 8),
    }.items():
        with pytest.raises(ArgumentError, match=name):
            call()
