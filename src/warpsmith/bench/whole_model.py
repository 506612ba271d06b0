"""What the benchmarks of a whole model share. Two large ones do not fit on a GPU, so contenders take turns."""

import gc
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from warpsmith import progress
from warpsmith.bench import decoder_weights
from warpsmith.bench.decode_peers import Contender, Generate, Prompts, Workload
from warpsmith.bench.report import Report, Score
from warpsmith.bench.shapes import MODELS
from warpsmith.chat import Engine, load
from warpsmith.checkpoint import ModelSpec, open_checkpoint
from warpsmith.engine.speculate.options import OFF, Speculation
from warpsmith.model import Decoder
from warpsmith.ops.batch import PAGE_TOKENS, pages_for


@contextmanager
def opened(model: str, format: str | None = None) -> Iterator[tuple[str, bool | str, ModelSpec]]:
    """What to load, and its `random_weights`. `model` is one of MODELS, or whatever `warpsmith.load` takes.

    With a `format`, any model gets random weights.
    """
    with tempfile.TemporaryDirectory() as folder:
        if named := model in MODELS:
            Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        source, random = folder if named else model, format or named
        yield source, random, open_checkpoint(source, random_weights=random).spec


def pages_of(work: Workload) -> int:
    return work.batch * (pages_for(work.length) + 1)  # the scheduler keeps a page to spare for each


def load_ours(
    work: Workload, speculation: Speculation = OFF, **options: Any
) -> tuple[Engine, Callable[[Prompts, int], Prompts]]:
    sizes: dict[str, Any] = {"context": work.length, "cache_tokens": pages_of(work) * PAGE_TOKENS}
    options |= {"speculate": speculation.mode, "drafts": speculation.drafts, "draft_model": speculation.draft_model}
    engine = load(work.model, device=work.device, random_weights=work.random_weights, **sizes, **options)

    def generate(prompts: Prompts, count: int) -> Prompts:
        engine.core.reset_cache()  # or each run would prefill only what the one before it had not left behind
        completions = engine.generate(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        return [completion.token_ids for completion in completions]

    return engine, generate


def title(name: str, work: Workload, decoder: Decoder) -> str:
    random = work.random_weights
    format = random.upper() if isinstance(random, str) else decoder_weights.main_format(decoder)
    return f"{name} with {'random ' if random else ''}{format} weights"


def add_peers(
    report: Report,
    peers: Mapping[str, Contender],
    work: Workload,
    plain: bool,
    score: Callable[[str, Generate, int], Score],
) -> None:
    """`plain` says that ours ran with no option that peers lack. `score` times one at a row's size."""
    if peers and (not plain or isinstance(work.random_weights, str) or _is_gguf(work.model)):
        report.notes.append(f"Left out: {', '.join(peers)}. Peers are run only on plain safetensors and caches.")
        return
    for name, peer in peers.items():
        _time_peer(report, name, peer, work, score)


def _time_peer(
    report: Report, name: str, peer: Contender, work: Workload, score: Callable[[str, Generate, int], Score]
) -> None:
    gc.collect()  # the last contender's model
    torch.cuda.empty_cache()
    try:
        with progress.task(f"Loading {name}"):
            generate = peer(work)
        for row in report.rows:
            row.scores[name] = score(name, generate, row.size)
    except Exception as failure:
        report.leave_out(name, failure)


def _is_gguf(model: str) -> bool:
    """A file, or a hub id with a quantisation after a colon."""
    return Path(model).is_file() or (":" in model and not Path(model).exists())
