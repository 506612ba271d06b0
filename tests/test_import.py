import os
import subprocess
import sys

# PyTorch comes first: what it does on import is its own affair.
WATCHED_IMPORT = """
import os, sys, torch

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("os.mkdir", "os.rename", "socket.", "subprocess.", "ctypes.dlopen")):
        print(event, arguments)

def touch_gpu(*arguments):
    print("asked for a GPU")

torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = touch_gpu
before = set(sys.modules)
sys.addaudithook(watch)
import warpsmith
for name in warpsmith.__all__:
    getattr(warpsmith, name)
for name in set(sys.modules) - before:
    if name.partition(".")[0] in ("cuda", "huggingface_hub", "matplotlib", "transformers"):
        print("imported", name)
"""


def test_importing_touches_no_gpu_writes_nothing_and_opens_no_connection(tmp_path):
    home = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME", "WARPSMITH_CACHE")}
    environment = os.environ | home | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-B", "-c", WATCHED_IMPORT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert not list(tmp_path.iterdir())
