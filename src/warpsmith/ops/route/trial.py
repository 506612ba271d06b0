"""The self-check of `route`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Inputs
from warpsmith.ops.route.routing import Routing, reference

TOKENS = 35
_NUDGE = 1e-3  # of a logit, far more than a kernel errs by


def checked(
    gpu: jit.Gpu, choose: Callable[[Tensor, Routing], tuple[Tensor, Tensor]], logits: Tensor, routing: Routing
) -> jit.Gpu:
    experts, dtype = logits.shape[1], logits.dtype

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> tuple[Tensor, Tensor]:
        host = inputs.on_cpu()
        name = "selection_bias" if routing.selection_bias is not None else "expert_scales"
        table = None if getattr(routing, name) is None else host.factors(experts) / 10
        rule, drawn = replace(routing, **{name: table}), host.normal(TOKENS, experts, dtype=dtype)  # type: ignore[arg-type]
        if routing.selection_bias is not None or routing.groups:  # sums of scores may nearly tie, and round either way
            nudge = host.normal(TOKENS, experts, deviation=_NUDGE)
            below, above = (reference(drawn + sign * nudge, rule)[0] for sign in (-1, 1))
            drawn[(below != above).any(1)] = torch.linspace(-2, 2, experts).to(dtype)
        rule = replace(routing, **{name: None if table is None else table.to(inputs.device)})  # type: ignore[arg-type]
        return (choose if gpu else reference)(drawn.to(inputs.device), rule)

    key = "route", routing.constants(dtype, experts)
    return selfcheck.passing("route", gpu, logits.device, lambda _: key, selfcheck.against_reference(run))
