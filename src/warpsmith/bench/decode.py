"""`warpsmith bench decode`: a whole model's tokens a second through `generate`, at each batch size.

A long generation less a short one leaves only decode steps, whatever an engine does for a prompt.
"""

import functools
import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from warpsmith import measure, progress
from warpsmith.bench import decode_limit, decoder_weights, offloading, whole_model
from warpsmith.bench.decode_peers import Contender, Generate, Prompts, Workload
from warpsmith.bench.report import OURS, Machine, Offloading, Report, Row, Score
from warpsmith.chat import Engine
from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.engine.loading import check_kv_cache
from warpsmith.engine.memory_plan import check_gpu_memory
from warpsmith.engine.speculate.options import OFF, Speculation
from warpsmith.errors import ArgumentError, CapacityError
from warpsmith.formats import encodable
from warpsmith.model import choose_dtype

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
    format: str | None = None,
    kv_cache: str | None = None,
    gpu_memory: str | int | None = None,
    speculation: Speculation = OFF,
) -> Report:
    """`model` is one of MODELS, which gets random weights, or else whatever `warpsmith.load` takes."""
    quantize = None if quantize is None else encodable(quantize)
    kv_cache = kv_cache if check_kv_cache(kv_cache) else None
    cap = check_gpu_memory(gpu_memory)
    if max(batches) > MAX_SEQUENCES:
        raise ArgumentError(f"the batch is {max(batches)}, and should be at most {MAX_SEQUENCES}")
    with whole_model.opened(model, format) as (source, random, spec):
        if not 0 < context <= spec.context - LONG:
            raise ArgumentError(f"the context is {context}, and should be from 1 to {spec.context - LONG}")
        work = Workload(source, random, device, choose_dtype(spec, device), max(batches), context + LONG)
        seeded = torch.Generator().manual_seed(0)
        prompts = torch.randint(spec.vocabulary, (work.batch, context), generator=seeded).tolist()

        report = _time_ours(model, work, quantize, kv_cache, cap, speculation, prompts, batches)
        if peers and speculation != OFF:
            report.notes.append("Only Warpsmith speculates.")
        if peers and cap:
            report.notes.append("Only Warpsmith's GPU memory is capped.")
        whole_model.add_peers(
            report,
            peers,
            work,
            not (quantize or kv_cache),
            lambda name, generate, batch: _score(name, generate, prompts[:batch], device),
        )
    return report


def _time_ours(
    name: str,
    work: Workload,
    quantize: str | None,
    kv_cache: str | None,
    cap: int | None,
    speculation: Speculation,
    prompts: Prompts,
    batches: Sequence[int],
) -> Report:
    device, context = work.device, len(prompts[0])
    machine = Machine.of(device)  # first, since it needs memory
    engine, generate = whole_model.load_ours(work, speculation, quantize=quantize, kv_cache=kv_cache, gpu_memory=cap)
    decoder = engine.core.runner.decoder
    with_cache = " and an FP8 cache" if kv_cache else ""
    within = f" in {cap / 1e9:g} GB" if cap and decoder.pools else ""
    subject = (
        f"Decoding {whole_model.title(name, work, decoder)}{with_cache}{within}, after prompts of {context} tokens"
    )
    report = Report(subject, "batch", "tokens a second", machine)

    tallies = {batch: offloading.Tally(generate, decoder.pools) for batch in batches if decoder.pools}
    scores = [_score(OURS, tallies.get(batch, generate), prompts[:batch], device) for batch in batches]
    if device.type == "cuda":
        # The driver's count, unlike PyTorch's, includes the CUDA context, the graphs and the loaded kernels.
        free, total = torch.cuda.mem_get_info(device)
        weights = decoder_weights.resident_bytes(decoder)
        cache = sum(tensor.nbytes for layer in engine.core.runner.cache for tensor in layer)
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
        has_graph = device.type == "cuda" and speculation == OFF
        over = batch / score.value / _graph_seconds(engine, sequences[:batch]) if has_graph else None
        if speculation != OFF:
            report.notes.append(_rounds(engine, prompts[:batch], score))
        cost = _cost_of_misses(engine, generate, prompts[:batch], tallies[batch], score) if tallies else None
        limit = batch * machine.bytes_a_second / step
        report.rows.append(Row(batch, mean, limit, {OURS: score}, step_over_graph=over, offloading=cost))
    return report


def _rounds(engine: Engine, prompts: Prompts, score: Score) -> str:
    """What speculation did for the tokens that were timed. The report's limit stays that of one token a step."""
    engine.core.reset_cache()
    completions = engine.generate(prompts, max_tokens=LONG, temperature=0, ignore_eos=True)
    counts = torch.tensor([[done.sequence.drafts_among(count) for count in (SHORT, LONG)] for done in completions])
    drafted, accepted = (counts[:, 1] - counts[:, 0]).unbind(1)
    steps, seconds = LONG - SHORT - int(accepted.min()), len(prompts) * (LONG - SHORT) / score.value
    return (
        f"Batch {len(prompts)}: {int(accepted.sum()):,} of {int(drafted.sum()):,} drafts accepted, "
        f"in {steps} steps of {1000 * seconds / steps:.3g} ms."
    )


def _cost_of_misses(
    engine: Engine, generate: Generate, prompts: Prompts, tally: offloading.Tally, score: Score
) -> Offloading:
    device, batch = engine.core.runner.device, len(prompts)
    (rate, size), link = tally.misses(LONG, SHORT), offloading.link_bandwidth(device)
    with offloading.without_misses(engine):
        resident = _score("resident experts", generate, prompts, device).value
    return Offloading(rate, size, link, resident, batch / score.value / (batch / resident + size / link))


@torch.inference_mode()
def _graph_seconds(engine: Engine, sequences: Prompts) -> float:
    """A step with no host work between launches, at the middle of the positions that were timed."""
    core, steps = engine.core, LONG - SHORT
    requests = [engine.add(tokens[: -steps // 2], max_tokens=steps // 2, ignore_eos=True) for tokens in sequences]
    try:
        core.step_until(lambda: all(len(request.token_ids) > 1 for request in requests))
        if len(core.runner.table.sequences) < len(requests):
            raise CapacityError(f"{len(requests)} sequences do not fit in one batch")
        positions = core.runner.table.rows.positions
        cached = (positions - 1).clamp_(min=-1)  # each step runs these again, since their pages are sure to be there

        def seconds() -> float:
            start = time.perf_counter()
            for _ in range(steps):
                positions.copy_(cached)
                core.runner.decode(len(requests))
            positions.cpu()
            return (time.perf_counter() - start) / steps

        with progress.task(f"Timing the bare graph at batch {len(sequences)}"):
            return statistics.median(seconds() for _ in range(_GRAPH_ROUNDS))
    finally:
        core.abandon(*(request.sequence for request in requests))
        core.reset_cache()


def _score(name: str, generate: Generate, prompts: Prompts, device: torch.device) -> Score:
    laps = {count: [functools.partial(generate, prompts, count)] for count in (SHORT, LONG)}
    with progress.task(f"Timing {name} at batch {len(prompts)}"):
        timings = measure.compare(laps, device, rounds=_ROUNDS, capture=False)
    steps = timings[LONG] - timings[SHORT]
    return Score(len(prompts) * (LONG - SHORT) / steps.median, steps.spread)
