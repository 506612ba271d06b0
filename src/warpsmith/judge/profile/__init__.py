"""Why a kernel is slow. A profile is measured in the solution's process, so it is advice and ranks nothing."""

from warpsmith.judge.profile.report import Profile

__all__ = ["Profile"]
