"""What a caller asks for, checked and made into a `Sequence`."""

import secrets
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from warpsmith.checkpoint import ModelSpec
from warpsmith.engine.sequence import Sequence
from warpsmith.errors import ArgumentError, shown
from warpsmith.ops.sample import MAX_ALTERNATIVES, Sampling

Prompt = str | Iterable[int]


class Options(TypedDict, total=False):
    """The keywords of `add`, `generate`, `chat` and `stream`."""

    max_tokens: int | None  # 64; None runs to the end of the context
    ignore_eos: bool  # False
    temperature: float  # 0, which is greedy
    top_k: int  # 0, which keeps every token
    top_p: float  # 1
    min_p: float  # 0
    repetition_penalty: float  # 1; the prompt's tokens count
    presence_penalty: float  # 0; only the answer's tokens count
    frequency_penalty: float  # 0; the same
    seed: int | None  # None, which draws a new one for each prompt
    logprobs: int | None  # None; or how many alternatives to list beside each token's log-probability
    cache_salt: str | None  # None; a request reuses only what requests with the same salt have cached


class Checked(NamedTuple):
    """`Options`, with their defaults."""

    max_tokens: int | None
    ignore_eos: bool
    logprobs: int | None
    cache_salt: str | None
    sampling: Sampling


def new_sequence(name: str, prompt: object, options: Options, spec: ModelSpec, context: int) -> Sequence:
    """A request for `EngineCore.add`, from a prompt of token ids that errors call `name`."""
    max_tokens, ignore_eos, top_logprobs, salt, sampling = check_options(options)
    tokens = check_tokens(name, prompt, spec.vocabulary)
    if len(tokens) >= context:
        raise ArgumentError(f"{name} has {len(tokens)} tokens; it should have fewer than the context, {context}", name)
    limit = min(len(tokens) + (max_tokens or context), context)
    end_tokens = frozenset() if ignore_eos else spec.end_tokens
    return Sequence(tokens, len(tokens), limit, end_tokens, sampling, top_logprobs, salt)


def check_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ArgumentError(f"{name} is {shown(value)}; it should be a positive integer or None", name)
    return int(value)


def check_tokens(name: str, tokens: object, vocabulary: int) -> list[int]:
    """A new list of the ids in `tokens`, which may also be an array or a tensor."""
    if isinstance(tokens, torch.Tensor | np.ndarray):
        tokens = tokens.tolist()
    if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
        raise ArgumentError(f"{name} is {shown(tokens)}; it should be a list of token ids", name)
    ids = list(tokens)
    if not ids:
        raise ArgumentError(f"{name} is empty; it should have at least one token", name)
    for index, token in enumerate(ids):
        if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < vocabulary:
            wanted = f"a token id from 0 to {vocabulary - 1}"
            raise ArgumentError(f"{name}[{index}] is {shown(token)}; it should be {wanted}", name)
    return list(map(int, ids))


def check_options(options: Options) -> Checked:
    known = Options.__annotations__.keys()
    if unknown := options.keys() - known:
        raise ArgumentError(f"{min(unknown)} is not an option; the options are {', '.join(known)}")
    settings: dict[str, Any] = dict(options)
    max_tokens = check_count("max_tokens", settings.pop("max_tokens", 64))
    ignore_eos = settings.pop("ignore_eos", False)
    if not isinstance(ignore_eos, bool):
        raise ArgumentError(f"ignore_eos is {shown(ignore_eos)}; it should be True or False", "ignore_eos")
    logprobs = settings.pop("logprobs", None)
    if logprobs is not None and (
        isinstance(logprobs, bool) or not isinstance(logprobs, Integral) or not 0 <= int(logprobs) <= MAX_ALTERNATIVES
    ):
        raise ArgumentError(
            f"logprobs is {shown(logprobs)}; it should be None or an integer from 0 to {MAX_ALTERNATIVES}", "logprobs"
        )
    salt = settings.pop("cache_salt", None)
    if not isinstance(salt, str | None):
        raise ArgumentError(f"cache_salt is {shown(salt)}; it should be a string or None", "cache_salt")
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbits(64)
    return Checked(max_tokens, ignore_eos, None if logprobs is None else int(logprobs), salt, Sampling(**settings))
