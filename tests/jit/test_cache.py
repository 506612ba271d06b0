import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from warpsmith.jit import cache


def fetch(builds, inputs=("source",)):
    def build():
        builds.append(1)
        return b"machine code" * 100

    return cache.fetch("kernel", inputs, build)


def test_an_entry_is_built_once(cache_folder):
    builds = []
    assert fetch(builds) == fetch(builds) == b"machine code" * 100
    assert len(builds) == len(list(cache_folder.iterdir())) == 1


def test_inputs_do_not_run_together():
    assert cache.fingerprint(["ab", "c"]) != cache.fingerprint(["a", "bc"])


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:10], lambda entry: entry[:-1], lambda entry: b"?" + entry[1:]],
)
def test_a_damaged_entry_is_built_again_and_mended(cache_folder, damage):
    builds = []
    right = fetch(builds)
    [entry] = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(builds) == fetch(builds) == right
    assert len(builds) == 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_folder_works_and_keeps_no_fragment(cache_folder, monkeypatch, code):
    def fail(path, content):
        if code == errno.ENOSPC:
            path.touch()
        raise OSError(code, os.strerror(code))

    builds = []
    stored = fetch(builds, ["stored"])
    monkeypatch.setattr(Path, "write_bytes", fail)  # permissions would not stop root
    assert fetch(builds, ["stored"]) == fetch(builds, ["new"]) == stored
    assert len(builds) == 2
    assert len(list(cache_folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made_works(cache_folder):
    cache_folder.write_text("a file in the way")
    assert fetch([]) == b"machine code" * 100


def test_where_the_folder_is(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("WARPSMITH_CACHE", "")
    assert cache.folder() == tmp_path / ".cache" / "warpsmith"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache.folder() == Path("/xdg/warpsmith")
    monkeypatch.setenv("WARPSMITH_CACHE", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"


# Forking pays for importing PyTorch once.
EIGHT_AT_ONCE = """
import multiprocessing
from warpsmith.jit import health, nvrtc, variant

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)

def work():
    barrier.wait()
    for _ in range(2):
        assert nvrtc.cubin(variant.Variant.of(health.PROBE, {}), "sm_80").startswith(b"\\x7fELF")

workers = [context.Process(target=work) for _ in range(8)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print([worker.exitcode for worker in workers])
"""


def test_eight_processes_compile_one_kernel_at_once(cache_folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", EIGHT_AT_ONCE], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == str([0] * 8), result.stderr
    assert [entry.suffix for entry in cache_folder.iterdir()] == [cache.SUFFIX]
