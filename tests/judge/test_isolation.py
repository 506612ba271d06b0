"""What a solution can cost: one verdict, and nothing more."""

import fcntl
import os
import time
import uuid

import psutil
import pytest

from tests.judge.cases import assert_status, python, write_problem
from warpsmith.judge import Limits
from warpsmith.judge.isolation import allowlist, device_lock, lock


def living(name):
    return [
        p for p in psutil.process_iter(["name", "status"]) if p.info["name"] == name and p.info["status"] != "zombie"
    ]


def daemon(name):
    """Source that starts a process in a session of its own, with no parent, and waits until it has its name."""
    return f"""
        named, naming = os.pipe()
        if not os.fork():
            os.setsid()
            if not os.fork():
                import ctypes
                ctypes.CDLL(None).prctl(15, b"{name}")
                os.write(naming, b"!")
                time.sleep(600)
            os._exit(0)
        os.read(named, 1)
    """


def test_a_crash_costs_one_workload(judge, tmp_path):
    source = """
        def run(x, weight):
            if len(x) == 1:
                os.abort()
            return torch.tanh(x) * weight
    """
    crashed, passed = judge.check(write_problem(tmp_path, rows=(1, 2)), python(source))
    assert_status(crashed, "RUNTIME_ERROR", "signal 6")
    assert_status(passed, "PASSED")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "status"),
    [("x[torch.full((1,), 1 << 30, device=x.device)]", "RUNTIME_ERROR"), ("torch.cuda._sleep(1 << 50)", "TIMEOUT")],
    ids=["fault", "hang"],
)
def test_the_gpu_outlives_a_bad_kernel(judge, verdict_on, monkeypatch, body, status):
    with monkeypatch.context() as patch:
        patch.setattr(judge, "limits", Limits(seconds=2 if status == "TIMEOUT" else 60))
        assert_status(verdict_on(f"def run(x, weight): {body}; return x"), status)
    assert_status(verdict_on("run = work"), "PASSED")


def test_a_hang_is_ended_with_its_daemons(judge, verdict_on, either_sandbox, monkeypatch):
    name = uuid.uuid4().hex[:12]
    monkeypatch.setattr(judge, "limits", Limits(seconds=1))
    verdict = verdict_on(daemon(name) + "\n        def run(x, weight): time.sleep(600)")
    assert_status(verdict, "TIMEOUT", "limit of 1 seconds")
    assert not living(name)


def test_daemons_are_stopped_between_turns_and_killed_at_the_end(verdict_on, either_sandbox, monkeypatch):
    from warpsmith.judge.draw import Draw

    name, stopped, check = uuid.uuid4().hex[:12], [], Draw.check

    def look_and_check(*arguments):
        [process] = living(name)
        deadline = time.monotonic() + 10  # a signal takes effect when its process next gets a core
        while process.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
            time.sleep(0.001)
        stopped.append(process.status() == psutil.STATUS_STOPPED)
        return check(*arguments)

    monkeypatch.setattr(Draw, "check", look_and_check)
    verdict = verdict_on(daemon(name) + "\n        def run(x, weight): return x")
    assert_status(verdict, "INCORRECT_NUMERICAL")
    assert stopped == [True]
    assert not living(name)
    assert any("no sandbox" in note for note in verdict.notes) == (either_sandbox is None)


def test_one_allocation_past_the_memory_limit(judge, verdict_on, monkeypatch):
    monkeypatch.setattr(judge, "limits", Limits(memory_bytes=4 << 30))
    assert_status(verdict_on("def run(x, weight): bytearray(5 << 30)"), "RUNTIME_ERROR", "MemoryError")


def test_many_processes_share_the_memory_limit(judge, verdict_on, monkeypatch):
    if judge.device.type == "cuda":
        pytest.skip("the GPU's libraries need more memory than a test should fill")
    monkeypatch.setattr(judge, "limits", Limits(memory_bytes=1 << 30))
    verdict = verdict_on("""
        def run(x, weight):
            os.fork(), os.fork()
            kept = b"x" * (300 << 20)
            time.sleep(600)
    """)
    assert_status(verdict, "RUNTIME_ERROR", "memory limit of 1 GiB")


def test_a_flood_of_output_is_cut(verdict_on):
    verdict = verdict_on("def run(x, weight): print('first', 'x' * 10_000_000); raise ValueError('last')")
    assert verdict.log.startswith("first")
    assert verdict.log.rstrip().endswith("last")
    assert len(verdict.log) < 20_000


def test_only_listed_variables_reach_a_solution(verdict_on, monkeypatch):
    monkeypatch.setenv("CUDA_REGISTRY_TOKEN", "secret")
    assert "secret" not in allowlist.environment().values()
    verdict = verdict_on("def run(x, weight): raise LookupError(' '.join(os.environ))")
    assert_status(verdict, "RUNTIME_ERROR", "PYTHONPATH")
    assert "PYTEST" not in verdict.reason


def test_the_judge_outlives_its_fork_server(judge, verdict_on):
    judge._fork_server._process.kill()
    judge._fork_server._process.wait()
    assert_status(verdict_on("def run(x, weight): return x"), "INCORRECT_NUMERICAL")


@pytest.mark.parametrize(("exclusive", "others_may_share"), [(True, False), (False, True)])
def test_a_timing_has_the_device_to_itself(tmp_path, monkeypatch, exclusive, others_may_share):
    def free(kind):
        descriptor = os.open(tmp_path / "warpsmith-gpu.lock", os.O_RDONLY)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            os.close(descriptor)
        return True

    monkeypatch.setattr(lock, "FOLDER", tmp_path)
    with device_lock("gpu", exclusive):
        assert (free(fcntl.LOCK_EX), free(fcntl.LOCK_SH)) == (False, others_may_share)
    assert free(fcntl.LOCK_EX)


def test_a_program_on_the_path_keeps_its_libraries_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    seen = {path for path in allowlist._software() if path.is_relative_to(tmp_path)}
    assert seen == {tmp_path / "bin", tmp_path / "lib"}


def test_a_solution_that_starts_a_compiler_keeps_its_descriptors(verdict_on, either_sandbox):
    """An object that the fork inherited would close numbers that are by then another file's, or the GPU's."""
    verdict = verdict_on("""
        import subprocess
        from pathlib import Path
        def descriptors():
            return {path.name for path in Path("/proc/self/fd").iterdir() if path.exists()}
        spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(64)]
        before = descriptors()
        subprocess.run(["true"], check=True)
        gc.collect()
        assert before <= descriptors()
        run = work
    """)
    assert_status(verdict, "PASSED")
