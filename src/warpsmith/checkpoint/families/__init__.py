"""How each family's config.json describes a model, and what it means by leaving a key out.

The defaults are those of transformers. Sizes have none: a guessed size can only fail later, less clearly.
"""

from warpsmith.checkpoint.families import classic, deepseek, gemma, gpt_oss, qwen

FAMILIES = dict(
    sorted((classic.FAMILIES | deepseek.FAMILIES | gemma.FAMILIES | gpt_oss.FAMILIES | qwen.FAMILIES).items())
)
