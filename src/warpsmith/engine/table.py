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
from warpsmith.engine.steering import Row, steer
from warpsmith.engine.transfer import Download, to_device, upload
from warpsmith.ops.sample import Ranking, Rows, sample, top_logprobs


class PendingStep(NamedTuple):
    """A step that has been launched, and will give each of `sequences` a token."""

    sequences: list[Sequence]
    download: Download  # the tokens, and a `Ranking` if any sequence wants log-probabilities

    def result(self) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Waits for the step."""
        tokens, *ranking = self.download.read()
        for row, sequence in enumerate(self.sequences):
            if sequence.top_logprobs is None:
                yield sequence, tokens[row], None
            else:
                yield sequence, tokens[row], to_logprobs(ranking[0][row], ranking[1][row], sequence.top_logprobs)


class RequestTable:
    """The rows in use come first, and the rest are padding. The tensors never move, so graphs may read them."""

    def __init__(self, size: int, vocabulary: int, page_tables: int, pages: int, device: torch.device) -> None:
        self.sequences: list[Sequence] = []  # by row
        self.rows = Rows.of([], size, vocabulary).to(device)
        self.page_tables = torch.zeros(page_tables, size, pages, dtype=torch.int32, device=device)
        self.state_slots = torch.zeros(size, dtype=torch.int32, device=device)
        self._counts = torch.empty(size, vocabulary, dtype=torch.int32, device=device)
        self._ranking = Ranking.empty(size, vocabulary, device)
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

    def sample(self, logits: Tensor, logprobs: bool, first_row: int = 0) -> None:
        rows = slice(first_row, first_row + len(logits))
        state = self.rows.view(rows)
        steered, allowed = steer(logits, self._with_tokens_in_flight(self.sequences[rows]))
        sample(steered, state, self._counts[rows], allowed)
        if logprobs:
            top_logprobs(logits, state.tokens, self._ranking.view(rows))

    def download(self) -> PendingStep:
        """Starts the tokens that were last drawn on their way to the host."""
        rows = slice(len(self.sequences))
        ranking = self._ranking.view(rows) if self.wants_logprobs else ()
        self._latest = PendingStep(self.sequences.copy(), Download(self.rows.tokens[rows], *ranking))
        return self._latest

    def _with_tokens_in_flight(self, sequences: list[Sequence]) -> list[Row]:
        """Waits for the previous step if a mask depends on its token. The device is busy with this step meanwhile."""
        late = {sequence for sequence in sequences if sequence.constraints and sequence.missing < 0}
        results = self._latest.result() if late and self._latest else ()
        unseen = {sequence: [token] for sequence, token, _ in results if sequence in late}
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
