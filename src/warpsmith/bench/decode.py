"""`warpsmith bench decode`: a whole model's tokens a second through `generate`, at each batch size.

A long generation less a short one leaves only decode steps, whatever an engine does for a prompt. Two copies
of a large model do not fit on one GPU, so here the contenders run one after another.
"""

import functools
import gc
import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from warpsmith import measure, progress
from warpsmith.bench import decode_limit, decoder_weights
from warpsmith.bench.decode_peers import Contender, Generate, Prompts, Workload
from warpsmith.bench.report import OURS, Machine, Report, Row, Score
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine import Engine, load
from warpsmith.engine.loading import check_kv_cache
from warpsmith.engine.pages import pages_for
from warpsmith.engine.runner import BUCKETS
from warpsmith.errors import ArgumentError
from warpsmith.formats import encodable
from warpsmith.model import choose_dtype, page_bytes
from warpsmith.ops.attention import PAGE_TOKENS

LONG, SHORT = 144, 16
_ROUNDS = 4
_GRAPH_ROUNDS = 3
_SAMPLED_STEPS = 16  # at which the bytes are counted


def run(
    model: str,
    batches: Sequence[int],
    context: int,
    peers: Mapping[str, Contender],
    device: torch.device,
    quantize: str | None = None,
    *,
    kv_cache: str | None = None,
) -> Report:
    """`model` is one of MODELS, which gets random weights, or else whatever `warpsmith.load` takes."""
    quantize = None if quantize is None else encodable(quantize)
    kv_cache = kv_cache if check_kv_cache(kv_cache) else None
    if max(batches) > BUCKETS[-1]:
        raise ArgumentError(f"the batch is {max(batches)}, and should be at most {BUCKETS[-1]}")
    with tempfile.TemporaryDirectory() as folder:
        if random := model in MODELS:
            Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        source = folder if random else model
        spec = open_checkpoint(source, random_weights=random).spec
        if not 0 < context <= spec.context - LONG:
            raise ArgumentError(f"the context is {context}, and should be from 1 to {spec.context - LONG}")
        work = Workload(source, random, device, choose_dtype(spec, device), max(batches), context + LONG)
        seeded = torch.Generator().manual_seed(0)
        prompts = torch.randint(spec.vocabulary, (work.batch, context), generator=seeded).tolist()

        report = _time_ours(model, work, quantize, kv_cache, prompts, batches)
        if peers and (quantize or kv_cache or _is_gguf(source)):
            report.notes.append(f"Left out: {', '.join(peers)}. Peers are run only on plain safetensors and caches.")
            return report
        for name, peer in peers.items():
            _time_peer(report, name, peer, work, prompts)
    return report


def _is_gguf(model: str) -> bool:
    """A file, or a hub id with a quantisation after a colon."""
    return Path(model).is_file() or (":" in model and not Path(model).exists())


def _time_ours(
    name: str, work: Workload, quantize: str | None, kv_cache: str | None, prompts: Prompts, batches: Sequence[int]
) -> Report:
    device, context = work.device, len(prompts[0])
    machine = Machine.of(device)  # first, since it needs memory
    pages = work.batch * (pages_for(work.length) + 1)  # the scheduler keeps a page to spare for each
    engine = load(
        work.model,
        device=device,
        context=work.length,
        cache_tokens=pages * PAGE_TOKENS,
        random_weights=work.random_weights,
        quantize=quantize,
        kv_cache=kv_cache,
    )
    decoder = engine._runner._decoder
    kind = f"{'random ' if work.random_weights else ''}{decoder_weights.main_format(decoder)}"
    with_cache = " and an FP8 cache" if kv_cache else ""
    subject = f"Decoding {name} with {kind} weights{with_cache}, after prompts of {context} tokens"
    report = Report(subject, "batch", "tokens a second", machine)

    def generate(prompts: Prompts, count: int) -> Prompts:
        engine._forget_prefixes()  # or each run would prefill only what the one before it had not left behind
        completions = engine.generate(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        return [completion.token_ids for completion in completions]

    scores = [_score(OURS, generate, prompts[:batch], device) for batch in batches]
    if device.type == "cuda":
        # The driver's count, unlike PyTorch's, includes the CUDA context, the graphs and the loaded kernels.
        free, total = torch.cuda.mem_get_info(device)
        weights, cache = decoder_weights.resident_bytes(decoder), pages * page_bytes(decoder.spec, decoder.cache_dtype)
        report.memory = {"weights": weights, "kv_cache": cache, "other": total - free - weights - cache}

    stride = (LONG - SHORT) // _SAMPLED_STEPS
    positions = range(context + SHORT + stride // 2 - 1, work.length - 1, stride)
    with progress.task("Counting the routed experts"):
        sequences = [prompt + new for prompt, new in zip(prompts, generate(prompts, LONG), strict=True)]
        chosen = decode_limit.choices(decoder, sequences, positions)
    for batch, score in zip(batches, scores, strict=True):
        distinct = decode_limit.distinct_experts(decoder.spec, chosen, batch)
        step = decode_limit.step_bytes(decoder, batch, positions, distinct)
        mean = statistics.fmean(distinct.values()) if distinct else None
        over = batch / score.value / _graph_seconds(engine, sequences[:batch]) if device.type == "cuda" else None
        report.rows.append(Row(batch, mean, batch * machine.bytes_a_second / step, {OURS: score}, step_over_graph=over))
    return report


def _graph_seconds(engine: Engine, sequences: Prompts) -> float:
    """A step with no host work between launches, at the positions of these long generations that were timed."""
    steps = LONG - SHORT
    starts = [tokens[: -steps - 1] for tokens in sequences]
    with progress.task(f"Timing the bare graph at batch {len(sequences)}"):
        return statistics.median(engine._time_decode(starts, steps) for _ in range(_GRAPH_ROUNDS))


def _time_peer(report: Report, name: str, peer: Contender, work: Workload, prompts: Prompts) -> None:
    gc.collect()  # the last contender's model
    torch.cuda.empty_cache()
    try:
        with progress.task(f"Loading {name}"):
            generate = peer(work)
        for row in report.rows:
            row.scores[name] = _score(name, generate, prompts[: row.size], work.device)
    except Exception as failure:
        report.leave_out(name, failure)


def _score(name: str, generate: Generate, prompts: Prompts, device: torch.device) -> Score:
    laps = {count: [functools.partial(generate, prompts, count)] for count in (SHORT, LONG)}
    with progress.task(f"Timing {name} at batch {len(prompts)}"):
        timings = measure.compare(laps, device, rounds=_ROUNDS, capture=False)
    steps = timings[LONG] - timings[SHORT]
    return Score(len(prompts) * (LONG - SHORT) / steps.median, steps.spread)
