"""Warpsmith's MoE layer and attention inside transformers' models.

warpsmith.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="warpsmith", attn_implementation="warpsmith")
"""

from warpsmith.errors import WarpsmithError
from warpsmith.integrations import attention, experts, masks

NAME = "warpsmith"


def register() -> None:
    """Make "warpsmith" an `experts_implementation` and an `attn_implementation`. Calling it again does no harm."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise WarpsmithError(f"this needs transformers 5.17 or newer, but: {error}") from error
    ExpertsInterface.register(NAME, experts.forward)
    AttentionInterface.register(NAME, attention.forward)
    AttentionMaskInterface.register(NAME, masks.describe)
