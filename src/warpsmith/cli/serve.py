"""`warpsmith serve`: answer OpenAI's and Anthropic's clients over HTTP."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith.cli import sampling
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
from warpsmith.errors import ArgumentError, shown


def serve(
    command: typer.Context,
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
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template to use in place of the checkpoint's.")
    ] = None,
    chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="The template's variables, for requests that do not set them.")
    ] = "{}",
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer, for requests with no limit.")] = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients."""
    keys = api_key or os.environ.get("WARPSMITH_API_KEY", "").splitlines()  # Typer would split a key at its spaces
    if not all(key and key.isascii() and key == key.strip() for key in keys):
        raise ArgumentError("--api-key should be ASCII, not empty, and have no space at either end")

    from warpsmith.chat.engine import Engine, load_engine
    from warpsmith.chat.template import read_template
    from warpsmith.engine.speculate.options import check_speculation
    from warpsmith.server import Defaults, Service, bind

    templates = {"default": read_template(chat_template)} if chat_template else None
    variables = _variables(chat_template_kwargs)
    given = sampling.given_to(command)

    speculation = check_speculation(speculate, drafts, draft_model)
    with bind(host, port) as listener:
        engine = load_engine(model, device, context, None, quantize, kv_cache, gpu_memory, speculation, in_command=True)
        if templates and engine.tokenizer:
            engine = Engine(engine.core, replace(engine.tokenizer, templates=templates), engine.checkpoint_sampling)
        defaults = Defaults(sampling.with_defaults(engine, given, to_the_end=True), variables)
        name = public_name(model)
        service = Service(name, engine, listener, api_keys=keys, max_requests=max_requests, defaults=defaults)
        _log_to_stderr()
        service.configure_process()
        if not keys and not service.is_local:
            typer.secho("Anyone who can reach this address can use the model. --api-key guards it.", fg="red", err=True)
        typer.echo(f"Serving {model} with a context of {engine.context} tokens at {service.url}", err=True)
        service.run()


def _variables(text: str) -> dict[str, Any]:
    from warpsmith.chat.model import check_reserved

    try:
        variables = json.loads(text)
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        example = '{"enable_thinking": false}'
        raise ArgumentError(f"--chat-template-kwargs is {shown(text)}; it should be a JSON object, such as {example}")
    check_reserved(variables)
    return variables


def _log_to_stderr() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("warpsmith.server")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
