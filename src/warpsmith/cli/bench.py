"""`warpsmith bench`: Warpsmith, each peer that is present, and the hardware's limit."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.bench import attention_shapes
from warpsmith.bench.shapes import LAYERS, MODELS, PRODUCTS, default_shape, layer_shape, products
from warpsmith.cli.options import Device, DraftModel, Drafts, GpuMemory, KvCache, Quantize
from warpsmith.errors import ArgumentError

if TYPE_CHECKING:
    from warpsmith.bench.report import Report

app = typer.Typer(help="Time Warpsmith beside its peers and the hardware's limit.")

Formats = Annotated[
    str,
    typer.Option(metavar="NAME,NAME,...", help="A GGUF type such as Q4_K, or FP8, NVFP4 or INT4_G128."),
]
RandomFormat = Annotated[
    str | None,
    typer.Option(
        metavar="MIX",
        help="Draw a whole model's weights at random in one type, such as IQ2_XS; in three, for gate and up, down and "
        "the rest, such as Q4_K/Q5_K/Q8_0; or as NVIDIA's files have them, NVFP4+FP8.",
    ),
]
PeerFiles = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Also time this Python file's tile_choices() and experts().")
]
NoPeers = Annotated[bool, typer.Option("--no-peers", help="Leave out an installed transformers and vLLM.")]
Json = Annotated[bool, typer.Option("--json", help="Print a line of JSON in place of each table.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")]


@app.command()
def moe(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(LAYERS)}.", show_default="qwen3-30b on a GPU, small on the CPU"),
    ] = None,
    tokens: Annotated[str, typer.Option(metavar="N,N,...", help="Tokens in a call.")] = "1,2,4,8,16,32,64",
    format: Formats = "BF16",
    peer: PeerFiles = None,
    no_peers: NoPeers = False,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time one MoE layer, and measure its error against FP32."""
    token_counts = _counts("--tokens", tokens)
    named = [layer_shape(name) for name in shapes or ()]

    from warpsmith import jit
    from warpsmith.bench import moe as benchmark
    from warpsmith.bench import moe_peers

    where = jit.resolve_device(device)
    with redirect_stdout(sys.stderr):
        peers = moe_peers.gather(peer or (), where, installed=not no_peers)
    named = named or [layer_shape(default_shape(where.type))]
    cases = list(product(named, _formats(format)))
    for shape, name in cases:
        benchmark.check(shape, name)
    _present([partial(benchmark.run, shape, token_counts, peers, where, name) for shape, name in cases], json, plot)


@app.command()
def decode(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"A hub id, a folder or a GGUF file; or, with random weights, one of {', '.join(MODELS)}.",
            show_default="qwen3-30b on a GPU, small on the CPU",
        ),
    ] = None,
    batch: Annotated[str, typer.Option(metavar="N,N,...", help="Sequences decoded together.")] = "1",
    context: Annotated[int, typer.Option(metavar="N", help="Tokens in each random prompt.")] = 128,
    quantize: Quantize = None,
    format: RandomFormat = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    speculate: Annotated[
        str | None,
        typer.Option(
            metavar="MODE",
            help="auto, off, lookup, mtp or model. Random weights can loop, which flatters lookup.",
            show_default="off, or auto with the next two",
        ),
    ] = None,
    drafts: Drafts = None,
    draft_model: DraftModel = None,
    no_peers: NoPeers = False,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time a whole model's greedy decoding, and measure its GPU memory."""
    batches = _counts("--batch", batch)

    from warpsmith import jit
    from warpsmith.bench import decode as benchmark
    from warpsmith.bench import decode_peers
    from warpsmith.engine.speculate.options import check_speculation

    speculation = check_speculation(speculate or ("auto" if drafts or draft_model else "off"), drafts, draft_model)
    where = jit.resolve_device(device)
    peers = {} if no_peers else decode_peers.installed(where)
    model = default_shape(where.type) if model is None else model
    run = partial(benchmark.run, model, batches, context, peers, where, quantize)
    _present(
        [partial(run, format=format, kv_cache=kv_cache, gpu_memory=gpu_memory, speculation=speculation)], json, plot
    )


