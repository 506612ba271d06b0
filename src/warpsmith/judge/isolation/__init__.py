"""Untrusted code in a process of its own.

    judge ── warm process ── keeper ─┬─ bubblewrap, which holds a set of namespaces open
                                     └─ the job, which joins them, and whatever it starts

Without bubblewrap, the job confines itself with Landlock before it reads any untrusted code.

The warm process saves each job the import of PyTorch. A keeper lives as long as one job, and ends all that it began.
"""

from warpsmith.judge.isolation.fork_server import ForkServer, SandboxPolicy
from warpsmith.judge.isolation.linux import hide_memory
from warpsmith.judge.isolation.lock import device_lock
from warpsmith.judge.isolation.sandbox import Limits, Sandbox

__all__ = ["ForkServer", "Limits", "Sandbox", "SandboxPolicy", "device_lock", "hide_memory"]
