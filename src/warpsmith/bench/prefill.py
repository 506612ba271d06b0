"""`warpsmith bench prefill`: a layer, its training, and a whole model by the time of a `generate` of one token."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from warpsmith import measure, progress
from warpsmith.bench import decode_peers, decoder_weights, moe, moe_peers, training, whole_model
from warpsmith.bench.decode_peers import Contender, Generate, Workload
from warpsmith.bench.report import OURS, Machine, Report, Row, Score
from warpsmith.bench.shapes import LAYERS, MODELS
from warpsmith.checkpoint import ModelSpec
from warpsmith.errors import ArgumentError
from warpsmith.formats import encodable
from warpsmith.model import choose_dtype
from warpsmith.model.blocks import Moe

_ROUNDS = 4
_GPU_TOKENS = {"layer": [128, 512, 4096], "training": [4096, 16384], "model": [512, 2048]}
_CPU_TOKENS = [64, 256]


def parts(
    model: str,
    tokens: Sequence[int] | None,
    only: str | None,
    quantize: str | None,
    peer_files: Sequence[Path],
    installed_peers: bool,
    device: torch.device,
    format: str | None = None,
) -> list[Callable[[], Report]]:
    """Those that `model` has: a layer needs a named shape and no `format`, and training plain weights."""
    quantize = None if quantize is None else encodable(quantize)
    counts = {
        part: tokens or (default if device.type == "cuda" else _CPU_TOKENS) for part, default in _GPU_TOKENS.items()
    }
    found: dict[str, Callable[[], Report]] = {}
    if shape := None if format else LAYERS.get(model):
        moe.check(shape, quantize or "BF16")
        peers = moe_peers.gather(peer_files, device, installed=installed_peers)
        found["layer"] = functools.partial(moe.run, shape, counts["layer"], peers, device, quantize or "BF16")
        if not quantize:
            trainers = {name: peer for name, peer in peers.items() if name == "transformers"}
            found["training"] = functools.partial(training.run, shape, counts["training"], trainers, device)
    if model in MODELS or not shape:
        engines = decode_peers.installed(device) if installed_peers else {}
        found["model"] = functools.partial(run, model, counts["model"], engines, device, quantize, format)
    if only is not None and only not in found:
        raise ArgumentError(f"--only is {only!r}, and here should be {' or '.join(found)}")
    return [part for name, part in found.items() if only in (None, name)]


def run(
    model: str,
    lengths: Sequence[int],
    peers: Mapping[str, Contender],
    device: torch.device,
    quantize: str | None,
    format: str | None = None,
) -> Report:
    with whole_model.opened(model, format) as (source, random, spec):
        if max(lengths) >= spec.context:
            raise ArgumentError(f"the prompt has {max(lengths)} tokens, and should have fewer than {spec.context}")
        work = Workload(source, random, device, choose_dtype(spec, device), 1, max(lengths) + 1)
        report = _time_ours(model, work, quantize, lengths)
        whole_model.add_peers(report, peers, work, not quantize, functools.partial(_score, spec, device))
    return report


def _time_ours(name: str, work: Workload, quantize: str | None, lengths: Sequence[int]) -> Report:
    machine = Machine.of(work.device)  # first, since these need memory
    rate = measure.ceiling(measure.Unit.MATRIX_BF16, work.device)
    engine, generate = whole_model.load_ours(work, quantize=quantize)
    decoder = engine.core.runner.decoder
    report = Report(f"Prefill of {whole_model.title(name, work, decoder)}", "tokens", "tokens a second", machine)
    report.notes.append("The limit counts the layers' weights, read once or multiplied, and not attention.")
    for tokens in lengths:
        moved, multiplied = decoder_weights.bytes_to_read(decoder.layers), 0.0
        for layer in decoder.layers:
            multiplied += decoder_weights.count(layer)
            if isinstance(moe := layer.ffn.body, Moe):
                experts, top_k = moe.routed.experts, moe.routing.top_k
                count = experts.down.shape[0]
                reached = measure.expected_experts(tokens, count, top_k) / count
                moved -= (1 - reached) * decoder_weights.bytes_to_read(experts)
                multiplied -= (1 - top_k / count) * decoder_weights.count(experts)
        limit = tokens / max(moved / machine.bytes_a_second, 2 * tokens * multiplied / rate)
        report.rows.append(Row(tokens, None, limit, {OURS: _score(decoder.spec, work.device, OURS, generate, tokens)}))
    return report


def _score(spec: ModelSpec, device: torch.device, name: str, generate: Generate, tokens: int) -> Score:
    prompts = torch.randint(spec.vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0)).tolist()
    with progress.task(f"Timing {name} on {tokens} tokens"):
        timing = measure.compare({name: [lambda: generate(prompts, 1)]}, device, rounds=_ROUNDS, capture=False)[name]
    return Score(tokens / timing.median, timing.spread)
