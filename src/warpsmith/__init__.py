"""Mixture-of-experts language models on one GPU, at the limit of its memory system."""

from warpsmith.errors import WarpsmithError

__all__ = ["WarpsmithError"]
