"""`warpsmith serve`: answer OpenAI's and Anthropic's clients over HTTP."""

import os
from typing import Annotated

import typer

from warpsmith.cli.options import (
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
from warpsmith.errors import ArgumentError


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Refuse clients that lack this key. May repeat. Default: WARPSMITH_API_KEY."),
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="Running and waiting together. More get a 429.")] = 256,
    device: Device = None,
    context: Annotated[int | None, typer.Option(help="The most tokens in one request. Default: what fits.")] = None,
    quantize: Quantize = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    speculate: Speculate = "auto",
    drafts: Drafts = None,
    draft_model: DraftModel = None,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients."""
    keys = api_key or os.environ.get("WARPSMITH_API_KEY", "").splitlines()  # Typer would split a key at its spaces
    if not all(key and key.isascii() and key == key.strip() for key in keys):
        raise ArgumentError("--api-key should be ASCII, not empty, and have no space at either end")

    from warpsmith.chat.engine import load_engine
    from warpsmith.engine.speculate.options import check_speculation
    from warpsmith.server import Service, bind

    speculation = check_speculation(speculate, drafts, draft_model)
    with bind(host, port) as listener:
        engine = load_engine(
            model, device, context, None, quantize, kv_cache, gpu_memory, speculation, needs_tokenizer=True
        )
        service = Service(public_name(model), engine, listener, api_keys=keys, max_requests=max_requests)
        service.configure_process()
        if not keys and not service.is_local:
            typer.secho("Anyone who can reach this address can use the model. --api-key guards it.", fg="red", err=True)
        typer.echo(f"Serving {model} with a context of {engine.context} tokens at {service.url}", err=True)
        service.run()