@app.command()
def prefill(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model as for `decode`, or a layer's shape as for `moe`.",
            show_default="qwen3-30b on a GPU, small on the CPU",
        ),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="Tokens in a call.", show_default="a few for each part")
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="PART", help="layer, training or model.")] = None,
    quantize: Quantize = None,
    format: RandomFormat = None,
    peer: PeerFiles = None,
    no_peers: NoPeers = False,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time many tokens: one MoE layer, the same with its backward pass, and a whole model's prompt."""
    given = None if tokens is None else _counts("--tokens", tokens)

    from warpsmith import jit
    from warpsmith.bench import prefill as benchmark

    where = jit.resolve_device(device)
    model = default_shape(where.type) if model is None else model
    with redirect_stdout(sys.stderr):
        parts = benchmark.parts(model, given, only, quantize, peer or (), not no_peers, where, format)
    _present(parts, json, plot)


@app.command()
def linear(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MxNxK]...", help="M tokens times N rows of K weights.", show_default="small and large"
        ),
    ] = None,
    format: Formats = "BF16",
    no_peers: Annotated[bool, typer.Option("--no-peers", help="Leave out PyTorch's product.")] = False,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time dense products, and measure their error against FP32."""
    from warpsmith import jit
    from warpsmith.bench import linear as benchmark

    where = jit.resolve_device(device)
    cases = list(product(products(shapes or PRODUCTS[where.type]).items(), _formats(format)))
    for ((_, width), _), name in cases:
        benchmark.check(width, name)
    _present([partial(benchmark.run, *size, m, where, name, not no_peers) for (size, m), name in cases], json, plot)


@app.command()
def dequant(format: Formats = "IQ4_XS", device: Device = None, json: Json = False, plot: Plot = None) -> None:
    """Time the expansion of packed weights to BF16, against the bandwidth of a copy."""
    from warpsmith import jit
    from warpsmith.bench import dequant as benchmark

    where, names = jit.resolve_device(device), _formats(format)
    for name in names:
        benchmark.check(name)
    _present([partial(benchmark.run, name, where) for name in names], json, plot)


@app.command()
def attention(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(attention_shapes.CASES)}. Options change them, or with none, one shape.",
            show_default="small on the CPU, the others on a GPU",
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(metavar="N", help="Sequences.")] = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="Keys a sequence.")] = None,
    queries: Annotated[int | None, typer.Option(metavar="N", help="A sequence, if not as many; 1 is decode.")] = None,
    heads: Annotated[int | None, typer.Option(metavar="N", help="Of queries.")] = None,
    kv_heads: Annotated[int | None, typer.Option(metavar="N", help="Of keys and values, if fewer.")] = None,
    width: Annotated[int | None, typer.Option(metavar="N", help="Of a head.")] = None,
    value_width: Annotated[int | None, typer.Option(metavar="N", help="Of a head of values, if another.")] = None,
    causal: Annotated[bool | None, typer.Option("--causal/--no-causal", help="Hide later keys.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="BF16, FP16 or FP8.")] = None,
    no_peers: Annotated[bool, typer.Option("--no-peers", help="Leave out cuDNN and PyTorch's flash kernel.")] = False,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time attention, beside what its products, its exponentials and its memory traffic each need."""
    from warpsmith import jit
    from warpsmith.bench import attention as benchmark

    where = jit.resolve_device(device)
    sizes = {"batch": batch, "context": context, "queries": queries, "heads": heads, "kv_heads": kv_heads}
    sizes |= {"width": width, "value_width": value_width}
    shapes = attention_shapes.chosen(cases or (), where.type == "cuda", **sizes, causal=causal, dtype=dtype)
    _present([partial(benchmark.run, shape, where, not no_peers) for shape in shapes], json, plot)


@app.command()
def exp(device: Device = None, json: Json = False, plot: Plot = None) -> None:
    """Time exponentials by the hardware's instruction in each type, by a polynomial, and by mixes of the two."""
    from warpsmith import jit
    from warpsmith.bench import exp as benchmark

    _present([partial(benchmark.run, jit.resolve_device(device))], json, plot)


def _formats(text: str) -> list[str]:
    from warpsmith.formats.samples import format_named

    return list(dict.fromkeys(format_named(part.strip()) for part in text.split(",")))


def _counts(option: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ArgumentError(f"{option} is {text!r}, and should be positive whole numbers, such as 1,2,4")
    return sorted({int(part) for part in parts})


def _present(benchmarks: Sequence[Callable[[], "Report"]], json: bool, picture: Path | None) -> None:
    from warpsmith.bench import table

    if picture:
        from warpsmith.bench import plot  # Matplotlib takes a second to import

        plot.check_destination(picture)
    reports = []
    for benchmark in benchmarks:
        with redirect_stdout(sys.stderr):  # whatever a peer prints is no part of the result
            reports.append(benchmark())
        typer.echo(reports[-1].to_json() if json else table.render(reports[-1]))
    if picture:
        plot.save(reports, picture)
