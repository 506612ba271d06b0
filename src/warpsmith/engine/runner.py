"""Runs scheduled steps on the device, as CUDA graphs wherever the host would otherwise be the slower side."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.engine.cache import Copy
from warpsmith.engine.config import EngineConfig, round_up
from warpsmith.engine.graphs import Graphs
from warpsmith.engine.inputs import PassShape
from warpsmith.engine.scheduler import Step
from warpsmith.engine.sequence import Chunk, Sequence
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.engine.speculate.policy import Shape
from warpsmith.engine.speculate.rounds import Rounds
from warpsmith.engine.swapper import ExpertSwapper
from warpsmith.engine.table import PendingStep, RequestTable
from warpsmith.engine.transfer import to_device, upload
from warpsmith.model import CacheKind, CacheSize, Decoder
from warpsmith.ops.batch import ForwardBatch, Span, pages_for
from warpsmith.ops.sample import Sampling

# Some layers, in a graph, read the whole context for each new token. Past so many pairs, a graph is slower.
_MAX_TOKEN_PAIRS = 1 << 20


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        context: int,
        size: CacheSize,
        config: EngineConfig,
        drafter: Drafter | None,
        round_shapes: Callable[[int], list[Shape]],
    ) -> None:
        self.decoder, self.config, self.device = decoder, config, decoder.device
        self.drafter, self._round_shapes = drafter, round_shapes
        self.cache = decoder.new_cache(size)
        self.graphs = Graphs(self.device)
        self.swapper = ExpertSwapper(decoder.pools) if decoder.pools else None
        self._context, self._size = context, size
        self._table_shape = 2 if size.window_pages else 1, pages_for(context)
        self.table = RequestTable(config.max_sequences, decoder.spec.vocabulary, *self._table_shape, self.device)
        self.rounds = Rounds(decoder, self.cache, drafter, self.table, self.graphs)
        largest = max((shape.size for shape in self._graph_shapes()), default=0)
        self._graph_inputs = torch.zeros(largest, dtype=torch.int32, device=self.device)
        gpu = jit.gpu_for(self.device)
        self._needs_spans = gpu is not None and any(each and each.needs_spans(gpu) for each in (decoder, drafter))
        self._tensors = self._group_cache_tensors()
        if self.device.type == "cuda":
            for _ in range(2):  # so that the first answer waits for no compiler
                self.decode(1)
                for shape in round_shapes(1):
                    self.rounds.replay(shape, 1)

    def run(self, step: Step) -> PendingStep:
        """Launches `step`. Nothing here waits for the device, but an n-gram table that is read from its file."""
        table, decodes = self.table, len(step.decodes)
        for copy in step.copies:
            self._copy(copy)
        table.prepare(step.decodes)
        riders = decodes if step.prefills and self.config.mixed else 0
        if step.round:
            self.rounds.run(step.round, self.config.decode_rows(decodes))
        elif decodes and not riders:
            self.decode(decodes, table.is_plain)
        if step.prefills:
            hidden = self._prefill(step.prefills, riders)
            ended = [sequence for sequence, span in step.prefills if span.stop == len(sequence.tokens)]
            table.append(ended)
            if sampled := riders + len(ended):
                table.sample(self.decoder.logits(hidden[:sampled]), table.wants_logprobs, first_row=decodes - riders)
        pending = table.download(step.round)
        for sequence, span in step.prefills[-1:]:  # only the last can have been cut short
            if rest := len(sequence.tokens) - span.stop:
                self.decoder.expect(sequence.tokens, Span(span.stop, min(rest, span.length)))
        if decodes and self.swapper is not None:
            self.swapper.after_step()
        return pending

    def decode(self, rows: int, plain: bool = True) -> None:
        """Moves the first `rows` of the table on by a token. Unless sampling is `plain`, the graph stops before it."""
        rows = self.config.decode_rows(rows)
        hidden = self.graphs.run((rows, plain), partial(self._decode_pass, rows, plain))
        if hidden is not None:
            self.table.sample(self.decoder.logits(hidden), self.table.wants_logprobs)

    def logits(self, chunk: Chunk) -> Iterator[Tensor]:
        """The logits after each token of `chunk`, in as many rows at a time as a decode step may have."""
        shape = PassShape(0, chunk[1].length, 1, *self._table_shape)
        hidden, _ = self._forward(shape, to_device(shape.pack([chunk], 0), self.device), (chunk[1],))
        return map(self.decoder.logits, torch.split(hidden, self.config.max_sequences))

    def warm_up(self) -> None:
        """Compiles every kernel and captures every graph that a request could need. It spoils the cache."""
        if jit.gpu_for(self.device) is None:
            return
        config, runs = self.config, range(2 if self.device.type == "cuda" else 1)
        self.table.clear()
        for shape in self._graph_shapes():  # the largest first, so that the others fit in its scratch
            for _ in runs:
                self._replay_prefill(shape, [], 0)
        for rows in reversed(config.decode_buckets):
            for plain in True, False:
                for _ in runs:
                    self.decode(rows, plain)
                    for round_shape in self._round_shapes(rows):
                        self.rounds.replay(round_shape, config.decode_rows(rows), plain)

        # Eager passes come last, since a capture empties PyTorch's cache of the memory that they will need again.
        # Ops choose their kernels by ranges of token counts, and each range has a bucket or a power of two in it.
        powers = (1 << bits for bits in range(config.token_budget.bit_length()))
        counts = {min(count, config.token_budget) for count in (config.token_budget, *powers, *config.decode_buckets)}
        for count in sorted(counts):
            chunks = self._dummy_chunks(count)
            hidden = self._eager_prefill(chunks, 0)
            self.table.append([sequence for sequence, _ in chunks])
            self.table.sample(self.decoder.logits(hidden), logprobs=True)
            self.table.clear()
        for kind in self._tensors:
            self._copy(Copy(kind, 0, self._size.count(kind) - 1))

    # ---- Forward passes

    def _decode_pass(self, rows: int, plain: bool) -> Tensor | None:
        table = self.table
        hidden = self._run_model(table.rows.tokens[:rows], table.batch(table.rows.positions[:rows]))
        if not plain:
            return hidden
        table.sample(self.decoder.logits(hidden), logprobs=False)
        return None

    def _prefill(self, chunks: list[Chunk], decodes: int) -> Tensor:
        """The hidden states to sample from: those of the `decodes`, then of each chunk that ends its sequence."""
        config, decode_rows = self.config, self._mixed_rows(decodes)
        rows = round_up(decode_rows + sum(span.length for _, span in chunks), config.prefill_buckets)
        too_long = self._needs_spans and rows * max(span.stop for _, span in chunks) > _MAX_TOKEN_PAIRS
        scoring = any(sequence.is_scoring_prompt for sequence, _ in chunks)
        if rows not in config.prefill_buckets or len(chunks) > config.bucket_prompts or too_long or scoring:
            return self._eager_prefill(chunks, decodes)
        shape = PassShape(decode_rows, rows - decode_rows, config.bucket_prompts, *self._table_shape)
        return self._replay_prefill(shape, chunks, decodes)

    def _replay_prefill(self, shape: PassShape, chunks: list[Chunk], decodes: int) -> Tensor:
        buffer = upload(shape.pack(chunks, decodes), self._graph_inputs[: shape.size])
        return self.graphs.run(shape, lambda: _select(*self._forward(shape, buffer, None)))

    def _eager_prefill(self, chunks: list[Chunk], decodes: int) -> Tensor:
        spans = tuple(span for _, span in chunks)
        shape = PassShape(self._mixed_rows(decodes), sum(span.length for span in spans), len(spans), *self._table_shape)
        hidden, sampled_rows = self._forward(shape, to_device(shape.pack(chunks, decodes), self.device), spans)
        row = shape.decode_rows
        for sequence, span in chunks:
            if sequence.prompt_scores:
                sequence.prompt_scores.add(span.start, hidden[row : row + span.length], self.decoder.logits)
            row += span.length
        return _select(hidden, sampled_rows)

    def _forward(self, shape: PassShape, buffer: Tensor, spans: tuple[Span, ...] | None) -> tuple[Tensor, Tensor]:
        """The hidden states of the table's first rows and the buffer's prefill rows, and which of them to sample."""
        tokens, positions, snapshots, cu_seqlens_q, slots, page_tables, sampled_rows = shape.unpack(buffer)
        if rows := shape.decode_rows:
            table = self.table
            tokens = torch.cat([table.rows.tokens[:rows], tokens])
            positions = torch.cat([table.rows.positions[:rows], positions])
            slots = torch.cat([table.state_slots[:rows], slots])
            page_tables = torch.cat([table.page_tables[:, :rows], page_tables], 1)
        window_page_table = page_tables[1] if self._size.window_pages else None
        batch = ForwardBatch(positions, page_tables[0], cu_seqlens_q, spans, window_page_table, slots, snapshots)
        return self._run_model(tokens, batch), sampled_rows

    def _run_model(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        hidden = self.decoder.forward(tokens, batch, self.cache)
        if self.drafter is not None:
            self.drafter.follow(tokens, hidden, batch)
        return hidden

    def _mixed_rows(self, decodes: int) -> int:
        return min(self.config.mixed_rows(decodes), self.config.max_sequences)

    def _graph_shapes(self) -> list[PassShape]:
        config = self.config
        decode_rows = sorted({self._mixed_rows(count) for count in range(config.max_sequences + 1)})
        return [
            PassShape(decodes, rows - decodes, config.bucket_prompts, *self._table_shape)
            for rows in reversed(config.prefill_buckets)
            for decodes in decode_rows
            if decodes < rows
        ]

    def _dummy_chunks(self, count: int) -> list[Chunk]:
        """`count` tokens, in prompts that use every option and lie wholly on page 0 and in slot 0."""
        chunks, sampling = [], Sampling(presence_penalty=1)
        for start in range(0, count, self._context)[: self.config.max_sequences]:
            length = min(self._context, count - start)
            tokens = [(start + index) % self.decoder.spec.vocabulary for index in range(length)]
            chunks.append((Sequence(tokens, length - 1, length, frozenset(), sampling), Span(0, length)))
        return chunks

    # ---- Copies within the cache

    def _group_cache_tensors(self) -> dict[CacheKind, dict[torch.dtype, list[Tensor]]]:
        """By the pool that their pages or slots come from, and by type, since one launch copies only one type."""
        groups: dict[CacheKind, dict[torch.dtype, list[Tensor]]] = {}
        specs, cache = self.decoder.cache_specs, self.cache
        if self.drafter is not None:
            specs, cache = specs + self.drafter.cache_specs, cache + self.drafter.cache
        for spec, tensors in zip(specs, cache, strict=True):
            kind = CacheKind.PAGED if spec.kind is CacheKind.WINDOWED and not self._size.window_pages else spec.kind
            for tensor in tensors:
                groups.setdefault(kind, {}).setdefault(tensor.dtype, []).append(tensor)
        return groups

    def _copy(self, copy: Copy) -> None:
        for tensors in self._tensors.get(copy.kind, {}).values():
            torch._foreach_copy_([x[copy.target] for x in tensors], [x[copy.source] for x in tensors])


def _select(hidden: Tensor, rows: Tensor) -> Tensor:
    return hidden.index_select(0, rows)
