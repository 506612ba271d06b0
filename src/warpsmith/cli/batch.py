"""`warpsmith batch`: answer every row of a JSON Lines file."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith import progress
from warpsmith.cli import sampling
from warpsmith.cli.options import (
    Context,
    Device,
    DraftModel,
    Drafts,
    GpuMemory,
    KvCache,
    Model,
    Quantize,
    Speculate,
    public_name,
)
from warpsmith.errors import WarpsmithError


def batch(
    command: typer.Context,
    model: Model,
    rows: Annotated[
        Path,
        typer.Argument(metavar="IN.jsonl", help='On each line, {"messages": ...} or {"prompt": ...}, with options.'),
    ],
    out: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="For the answers. A job there is resumed.")],
    max_tokens: sampling.MaxTokens = None,
    device: Device = None,
    context: Context = None,
    quantize: Quantize = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    speculate: Speculate = "auto",
    drafts: Drafts = None,
    draft_model: DraftModel = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
    seed: sampling.Seed = None,
) -> None:
    """Answer every row of a JSON Lines file. Run it again to go on after an interruption."""
    from warpsmith.chat.batch_files import Results, weights_hash
    from warpsmith.chat.batch_rows import answer_rows
    from warpsmith.chat.engine import load_engine
    from warpsmith.engine.speculate.options import check_speculation

    given = sampling.given_to(command)
    speculation = check_speculation(speculate, drafts, draft_model)
    results = Results(out, rows, public_name(model), weights_hash(model))
    with results.opened():
        if not (left := results.total - results.done):
            typer.echo(f"Every row has its answer in {out} already.", err=True)
            return
        engine = load_engine(model, device, context, None, quantize, kv_cache, gpu_memory, speculation, in_command=True)
        tally = _Tally()

        def with_defaults(row: dict[str, Any], to_the_end: bool) -> Any:
            return sampling.with_defaults(engine, given | row, to_the_end=to_the_end)

        def write(line: int, fields: dict[str, Any]) -> None:
            results.add(line, fields)
            tally.count(line, fields)
            advance(1)

        with progress.task(f"Answering {left:,} of {results.total:,} rows", left) as advance:
            answer_rows(engine, results.rows_left(), with_defaults, write)
    typer.echo(tally.summary(results.total), err=True)
    if len(tally.errors) == results.total:
        raise WarpsmithError(f"no row was answered; {out} has each one's error")


@dataclass
class _Tally:
    start: float = field(default_factory=time.perf_counter)
    tokens: int = 0
    cut: int = 0
    errors: dict[int, str] = field(default_factory=dict)  # by line

    def count(self, line: int, fields: dict[str, Any]) -> None:
        self.tokens += fields.get("completion_tokens", 0)
        self.cut += fields.get("finish_reason") == "length"
        if "error" in fields:
            self.errors[line] = fields["error"]

    def summary(self, total: int) -> str:
        speed = self.tokens / (time.perf_counter() - self.start)
        lines = [f"{total - len(self.errors):,} of {total:,} rows have answers; {speed:,.1f} new tokens a second."]
        if self.cut:
            lines.append(f"{self.cut:,} cut short by max_tokens or the context.")
        if self.errors:
            line, error = min(self.errors.items())
            lines.append(f"{len(self.errors):,} failed, first at line {line}: {error!r:.300}")
        return "\n".join(lines)
