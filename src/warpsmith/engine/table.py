"""The device's record of the sequences that are decoding, and the tokens that come back from it.

A row has all that a decode step reads, and the sampler moves it on to the token that it draws. So the host can launch
the next step without knowing this one's tokens, whoever joins or leaves the batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpsmith.engine.prompt_scores import to_logprobs
from warpsmith.engine.sequence import Logprobs, Sequence
from warpsmith.engine.speculate.policy import Round
from warpsmith.engine.steering import Row, steer
from warpsmith.engine.transfer import Download, to_device, upload
from warpsmith.ops.batch import MAX_DRAFTS, ForwardBatch
from warpsmith.ops.draft import Outcome, RoundBuffers, accept
from warpsmith.ops.sample import NO_TOKEN, Drafts, Ranking, Rows, draw, sample, top_logprobs


class PendingStep(NamedTuple):
    """A step that has been launched, and will give each of `sequences` a token, or in a round up to several."""

    sequences: list[Sequence]
    download: Download  # the tokens or a round's outcomes, and a `Ranking` if any sequence wants log-probabilities
    round: Round | None = None

    def result(self) -> Iterator[tuple[Sequence, Outcome, list[Logprobs] | None]]:
        """Waits for the step."""
        (results, *ranking), width = self.download.read(), _width(self.round)
        for row, (sequence, result) in enumerate(zip(self.sequences, results, strict=True)):
            outcome = Outcome.unpack(result) if self.round else Outcome([result])
            if (listed := sequence.top_logprobs) is None:
                yield sequence, outcome, None
            else:
                places = range(row * width, row * width + len(outcome.tokens))
                yield sequence, outcome, [to_logprobs(ranking[0][at], ranking[1][at], listed) for at in places]


class RequestTable:
    """The rows in use come first, and the rest are padding. The tensors never move, so graphs may read them."""

    def __init__(self, size: int, vocabulary: int, page_tables: int, pages: int, device: torch.device) -> None:
        self.sequences: list[Sequence] = []  # by row
        self.rows = Rows.of([], size, vocabulary).to(device)
        self.page_tables = torch.zeros(page_tables, size, pages, dtype=torch.int32, device=device)
        self.state_slots = torch.zeros(size, dtype=torch.int32, device=device)
        self.round_buffers = RoundBuffers.zeros(size, device)
        self._counts = torch.empty(size, vocabulary, dtype=torch.int32, device=device)
        self._ranking = Ranking.empty(size * (1 + MAX_DRAFTS), vocabulary, device)
        self._uploaded_pages: dict[tuple[int, int], list[int]] = {}  # by table and row
        self._uploaded_slots: list[int | None] = []
        self._latest: PendingStep | None = None

    @property
    def wants_logprobs(self) -> bool:
        return any(sequence.top_logprobs is not None for sequence in self.sequences)

    @property
    def is_plain(self) -> bool:
        """Whether sampling gives only tokens and needs nothing of the host, so that a graph can hold it."""
        return not (self.wants_logprobs or any(sequence.is_steered for sequence in self.sequences))

    def clear(self) -> None:
        self.sequences, self._uploaded_pages, self._uploaded_slots = [], {}, []
        self._pad(slice(None))

    def prepare(self, decodes: list[Sequence]) -> None:
        """Gives a row to each of `decodes` and to nobody else. The host must have all tokens of those that had none."""
        if decodes != self.sequences:
            wanted, present = set(decodes), set(self.sequences)
            self._compact(wanted)
            self.append([sequence for sequence in decodes if sequence not in present])
        for row, sequence in enumerate(self.sequences):
            for table, pages in enumerate(sequence.page_tables):
                if pages != self._uploaded_pages.get((table, row)):
                    upload(np.array(pages, np.int32), self.page_tables[table, row, : len(pages)])
                    self._uploaded_pages[table, row] = pages.copy()
        slots = [sequence.slot for sequence in self.sequences]
        if slots != self._uploaded_slots and None not in slots:
            upload(np.array(slots, np.int32), self.state_slots[: len(slots)])
            self._uploaded_slots = slots

    def append(self, sequences: list[Sequence]) -> None:
        """Gives each a row that stands at its last token."""
        if not sequences:
            return
        rows, vocabulary = slice(len(self.sequences), len(self.sequences) + len(sequences)), self._counts.shape[1]
        loaded = Rows.of([(sequence.tokens, sequence.sampling) for sequence in sequences], len(sequences), vocabulary)
        for source, target in zip(loaded, self.rows.view(rows), strict=True):
            upload(source, target)
        self.sequences += sequences

        # An answer is far shorter than a row of counts, so it travels and the device counts.
        drawn = [
            row * vocabulary + np.array(sequence.answer, np.int32)
            for row, sequence in enumerate(sequences)
            if sequence.sampling.counted
        ]
        if drawn:
            places = to_device(np.concatenate(drawn), self._counts.device)
            self._counts[rows].zero_().view(-1).index_add_(0, places, torch.ones_like(places))

    def batch(self, positions: Tensor) -> ForwardBatch:
        """The decode batch of the first rows, at `positions`. With drafts, those are [rows, width]."""
        rows, (pages, *window_pages) = len(positions), self.page_tables
        return ForwardBatch(
            positions.view(-1),
            pages[:rows],
            window_page_table=window_pages[0][:rows] if window_pages else None,
            state_slots=self.state_slots[:rows],
            width=positions.numel() // rows,
        )

    def sample(self, logits: Tensor, logprobs: bool, first_row: int = 0) -> None:
        rows = slice(first_row, first_row + len(logits))
        state = self.rows.view(rows)
        steered, allowed = steer(logits, self._with_tokens_in_flight(self.sequences[rows]))
        sample(steered, state, self._counts[rows], allowed)
        if logprobs:
            top_logprobs(logits, state.tokens, self._ranking.view(rows))

    def draw(self, logits: Tensor, drafts: Drafts, allowed: Tensor | None = None) -> None:
        rows = slice(len(drafts.tokens))
        draw(logits, self.rows.view(rows), self._counts[rows], drafts, allowed)

    def accept(self, logits: Tensor, buffers: RoundBuffers, drafts: Download | None) -> None:
        """`sample` for a round. Unless sampling is plain, `drafts` has its tokens and positions."""
        steered, allowed = steer(logits, self._with_drafts(drafts)) if drafts else (logits, None)
        self.draw(steered, buffers.drafts, allowed)
        if drafts and self.wants_logprobs:
            top_logprobs(logits, buffers.drafts.drawn, self._ranking.view(slice(len(logits))))
        rows = slice(len(buffers.tokens))
        accept(self.rows.view(rows), self._counts[rows], buffers)

    def download(self, round: Round | None = None) -> PendingStep:
        """Starts the tokens that were last drawn on their way to the host."""
        count = len(self.sequences)
        ranking = self._ranking.view(slice(count * _width(round))) if self.wants_logprobs else ()
        results = self.round_buffers.outcomes if round else self.rows.tokens
        self._latest = PendingStep(self.sequences.copy(), Download(results[:count], *ranking), round)
        return self._latest

    def _with_drafts(self, drafts: Download) -> list[Row]:
        """A row for each of a round's. It waits for the drafts only if some sequence is steered."""
        if not any(sequence.is_steered for sequence in self.sequences):
            return []
        rows: list[Row] = []
        for (sequence, unseen), tokens, positions in zip(
            self._with_tokens_in_flight(self.sequences), *drafts.read(), strict=False
        ):
            drafted = [token if position >= 0 else NO_TOKEN for token, position in zip(tokens, positions, strict=True)]
            rows += [(sequence, unseen + drafted[1:stop]) for stop in range(1, len(tokens) + 1)]
        return rows

    def _with_tokens_in_flight(self, sequences: list[Sequence]) -> list[Row]:
        """Waits for the previous step if a mask depends on its token. The device is busy with this step meanwhile."""
        late = {sequence for sequence in sequences if sequence.constraints and sequence.missing < 0}
        results = self._latest.result() if late and self._latest else ()
        unseen = {sequence: outcome.tokens for sequence, outcome, _ in results if sequence in late}
        return [(sequence, unseen.get(sequence, [])) for sequence in sequences]

    def _compact(self, kept: set[Sequence]) -> None:
        """Drops all other rows, and fills their places from the end."""
        used = len(self.sequences)
        rows = [row for row, sequence in enumerate(self.sequences) if sequence in kept]
        if sources := [row for row in rows if row >= len(rows)]:
            targets = sorted(set(range(len(rows))) - set(rows))
            source, target = to_device(np.array([sources, targets]), self._counts.device)
            counted = any(self.sequences[row].sampling.counted for row in sources)
            for tensor in (*self.rows, self._counts) if counted else self.rows:
                tensor[target] = tensor[source]
            for old, new in zip(sources, targets, strict=True):
                self.sequences[new] = self.sequences[old]
        if len(rows) < used:
            del self.sequences[len(rows) :]
            self._pad(slice(len(rows), used))

    def _pad(self, rows: slice) -> None:
        """Padding rows all have one token, so together they read the experts of just one."""
        self.rows.tokens[rows].zero_()
        self.rows.positions[rows].fill_(-1)


def _width(round: Round | None) -> int:
    return 1 + round.shape.depth if round else 1
