"""What a caller asks for, checked and made into a `Sequence`."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import torch

from warpsmith.checkpoint import ModelSpec
from warpsmith.engine.constraint import MinTokens
from warpsmith.engine.prompt_scores import PromptScores
from warpsmith.engine.sequence import LogitBias, Sequence
from warpsmith.errors import ArgumentError, shown
from warpsmith.ops.sample import MAX_ALTERNATIVES, Sampling

Prompt = str | Iterable[int]

_MAX_BIAS = 100


class Options(TypedDict, total=False):
    """The keywords of `add`, `generate`, `chat` and `stream`."""

    max_tokens: int | None  # 64; None runs to the end of the context
    min_tokens: int  # 0; no end token comes before so many others
    ignore_eos: bool  # False
    stop_token_ids: Collection[int] | None  # None; more end tokens
    temperature: float  # 0, which is greedy
    top_k: int  # 0, which keeps every token
    top_p: float  # 1
    min_p: float  # 0
    repetition_penalty: float  # 1; the prompt's tokens count
    presence_penalty: float  # 0; only the answer's tokens count
    frequency_penalty: float  # 0; the same
    logit_bias: Mapping[int, float] | None  # None; by token id, from -100 to 100
    seed: int | None  # None, which draws a new one for each prompt
    logprobs: int | None  # None; or how many alternatives to list beside each token's log-probability
    prompt_logprobs: int | None  # None; the same for the prompt's tokens
    cache_salt: str | None  # None; a request reuses only what requests with the same salt have cached


class Checked(NamedTuple):
    """`Options`, with their defaults."""

    max_tokens: int | None
    min_tokens: int
    ignore_eos: bool
    stop_token_ids: Any  # this and the next are checked against the vocabulary later
    logit_bias: Any
    logprobs: int | None
    prompt_logprobs: int | None
    cache_salt: str | None
    sampling: Sampling


def new_sequence(name: str, prompt: object, options: Options, spec: ModelSpec, context: int) -> Sequence:
    """A request for `EngineCore.add`, from a prompt of token ids that errors call `name`."""
    asked = check_options(options)
    tokens = check_tokens(name, prompt, spec.vocabulary)
    if len(tokens) >= context:
        raise ArgumentError(f"{name} has {len(tokens)} tokens; it should have fewer than the context, {context}", name)
    limit = min(len(tokens) + (asked.max_tokens or context), context)
    end_tokens = frozenset() if asked.ignore_eos else spec.end_tokens
    if asked.stop_token_ids is not None:
        end_tokens |= {*check_tokens("stop_token_ids", asked.stop_token_ids, spec.vocabulary, may_be_empty=True)}
    return Sequence(
        tokens,
        len(tokens),
        limit,
        end_tokens,
        asked.sampling,
        asked.logprobs,
        asked.cache_salt,
        logit_bias=_check_logit_bias(asked.logit_bias, spec.vocabulary),
        constraints=[MinTokens(asked.min_tokens, end_tokens)] if asked.min_tokens else [],
        prompt_scores=None if asked.prompt_logprobs is None else PromptScores(tokens, asked.prompt_logprobs),
    )


def check_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ArgumentError(f"{name} is {shown(value)}; it should be a positive integer or None", name)
    return int(value)


def check_tokens(name: str, tokens: object, vocabulary: int, *, may_be_empty: bool = False) -> list[int]:
    """A new list of the ids in `tokens`, which may also be an array or a tensor."""
    if isinstance(tokens, torch.Tensor | np.ndarray):
        tokens = tokens.tolist()
    if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
        raise ArgumentError(f"{name} is {shown(tokens)}; it should be a list of token ids", name)
    ids = list(tokens)
    if not (ids or may_be_empty):
        raise ArgumentError(f"{name} is empty; it should have at least one token", name)
    for index, token in enumerate(ids):
        if not _is_token(token, vocabulary):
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
    min_tokens = _check_up_to("min_tokens", settings.pop("min_tokens", None), max_tokens or 2**31) or 0
    logprobs = _check_up_to("logprobs", settings.pop("logprobs", None), MAX_ALTERNATIVES)
    prompt_logprobs = _check_up_to("prompt_logprobs", settings.pop("prompt_logprobs", None), MAX_ALTERNATIVES)
    stop_ids, bias = settings.pop("stop_token_ids", None), settings.pop("logit_bias", None)
    salt = settings.pop("cache_salt", None)
    if not isinstance(salt, str | None):
        raise ArgumentError(f"cache_salt is {shown(salt)}; it should be a string or None", "cache_salt")
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbits(64)
    sampling = Sampling(**settings)
    return Checked(max_tokens, min_tokens, ignore_eos, stop_ids, bias, logprobs, prompt_logprobs, salt, sampling)


def _check_up_to(name: str, value: object, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= most:
        raise ArgumentError(f"{name} is {shown(value)}; it should be None or an integer from 0 to {most}", name)
    return int(value)


def _check_logit_bias(bias: object, vocabulary: int) -> LogitBias | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise ArgumentError(f"logit_bias is {shown(bias)}; it should map token ids to numbers", "logit_bias")
    for token, value in bias.items():
        if not _is_token(token, vocabulary):
            message = f"logit_bias has the key {shown(token)}; it should be a token id from 0 to {vocabulary - 1}"
            raise ArgumentError(message, "logit_bias")
        if isinstance(value, bool) or not isinstance(value, Real) or not -_MAX_BIAS <= cast(float, value) <= _MAX_BIAS:
            wanted = f"a number from -{_MAX_BIAS} to {_MAX_BIAS}"
            raise ArgumentError(f"logit_bias[{token}] is {shown(value)}; it should be {wanted}", "logit_bias")
    return LogitBias(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)) if bias else None


def _is_token(token: object, vocabulary: int) -> bool:
    return (type(token) is int or isinstance(token, np.integer)) and 0 <= int(token) < vocabulary
