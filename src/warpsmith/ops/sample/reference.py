"""Sampling in plain PyTorch: the specification and the CPU back end."""

import torch

from warpsmith.ops.sample.settings import NO_TOKEN, Ranking, Rows, Settings

_LARGEST = torch.finfo(torch.float32).max


def sample(logits: torch.Tensor, rows: Rows, counts: torch.Tensor, allowed: torch.Tensor | None = None) -> None:
    for row, (position, packed) in enumerate(zip(rows.positions.tolist(), rows.settings.tolist(), strict=True)):
        if position < 0:
            continue
        if not 0 < logits[row].abs().max() <= _LARGEST:
            rows.tokens[row], rows.positions[row] = NO_TOKEN, -1
            continue
        settings = Settings.unpack(packed)
        scores = score(logits[row], rows.seen[row], counts[row], settings)
        if allowed is not None:
            scores = scores.where(_bits(allowed[row], len(scores)), -_LARGEST)
        if settings.temperature == 0:
            token = int(scores.argmax())
        else:
            kept = survivors(scores, settings)
            token = int(kept[(scores[kept] + gumbel_noise(settings.seed, position, kept)).argmax()])
        rows.tokens[row], rows.positions[row] = token, position + 1
        if settings.penalty != 1:
            rows.seen[row, token // 8] |= 1 << token % 8
        if settings.counted:
            counts[row, token] += 1


def top_logprobs(logits: torch.Tensor, drawn: torch.Tensor, ranking: Ranking) -> None:
    scores = logits.nan_to_num(-_LARGEST)
    likeliest = scores.argsort(dim=1, descending=True, stable=True)[:, : ranking.tokens.shape[1]]
    listed = torch.cat([drawn[:, None].clamp(min=0), likeliest], 1)
    ranking.logprobs.copy_(scores.double().log_softmax(1).gather(1, listed).clamp(min=-_LARGEST))
    ranking.tokens.copy_(likeliest)


def score(logits: torch.Tensor, seen: torch.Tensor, counts: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The logits after the penalties and the temperature, made finite. NaN counts as the lowest."""
    if settings.penalty != 1:
        penalized = torch.where(logits < 0, logits * settings.penalty, logits / settings.penalty)
        logits = torch.where(_bits(seen, len(logits)), penalized, logits)
    if settings.counted:
        logits = torch.where(counts > 0, logits - (settings.presence + settings.frequency * counts), logits)
    return (logits / settings.temperature if settings.temperature else logits).nan_to_num(-_LARGEST)


def survivors(scores: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The ids that pass top-k, top-p and min-p. Tokens with equal scores pass or fail together."""
    floor = scores.max() + settings.log_min_p
    ranked = scores
    if 0 < settings.top_k < len(scores):
        ranked = scores[scores >= scores.topk(settings.top_k).values[-1]]
        floor = floor.maximum(ranked.min())
    if settings.top_p < 1:
        ranked = ranked.sort(descending=True).values
        short = ranked.double().softmax(0).cumsum(0)[:-1] < settings.top_p
        floor = floor.maximum(ranked[short.sum()])
    return (scores >= floor).nonzero().flatten()


def gumbel_noise(seed: int, position: int, tokens: torch.Tensor) -> torch.Tensor:
    stream = _split_mix(torch.tensor(_signed(seed)), torch.tensor(position))
    uniform = (_shift_right(_split_mix(stream, tokens), 32).double() + 0.5) / 2**32
    return -torch.log(-torch.log1p(-uniform))


def _bits(mask: torch.Tensor, count: int) -> torch.Tensor:
    return (mask[:, None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten()[:count].bool()


def _split_mix(seed: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Output number `index` of the SplitMix64 generator, in int64 that wraps around."""
    bits = seed + (index + 1) * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: torch.Tensor, count: int) -> torch.Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits
