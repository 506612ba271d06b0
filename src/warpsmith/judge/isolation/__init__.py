"""Isolation of untrusted code in a separate process.

    judge ── fork server ── supervisor ─┬─ bubblewrap, which holds a set of namespaces open
                                        └─ the job, which joins them, and whatever it starts

Without bubblewrap, the job confines itself with Landlock before it reads any untrusted code.

The fork server imports PyTorch once for all jobs. A supervisor lives as long as one job, and then kills every process
that the job started.
"""

from warpsmith.judge.isolation.fork_server import ForkServer, SandboxPolicy
from warpsmith.judge.isolation.linux import hide_memory
from warpsmith.judge.isolation.lock import device_lock
from warpsmith.judge.isolation.sandbox import Limits, Sandbox

__all__ = ["ForkServer", "Limits", "Sandbox", "SandboxPolicy", "device_lock", "hide_memory"]
