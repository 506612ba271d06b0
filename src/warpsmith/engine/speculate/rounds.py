"""A round on the device: draft, verify all drafts in one pass of the model, and accept those that it would have drawn.

Rejecting takes no work. The table's position moves on only by what was accepted, and every cache goes by position.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from warpsmith.engine.graphs import Graphs
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.engine.speculate.policy import Round, Shape
from warpsmith.engine.table import RequestTable
from warpsmith.engine.transfer import Download, upload
from warpsmith.model import Cache, Decoder
from warpsmith.ops.draft import RoundBuffers, propose
from warpsmith.ops.sample import Drafts


@dataclass(frozen=True)
class Rounds:
    decoder: Decoder
    cache: Cache
    drafter: Drafter | None
    table: RequestTable
    graphs: Graphs

    def run(self, round: Round, rows: int) -> None:
        """Launches `round` for the table's sequences, padded to `rows`."""
        plans = np.array([round.plans[sequence].packed() for sequence in self.table.sequences], np.int32)
        upload(plans, self.table.round_buffers.plans[: len(plans)])
        self.replay(round.shape, rows, self.table.is_plain)

    def replay(self, shape: Shape, rows: int, plain: bool = True) -> None:
        """It is one graph if sampling is `plain`. If not, the host reads the drafts while they are being verified."""
        buffers = self.table.round_buffers.view(rows, 1 + shape.depth, shape.model_steps)
        if plain:
            self.graphs.run((shape, rows), partial(self._round, buffers))
            return
        self.graphs.run((shape, rows, "draft"), partial(self._draft, buffers))
        drafts = Download(buffers.tokens, buffers.positions)
        hidden = self.graphs.run((shape.depth, rows, "verify"), partial(self._verify, buffers))
        self.table.accept(self.decoder.logits(hidden), buffers, drafts)
        if self.drafter is not None:  # the verifying graph is captured no later than this one, so `hidden` never moves
            self.graphs.run((shape.depth, rows, "follow"), partial(self._follow, buffers, hidden))

    def _round(self, buffers: RoundBuffers) -> None:
        self._draft(buffers)
        hidden = self._verify(buffers)
        self.table.accept(self.decoder.logits(hidden), buffers, None)
        self._follow(buffers, hidden)

    def _draft(self, buffers: RoundBuffers) -> None:
        """The drafter draws with the request's own noise, so it picks the model's token wherever their logits agree."""
        table, tokens = self.table, buffers.tokens
        propose(table.rows.view(slice(len(tokens))), buffers)
        if self.drafter is None:
            return
        batches = [table.batch(positions) for positions in buffers.model_positions]
        for step, logits in enumerate(self.drafter.draft(tokens, batches)):
            table.draw(logits, Drafts(tokens[:, step, None], batches[step].positions[:, None], tokens[:, step + 1]))

    def _verify(self, buffers: RoundBuffers) -> Tensor:
        return self.decoder.forward(buffers.tokens.view(-1), self.table.batch(buffers.positions), self.cache)

    def _follow(self, buffers: RoundBuffers, hidden: Tensor) -> None:
        if self.drafter is not None:
            self.drafter.follow(buffers.tokens.view(-1), hidden, self.table.batch(buffers.positions))
