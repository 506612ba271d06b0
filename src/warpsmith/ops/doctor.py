"""What `warpsmith doctor --check` runs: a small call of every kernel, each of which sets off its self-check."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import DeviceError
from warpsmith.formats import Weight
from warpsmith.formats.samples import random_weight
from warpsmith.jit import selfcheck
from warpsmith.jit.devices import standing_in
from warpsmith.jit.health import Finding
from warpsmith.offload import trial as offload_trial
from warpsmith.ops.attention import Heads, LatentAttention, Rope, SelfAttention, attend, attend_latent
from warpsmith.ops.attention.sparse import Indexer, IndexShape, SparseCache, attend_sparse
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.delta import DeltaHeads, DeltaState, GatedDelta, gated_delta_rule
from warpsmith.ops.draft import RoundBuffers, propose
from warpsmith.ops.embed import embed
from warpsmith.ops.hyper import HyperConnection, Streams, mix_streams
from warpsmith.ops.linear import linear
from warpsmith.ops.moe import Experts, MoeLayer, feed_forward, moe
from warpsmith.ops.mtp import InputNorms, mtp_inputs
from warpsmith.ops.ngram import Ngrams, NgramShape, NgramState, hash_ngrams
from warpsmith.ops.ngram.slabs import Slabs
from warpsmith.ops.norm import Norm, add_normed
from warpsmith.ops.route import Routing, route
from warpsmith.ops.sample import Ranking, Rows, Sampling, sample, top_logprobs
from warpsmith.version import VERSION

DTYPE = torch.bfloat16
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, VOCABULARY = 512, 256, 8, 2, 4000
TOKENS = 1, 2, 12, 160  # for the GEMV, IMMA, the skinny GEMM and the GEMM
FORMATS = "BF16", "Q4_K"


def examine(gpu: jit.Gpu | None, device: torch.device) -> Iterator[Finding]:
    """Checks every kernel afresh, whether or not the GPU is verified, and lists what failed in earlier runs."""
    if gpu is None:
        yield Finding("Check", "note", "there is no GPU, and only a GPU's kernels are checked")
        return
    state = "verified" if gpu.verified else "not verified, so each kernel is checked before its first use"
    yield Finding("Check", "ok", f"Warpsmith {VERSION}; {gpu.name} with {gpu.compiler} is {state}")
    unchecked = copy.copy(gpu)  # for which no op has a verdict yet
    unchecked.verified = False
    for subject, call in _Calls(device).all():
        failure = None
        # On a GPU, a backward pass would otherwise run in another thread, which nothing records.
        same_thread = torch.autograd.set_multithreading_enabled(False)
        with same_thread, standing_in(unchecked, device), selfcheck.recording() as verdicts:
            try:
                call()
            except (DeviceError, RuntimeError) as error:  # PyTorch reports a GPU's failures as the latter
                failure = error
        if failed := [verdict for verdict in verdicts if not verdict.passed]:
            yield from (Finding("Check", "fault", f"{subject}: {verdict}, for {verdict.case}") for verdict in failed)
        if failure:
            yield Finding("Check", "fault", f"{subject}: {failure}")
        elif failed:
            yield Finding("Check", "note", f"{subject}: a slower kernel passed, and takes over")
        else:
            kernels = ", ".join(dict.fromkeys(verdict.kernel for verdict in verdicts)) or "no kernel here"
            worst = max((verdict.error for verdict in verdicts), default=0.0)
            yield Finding("Check", "ok", f"{subject}: {kernels}; the largest error is {worst:.0%} of its bound")
    for verdict in selfcheck.remembered_failures(gpu):
        yield Finding("Check", "fault", f"in an earlier run: {verdict}, for {verdict.case}")


class _Calls:
    """A trial makes up its own activations, so those here are only ones."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def all(self) -> Iterator[tuple[str, Callable[[], object]]]:
        yield "formats", self.formats
        yield "embedding and norms", self.embedding_and_norms
        yield "routing", self.routing
        for format in FORMATS:
            yield f"linear, {format}", partial(self.linear, format)
            yield f"MoE, {format}", partial(self.moe, format)
        yield "MoE backward", self.moe_backward
        yield "attention", partial(self.attention, DTYPE)
        yield "attention, FP8 cache", partial(self.attention, torch.float8_e4m3fn)
        yield "MLA", self.latent_attention
        yield "DeltaNet", self.delta_net
        yield "sparse attention", self.sparse_attention
        yield "hyper-connections", self.hyper_connections
        yield "n-grams", self.ngrams
        yield "sampling", self.sampling
        yield "speculation", self.speculation
        yield "offloading", self.offloading

    def formats(self) -> None:
        for format in formats.QUANT_FORMATS:
            formats.plain(self._weight(format, 128, HIDDEN), torch.float32)

    def embedding_and_norms(self) -> None:
        x = embed(self._weight("Q4_K", VOCABULARY, HIDDEN), self._ones(2, dtype=torch.int32))
        add_normed(x, x, self._norm(HIDDEN))

    def routing(self) -> None:
        logits = self._ones(2, 64, dtype=torch.float32).requires_grad_()
        bias = self._ones(64, dtype=torch.float32)
        route(logits, 4, scoring="sigmoid", selection_bias=bias, groups=4, top_groups=2)[1].sum().backward()  # type: ignore[no-untyped-call]

    def linear(self, format: str) -> None:
        weight = self._weight(format, 2 * HIDDEN, HIDDEN)
        for tokens in TOKENS:
            linear(self._ones(tokens, HIDDEN), weight)

    def moe(self, format: str) -> None:
        layer = MoeLayer(self._experts(format), self._weight("BF16", EXPERTS, HIDDEN), Routing(TOP_K))
        for tokens in TOKENS:
            feed_forward(self._ones(tokens, HIDDEN, dtype=torch.float32), layer, norm=self._norm(HIDDEN), dtype=DTYPE)

    def moe_backward(self) -> None:
        x, (gate, up, down) = self._ones(TOKENS[-1], HIDDEN).requires_grad_(), self._experts("BF16")[:3]
        assert isinstance(down, Tensor)
        ids = torch.arange(TOP_K, device=self.device).repeat(len(x), 1)
        moe(x, (gate, up), down.requires_grad_(), ids, self._ones(*ids.shape)).sum().backward()  # type: ignore[no-untyped-call]

    def attention(self, kv_dtype: torch.dtype) -> None:
        heads = Heads(8, 2, 128)
        layer = SelfAttention(heads, 0.1, self._rope(128), self._norm(128), self._norm(128))
        keys, values = (self._ones(1, heads.key_value, PAGE_TOKENS, 128).to(kv_dtype) for _ in range(2))
        for batch in self._batches():
            attend(self._ones(len(batch.positions), heads.total * 128), layer, keys, values, batch)

    def latent_attention(self) -> None:
        layer = LatentAttention(0.1, self._rope(64), self._norm(512), self._ones(4, 512, 128), self._ones(4, 128, 512))
        for batch in self._batches():
            query, latent = (self._ones(len(batch.positions), width) for width in (4 * 192, 576))
            attend_latent(query, latent, layer, self._ones(1, PAGE_TOKENS, 576), batch)

    def delta_net(self) -> None:
        heads, floats = DeltaHeads(2, 4, 128, 128), partial(self._ones, dtype=torch.float32)
        layer = GatedDelta(heads, floats(heads.channels, heads.conv_kernel), -floats(4), floats(4), self._norm(128))
        for batch in self._batches():
            state = DeltaState(*(self._ones(1, *shape, dtype=kind) for shape, kind in heads.slot_layout(DTYPE)))
            gated_delta_rule(self._ones(len(batch.positions), heads.columns), layer, state, batch)

    def sparse_attention(self) -> None:
        heads, shape = Heads(8, 2, 128, gated=True), IndexShape(4, 128, 4, 32)
        layer = SelfAttention(heads, 0.1, self._rope(64), self._norm(128), self._norm(128))
        pages = *[(heads.key_value, PAGE_TOKENS, 128)] * 2, *shape.page_shapes
        cache, indexer = SparseCache(*(self._ones(1, *page) for page in pages)), Indexer(shape, *[self._norm(128)] * 2)
        for batch in self._batches():
            attend_sparse(
                self._ones(len(batch.positions), heads.total * 128 + shape.columns), layer, indexer, cache, batch
            )

    def hyper_connections(self) -> None:
        down, up = self._weight("Q4_K", 256, 4 * HIDDEN), self._weight("Q4_K", 4 * HIDDEN, 256)
        layer = HyperConnection(4, self._norm(4 * HIDDEN), down, up, self._ones(4, 4 * HIDDEN) / HIDDEN)
        for tokens in TOKENS:
            mix_streams(Streams(self._ones(tokens, 4, HIDDEN, dtype=torch.float32)), layer, DTYPE)

    def ngrams(self) -> None:
        shape, floats = NgramShape(4, HIDDEN, 3, 2, 4, 0), partial(self._ones, dtype=torch.float32)
        constants, norm = torch.tensor([3**27, 5**19, 7**15, 97, 101, 0, 97], device=self.device), floats(4 * HIDDEN)
        state = NgramState(self._ones(1, shape.ring, dtype=torch.int32), self._ones(1, shape.ring, 4 * HIDDEN))
        layer, batch = Ngrams(shape, constants, norm, norm, norm, floats(4 * HIDDEN, 4), 1e-6), self._batches()[0]
        ids, gpu = hash_ngrams(batch.positions, layer, state, batch), jit.gpu_for(self.device)
        assert gpu is not None
        Slabs([self._weight("Q4_K", 198, HIDDEN)], self.device).read(gpu, ids.flatten(), DTYPE)

    def sampling(self) -> None:
        logits, rows = self._ones(1, VOCABULARY, dtype=torch.float32), Rows.of([([0], Sampling())], 1, VOCABULARY)
        rows = rows.to(self.device)
        sample(logits, rows, logits.int())
        top_logprobs(logits, rows.tokens, Ranking.empty(1, VOCABULARY, self.device))

    def speculation(self) -> None:
        x, norms = self._ones(2, HIDDEN, dtype=torch.float32), InputNorms(*[self._norm(HIDDEN)] * 3)
        mtp_inputs(x, x, None, norms, self._batches()[0], DTYPE)
        propose(Rows.of([], 1, VOCABULARY).to(self.device), RoundBuffers.zeros(1, self.device).view(1, 2, 0))

    def offloading(self) -> None:
        gpu = jit.gpu_for(self.device)
        assert gpu is not None
        offload_trial.checked(gpu, self.device)

    def _ones(self, *shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=self.device)

    def _norm(self, width: int) -> Norm:
        return Norm(self._ones(width, dtype=torch.float32), 1e-6)

    def _rope(self, dim: int) -> Rope:
        return Rope(self._ones(PAGE_TOKENS, dim // 2, 2, dtype=torch.float32))

    def _weight(self, format: str, *shape: int, seed: int = 0) -> Weight:
        return random_weight(shape, format, torch.Generator().manual_seed(seed)).to(self.device)

    def _experts(self, format: str) -> Experts:
        gate, up = (self._weight(format, EXPERTS, INTERMEDIATE, HIDDEN, seed=seed) for seed in (1, 2))
        return Experts(gate, up, self._weight(format, EXPERTS, HIDDEN, INTERMEDIATE))

    def _batches(self) -> list[ForwardBatch]:
        """A prefill, a decode step, and one with a draft."""
        zero = torch.zeros(1, dtype=torch.int32, device=self.device)
        prefill = ForwardBatch.of_spans([Span(0, 2)], zero[None], state_slots=zero)
        verify = ForwardBatch(prefill.positions, zero[None], state_slots=zero, width=2)
        return [prefill, ForwardBatch(zero, zero[None], state_slots=zero), verify]
