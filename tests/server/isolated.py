"""For scripts that run other people's clients, some of which call their makers if they can."""

import logging
import os
import socket
import subprocess
import sys


def leave_the_network(module):
    """Starts the script again in a network namespace that has only loopback, and shows the server's log."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inner = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe("unshare", ["unshare", "-rn", *inner], os.environ | {"HF_HUB_OFFLINE": "1"})
    logging.basicConfig(format="%(message)s")
    logging.getLogger("warpsmith.server").setLevel(logging.INFO)


def run_bare(command, folder, variables):
    """Runs a command in `folder`/work, with an empty home and no environment but `variables`."""
    for name in "home", "work":
        (folder / name).mkdir(parents=True, exist_ok=True)
    variables = {"HOME": folder / "home", "PATH": "/usr/bin:/bin", **variables}
    whole = ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), *command]
    return subprocess.run(
        whole, cwd=folder / "work", stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )
