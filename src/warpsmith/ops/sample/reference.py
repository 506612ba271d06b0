"""Sampling in plain PyTorch: the specification and the CPU back end."""

import torch

from warpsmith.ops.sample.settings import NO_TOKEN, Drafts, Ranking, Rows, Settings

_LARGEST = torch.finfo(torch.float32).max


def run(
    logits: torch.Tensor, rows: Rows, counts: torch.Tensor, allowed: torch.Tensor | None, drafts: Drafts | None
) -> None:
    """`draw`, or with no drafts `sample`."""
    positions = drafts.positions if drafts else rows.positions[:, None]
    for sequence, each in enumerate(positions.tolist()):
        own, counted = rows.view(slice(sequence, sequence + 1)), counts[sequence : sequence + 1]
        if len(each) > 1:  # a copy moves on through the drafts
            own, counted = Rows(*(tensor.clone() for tensor in own)), counted.clone()
        for index, position in enumerate(each):
            if position < 0:
                break
            if drafts and index:
                advance(own, counted, 0, int(drafts.tokens[sequence, index]), position)
            row = sequence * len(each) + index
            token = _choose(logits[row], own, counted[0], position, None if allowed is None else allowed[row])
            if drafts:
                drafts.drawn[row] = token
            else:
                advance(own, counted, 0, token, position + 1)


def advance(rows: Rows, counts: torch.Tensor, row: int, token: int, position: int) -> None:
    rows.tokens[row], rows.positions[row] = token, -1 if token == NO_TOKEN else position
    settings = Settings.unpack(rows.settings[row].tolist())
    if token != NO_TOKEN and settings.penalty != 1:
        rows.seen[row, token // 8] |= 1 << token % 8
    if token != NO_TOKEN and settings.counted:
        counts[row, token] += 1


def _choose(logits: torch.Tensor, row: Rows, counts: torch.Tensor, position: int, allowed: torch.Tensor | None) -> int:
    if not 0 < logits.abs().max() <= _LARGEST:
        return NO_TOKEN
    settings = Settings.unpack(row.settings[0].tolist())
    scores = score(logits, row.seen[0], counts, settings)
    if allowed is not None:
        scores = scores.where(_bits(allowed, len(scores)), -_LARGEST)
    if settings.temperature == 0:
        return int(scores.argmax())
    kept = survivors(scores, settings)
    return int(kept[(scores[kept] + gumbel_noise(settings.seed, position, kept)).argmax()])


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
