"""Prefill a few tokens by replaying a graph.

The next turn of a chat is a few tokens after a long cached prefix, and the host takes longer to launch such a pass
than the GPU to run it. As a chained decode step, with a row for each token, it has fixed shapes and can be captured.
"""

from functools import partial

import numpy as np
import torch

from warpsmith.engine.graphs import Graphs
from warpsmith.engine.transfer import upload
from warpsmith.model import Cache, Decoder
from warpsmith.ops.attention import Batch

SIZES = (4, 8, 16, 24, 32, 48, 64)
_LONGEST = 16384  # one block walks all of a row's context, which in a longer one costs more than the graph saves


class Chains:
    def __init__(self, decoder: Decoder, cache: Cache, graphs: Graphs, table_width: int) -> None:
        """Captures the graphs, whose trial runs overwrite page 0."""
        self._graphs = graphs
        zeros = partial(torch.zeros, dtype=torch.int32, device=decoder.device)
        self._inputs = zeros(SIZES[-1]), zeros(SIZES[-1]), zeros(SIZES[-1], table_width)
        self._hidden = zeros(SIZES[-1], decoder.spec.hidden, dtype=torch.float32)
        for size in reversed(SIZES):
            graphs.capture(("chain", size), partial(self._run, decoder, cache, size))
            graphs.captured["chain", size].replay()  # a graph's first launch also uploads it

    @staticmethod
    def suit(positions: np.ndarray) -> bool:
        return len(positions) <= SIZES[-1] and int(positions.max()) < _LONGEST

    def forward(self, tokens: np.ndarray, positions: np.ndarray, page_table: np.ndarray) -> torch.Tensor:
        """`Decoder.forward`, with a row of `page_table` for each token. The result lasts until the next call."""
        count = len(tokens)
        size = next(size for size in SIZES if size >= count)
        rows = np.minimum(np.arange(size), count - 1)  # copies of the last token read no other expert
        for source, target in zip((tokens, positions, page_table), self._inputs, strict=True):
            upload(torch.from_numpy(source[rows].astype(np.int32, copy=False)), target[:size])
        self._graphs.captured["chain", size].replay()
        return self._hidden[:count]

    def _run(self, decoder: Decoder, cache: Cache, size: int) -> None:
        tokens, positions, page_table = (tensor[:size] for tensor in self._inputs)
        self._hidden[:size] = decoder.forward(tokens, Batch(positions, page_table, chained=True), cache)
