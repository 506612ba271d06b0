"""Proposing and accepting in plain Python: the specification and the CPU back end."""

from torch import Tensor

from warpsmith.ops.draft.layout import Plan, RoundBuffers
from warpsmith.ops.sample import NO_TOKEN, Rows
from warpsmith.ops.sample.reference import advance


def propose(rows: Rows, buffers: RoundBuffers) -> None:
    width, steps, new = buffers.tokens.shape[1], len(buffers.model_positions), buffers.tokens.new_tensor
    for row, (token, position) in enumerate(zip(rows.tokens.tolist(), rows.positions.tolist(), strict=True)):
        plan = Plan.unpack(buffers.plans[row].tolist())
        guess = plan.guess[position - plan.guess_start :] if position >= plan.guess_start else []
        by_model = not (0 < plan.guess_drafts < len(guess) and guess[0] == token)
        wanted = min(plan.model_drafts, steps) if by_model else plan.guess_drafts
        count = max(min(wanted, width - 1, plan.limit - 2 - position), 0) if position > 0 else 0
        drafts = [] if by_model else guess[1 : 1 + count]
        buffers.tokens[row] = new([token, *drafts, *[0] * (width - 1 - len(drafts))])
        buffers.positions[row] = new([position + index if index <= count else -1 for index in range(width)])
        buffers.model_positions[:, row] = new([position + i if by_model and i < count else -1 for i in range(steps)])
        buffers.outcomes[row, :2] = new([count, by_model])


def accept(rows: Rows, counts: Tensor, buffers: RoundBuffers) -> None:
    for row, (tokens, positions, drawn) in enumerate(zip(*(x.tolist() for x in buffers[2:5]), strict=True)):
        if positions[0] < 0:
            buffers.outcomes[row, 2:4] = buffers.outcomes.new_tensor([1, NO_TOKEN])
            continue
        ends, drafted = {NO_TOKEN, *Plan.unpack(buffers.plans[row].tolist()).end_tokens}, int(buffers.outcomes[row, 0])
        count = 1
        while count <= drafted and tokens[count] == drawn[count - 1] and tokens[count] not in ends:
            count += 1
        for token, position in zip(drawn[:count], positions, strict=False):
            advance(rows, counts, row, token, position + 1)
        buffers.outcomes[row, 2 : 3 + count] = buffers.outcomes.new_tensor([count, *drawn[:count]])
        buffers.positions[row, count:] = -1
