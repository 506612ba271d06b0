"""Linear layers: the public `linear`, and the engine's `project`, which fuses a norm and a residual into it."""

from warpsmith.ops.linear.api import Stack, linear, project, project_and_score

__all__ = ["Stack", "linear", "project", "project_and_score"]
