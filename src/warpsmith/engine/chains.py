"""Prefill a few tokens by replaying a graph.

The next turn of a chat is a few tokens after a long cached prefix, and the host takes longer to launch such a pass
than the GPU to run it. As a chained decode step, with a row for each token, it has fixed shapes and can be captured.
Recurrent layers take the same rows as a packed batch, whose bounds they read on the device.
"""

from functools import partial

import numpy as np
import torch

from warpsmith.engine.graphs import Graphs
from warpsmith.engine.transfer import upload
from warpsmith.model import Cache, Decoder
from warpsmith.ops.attention import Batch
from warpsmith.ops.delta import DeltaState, Slots

SIZES = (4, 8, 16, 24, 32, 48, 64)
_LONGEST = 16384  # one block walks all of a row's context, which in a longer one costs more than the graph saves
_RECURRENT_SEQUENCES = 4  # a recurrent layer launches blocks for this many, whether or not they have tokens


class Chains:
    def __init__(self, decoder: Decoder, cache: Cache, graphs: Graphs, table_width: int) -> None:
        """Captures the graphs, whose trial runs overwrite page 0 and slot 0."""
        self._graphs = graphs
        zeros = partial(torch.zeros, dtype=torch.int32, device=decoder.device)
        self._inputs = zeros(SIZES[-1]), zeros(SIZES[-1]), zeros(SIZES[-1], table_width)
        self._hidden = zeros(SIZES[-1], decoder.spec.hidden, dtype=torch.float32)
        self._slot_tables: tuple[torch.Tensor, ...] = ()
        if any(isinstance(layer, DeltaState) for layer in cache):
            self._slot_tables = zeros(_RECURRENT_SEQUENCES), zeros(_RECURRENT_SEQUENCES + 1), zeros(SIZES[-1])
            self._upload_slots(np.array([0]), np.array([0, 1]), np.array([-1]))
        for size in reversed(SIZES):
            graphs.capture(("chain", size), partial(self._run, decoder, cache, size))
            graphs.captured["chain", size].replay()  # a graph's first launch also uploads it

    def suit(self, positions: np.ndarray, sequences: int) -> bool:
        if self._slot_tables and sequences > _RECURRENT_SEQUENCES:
            return False
        return len(positions) <= SIZES[-1] and int(positions.max()) < _LONGEST

    def forward(
        self, tokens: np.ndarray, positions: np.ndarray, page_table: np.ndarray, slots: tuple[np.ndarray, ...]
    ) -> torch.Tensor:
        """`Decoder.forward`, with a row of `page_table` for each token and the fields of any `Slots`.

        The result lasts until the next call.
        """
        count = len(tokens)
        size = next(size for size in SIZES if size >= count)
        rows = np.minimum(np.arange(size), count - 1)  # copies of the last token read no other expert
        for source, target in zip((tokens, positions, page_table), self._inputs, strict=True):
            upload(torch.from_numpy(source[rows].astype(np.int32, copy=False)), target[:size])
        if slots:
            self._upload_slots(*slots)
        self._graphs.captured["chain", size].replay()
        return self._hidden[:count]

    def _upload_slots(self, own: np.ndarray, starts: np.ndarray, snapshots: np.ndarray) -> None:
        """Padded with sequences that have no tokens."""
        sources = (own, 0), (starts, starts[-1]), (snapshots, -1)
        for (values, padding), target in zip(sources, self._slot_tables, strict=True):
            padded = np.full(len(target), padding, np.int32)
            padded[: len(values)] = values
            upload(torch.from_numpy(padded), target)

    def _run(self, decoder: Decoder, cache: Cache, size: int) -> None:
        tokens, positions, page_table = (tensor[:size] for tensor in self._inputs)
        slots = None
        if self._slot_tables:
            own, starts, snapshots = self._slot_tables
            slots = Slots(own, starts, snapshots[:size])
        self._hidden[:size] = decoder.forward(tokens, Batch(positions, page_table, chained=True, slots=slots), cache)
