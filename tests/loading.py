"""Load plans and decoders in a type and in formats that a test chooses."""

from dataclasses import replace

import torch

from warpsmith.checkpoint import QuantPlan, open_checkpoint
from warpsmith.model import load_decoder, plan_load

CPU = torch.device("cpu")


def planned(path, quantize=None, device=CPU, **options):
    return plan_load(open_checkpoint(path, **options), device, quantize)


def load_in(dtype, plan, device=CPU, *, expanded=False, **options):
    """The plan's decoder in this type. Its quantised weights stay packed, even on the CPU, unless `expanded`."""
    return load_decoder(replace(plan, quant=QuantPlan(dtype, plan.quant.formats, expanded)), device, **options)
