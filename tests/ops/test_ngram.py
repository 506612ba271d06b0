"""The kernels of the n-gram embeddings. However a sequence is cut up, it gets what the reference gives it whole."""

from dataclasses import replace

import pytest
import torch

from tests.ops.compare import assert_rows_close, normal
from tests.ops.delta.layers import integers
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.ngram import Ngrams, NgramShape, NgramState, add_ngrams, hash_ngrams, reference

BF16, F32 = torch.bfloat16, torch.float32
SHAPE, LENGTH = NgramShape(streams=4, hidden=128, ngram_size=3, heads=4, conv_kernel=4, boundary=0), 60
PADDING = None


def random_layer(shape, device):
    width, sizes = shape.streams * shape.hidden, [20_000_003 + 2 * head for head in range(shape.heads)]
    multipliers = [2**63 // 250_000 - 12_345_678 * age for age in range(shape.ngram_size)]
    constants = torch.tensor([*multipliers, *sizes, *(30_000_000 * head for head in range(shape.heads))])
    norms, taps = 1 + normal(3, width, deviation=0.3, dtype=F32), normal(width, shape.conv_kernel, dtype=F32)
    return Ngrams(shape, constants.to(device), *norms.to(device), taps.to(device), 0.1)


def spoiled_state(shape, slots, device):
    inputs = torch.full((slots, shape.ring, shape.streams * shape.hidden), torch.nan, dtype=BF16, device=device)
    return NgramState(torch.full((slots, shape.ring), 77, dtype=torch.int32, device=device), inputs)


class Scene:
    """Two sequences, and a third whose tokens stand in for rejected drafts."""

    def __init__(self, device, shape=SHAPE):
        self.device, self.layer, self.state = device, random_layer(shape, device), spoiled_state(shape, 4, device)
        tokens = torch.randint(250_000, (3, LENGTH), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        tokens[:, [4, 5, 30, 41]] = shape.boundary
        streams = normal(3, LENGTH, shape.streams, shape.hidden, dtype=F32)
        self.inputs = streams, normal(3, LENGTH, (shape.streams + 1) * shape.hidden), tokens
        layer, zero, self.expected = random_layer(shape, "cpu"), integers([0], "cpu"), []
        for each in zip(*self.inputs, strict=True):
            whole = layer, spoiled_state(shape, 1, "cpu"), ForwardBatch.of_spans([Span(0, LENGTH)], zero[None])
            whole = *whole[:2], replace(whole[2], state_slots=zero)
            self.expected.append((reference.hash_ngrams(each[2], *whole), reference.add_ngrams(*each, *whole)))

    def run(self, rows, slots, starts=None, snapshots=None, width=1):
        """Each of `rows` is (sequence, position) or padding."""
        positions = integers([row[1] if row else -1 for row in rows], self.device)
        inputs = [torch.stack([x[row or (2, 0)] for row in rows]).to(self.device) for x in self.inputs]
        slots, starts, snapshots = (values and integers(values, self.device) for values in (slots, starts, snapshots))
        batch = ForwardBatch(positions, slots[:, None], starts, state_slots=slots, snapshots=snapshots, width=width)
        ids = hash_ngrams(inputs[2], self.layer, self.state, batch)
        output = add_ngrams(*inputs, self.layer, self.state, batch)
        assert output.isfinite().all()
        for index, row in enumerate(rows):
            if row is PADDING:
                assert not ids[index].any()
            elif row[0] < 2:
                assert torch.equal(ids[index].cpu(), self.expected[row[0]][0][row[1]])
                assert_rows_close(output[index], self.expected[row[0]][1][row[1]], dtype=BF16)


def rows_of(sequence, start, stop):
    return [(sequence, position) for position in range(start, stop)]


def play(scene):
    scene.run([*rows_of(0, 0, 29), (1, 0), PADDING, PADDING], [0, 1, 3], starts=[0, 29, 30, 30])
    # A decode row rides along with a chunk, whose snapshot has rows of this batch and of the last.
    snapshots = [-1, -1, 2, *[-1] * 22]
    scene.run([(1, 1), PADDING, *rows_of(0, 29, 54)], [1, 0, 0], starts=[0, 25], snapshots=snapshots)
    scene.run([(0, 54), (0, 32), (1, 2)], [0, 2, 1])
    # All seven drafts are rejected, and then only the last two of three.
    scene.run([(0, 33), *rows_of(2, 34, 41), (1, 3), *[PADDING] * 7], [2, 1], width=8)
    scene.run([*rows_of(0, 34, 36), *rows_of(2, 36, 38), *rows_of(1, 4, 8)], [2, 1], width=4)
    scene.run([*rows_of(0, 36, 50), *rows_of(1, 8, 10)], [2, 1], starts=[0, 14, 16])


def test_the_reference_in_chunks_with_snapshots_and_drafts():
    play(Scene(torch.device("cpu")))


@pytest.mark.parametrize(
    "shape",
    [
        SHAPE,
        pytest.param(NgramShape(3, 2056, 4, 3, 1, 9), marks=pytest.mark.slow),
        pytest.param(NgramShape(4, 2560, 3, 16, 4, 248044), marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_in_chunks_with_snapshots_and_drafts(device, launches, shape):
    play(Scene(device, shape))
    assert set(launches) == {"ngram_hash", "ngram_gate", "ngram_conv"}
