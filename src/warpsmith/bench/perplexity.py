"""How well a model predicts a text, and how far its predictions are from those of a reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import progress
from warpsmith.chat import Engine
from warpsmith.errors import ArgumentError, NumericalError

_ROWS = 32  # of logits at a time, in FP64


class Window(NamedTuple):
    tokens: list[int]
    scored: int  # how many, at its end


@dataclass(frozen=True)
class Scores:
    """A value for each token that was scored. All but the first field need a reference."""

    loss: Tensor  # minus the token's log-probability
    reference_loss: Tensor | None = None
    divergence: Tensor | None = None  # KL(reference ‖ model), in nats
    same_top: Tensor | None = None  # 1 where both find the same token the likeliest

    def figures(self) -> dict[str, float]:
        """Each `_error` is a standard error, with the tokens taken as independent."""
        figures = {"tokens": len(self.loss), **_exp_of_mean("perplexity", self.loss)}
        if self.reference_loss is None or self.divergence is None or self.same_top is None:
            return figures
        ordered = self.divergence.sort().values
        return {
            **figures,
            **_exp_of_mean("reference_perplexity", self.reference_loss),
            **_exp_of_mean("perplexity_ratio", self.loss - self.reference_loss),
            **_mean("kl_divergence", self.divergence),
            "kl_divergence_99": float(ordered[math.ceil(0.99 * len(ordered)) - 1]),
            **_mean("top_token_agreement", self.same_top),
        }


def score(engine: Engine, reference: Engine | None, text: str, window: int) -> Scores:
    tokens, start = _tokenize(engine, text)
    if reference is not None and _tokenize(reference, text)[0] != tokens:
        raise ArgumentError("the model of --against makes other tokens of this text; both should have one vocabulary")
    if (total := len(start) + len(tokens) - 1) < 2:
        raise ArgumentError("the text is too short to score; it should have at least three tokens")
    parts: list[Tensor] = []
    with progress.task(f"Scoring {total:,} tokens", total) as advance:
        for one in windows(tokens, start, window):
            parts.append(_score_window(one, engine) if reference is None else _compare(one, engine, reference))
            advance(one.scored)
    if not (values := torch.cat(parts, 1)).isfinite().all():
        raise NumericalError("a model's logits on this text are NaN or infinite. Its weights may be damaged")
    return Scores(*values)


def windows(tokens: list[int], start: list[int], size: int) -> Iterator[Window]:
    """Windows that overlap by half and each begin with `start`. Every token that follows another is scored once."""
    room, done = size - len(start), 0 if start else 1
    while done < len(tokens):
        end = min(max(room, done + room // 2), len(tokens))
        yield Window(start + tokens[max(0, end - room) : end], end - done)
        done = end


def _tokenize(engine: Engine, text: str) -> tuple[list[int], list[int]]:
    """The text's tokens, and the start token if the model wants one before any text."""
    assert engine.tokenizer is not None
    plain, whole = (engine.tokenizer.encode("a", special=special) for special in (False, True))
    return engine.tokenizer.encode(text, special=False), whole[: whole.index(plain[0])]


def _score_window(window: Window, engine: Engine) -> Tensor:
    return torch.cat([_loss(logprobs, targets) for logprobs, targets in _predictions(window, engine)])[None]


def _compare(window: Window, engine: Engine, reference: Engine) -> Tensor:
    """The fields of `Scores`, as rows. Converters pad a vocabulary differently, so only its common part is compared."""
    width = min(engine.core.spec.vocabulary, reference.core.spec.vocabulary)
    pairs = zip(_predictions(window, engine, width), _predictions(window, reference, width), strict=True)
    parts = []
    for (ours, targets), (theirs, _) in pairs:
        divergence = (theirs.exp() * (theirs - ours)).sum(1)  # Σ p · (log p - log q)
        same_top = (ours.argmax(1) == theirs.argmax(1)).double()
        parts.append(torch.stack([_loss(ours, targets), _loss(theirs, targets), divergence, same_top]))
    return torch.cat(parts, 1)


def _predictions(window: Window, engine: Engine, width: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """The log-probabilities in the place of each scored token, and that token, some rows at a time."""
    logits = engine.logits(window.tokens[:-1])[-window.scored :, :width]
    targets = torch.tensor(window.tokens[-window.scored :])
    for rows, tokens in zip(torch.split(logits, _ROWS), torch.split(targets, _ROWS), strict=True):
        yield rows.double().log_softmax(1), tokens


def _loss(logprobs: Tensor, targets: Tensor) -> Tensor:
    return -logprobs.gather(1, targets[:, None])[:, 0]


def _mean(name: str, values: Tensor) -> dict[str, float]:
    return {name: float(values.mean()), f"{name}_error": float(values.std()) / math.sqrt(len(values))}


def _exp_of_mean(name: str, values: Tensor) -> dict[str, float]:
    value = float(values.mean().exp())
    return {name: value, f"{name}_error": value * _mean(name, values)[f"{name}_error"]}
