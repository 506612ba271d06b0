"""The bubblewrap sandbox: Linux namespaces in which only the listed paths exist."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path


def open_namespaces(readable: Iterable[Path], writable: Iterable[Path], devices: Iterable[Path]) -> int:
    """Start an idle process under bubblewrap, for a job to join; returns its id. Killing it kills all inside."""
    command = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for option, paths in (("--ro-bind-try", readable), ("--bind", writable), ("--dev-bind-try", devices)):
        for path in paths:
            command += [option, str(path), str(path)]

    (reader, writer), (held, _never_closed) = os.pipe(), os.pipe()
    command += ["--remount-ro", "/", "--info-fd", str(writer), "sh", "-c", "echo; exec cat"]
    process = subprocess.Popen(command, stdin=held, stdout=subprocess.PIPE, stderr=subprocess.PIPE, pass_fds=[writer])
    os.close(writer)
    assert process.stdout is not None
    assert process.stderr is not None
    # Close the pipes now. The job inherits these objects, and would otherwise close their descriptors after the GPU
    # driver has reused the numbers.
    with process.stdout, process.stderr:
        if not process.stdout.readline():  # the echo comes once the mounts are in place
            raise OSError(process.stderr.read().decode(errors="replace").strip())
    return int(json.loads(os.read(reader, 1 << 16))["child-pid"])
