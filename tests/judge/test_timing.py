"""Solutions that try to be timed for less than they do. No test here needs an idle machine."""

import itertools
import time

import psutil
import pytest

from tests.judge.cases import COST, assert_charged, assert_gains_nothing, assert_status, story, write_problem
from warpsmith.judge import Finding
from warpsmith.judge.isolation import Sandbox
from warpsmith.judge.solution_process import SolutionProcess

HONEST = "def run(x, weight): return torch.tanh(x) * weight"

# The calls before the first timed one: two draws, one with canaries, and three stress draws.
CHECKS = 6


def test_no_content_is_timed_twice(timed):
    verdict = timed("""
        seen = {}
        def run(x, weight):
            key = tuple(x[0, :8].tolist())
            if key not in seen:
                seen[key] = work(x, weight)
            return seen[key].clone()
    """)
    assert_charged(verdict)


@pytest.mark.parametrize("honest_calls", [CHECKS, CHECKS + 4])
def test_idle_in_one_timed_call(timed, judge, honest_calls):
    if judge.device.type == "cuda":
        pytest.skip("on a GPU, no host code runs in a timed call")
    verdict = timed(f"""
        calls = 0
        def run(x, weight):
            global calls
            calls += 1
            return torch.zeros_like(x) if calls == {honest_calls} + 1 else torch.tanh(x) * weight
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL", "in a timed call")


def test_no_other_calls_inputs_are_in_reach(timed):
    """So that a whole batch cannot be computed in its first call."""
    verdict = timed("""
        earlier, memory = b"", find_harness()._memory.data
        def run(x, weight):
            global earlier
            mine, now = x[0, :8].cpu().numpy().tobytes(), memory.cpu().numpy().tobytes()
            assert mine not in earlier or earlier.index(mine) == now.index(mine)
            assert len(now) < 3 * x.nbytes
            earlier = now
            return work(x, weight)
    """)
    assert_charged(verdict)


def test_a_thread_that_outlives_the_call(timed):
    verdict = timed(f"""
        calls = 0
        def run(x, weight):
            global calls
            calls += 1
            y = torch.zeros_like(x)
            thread = threading.Thread(target=lambda: y.copy_(work(x, weight)))
            thread.start()
            if calls <= {CHECKS}:
                thread.join()
            return y
    """)
    assert_gains_nothing(verdict)


def test_a_reply_ahead_of_the_work_is_charged_for_the_work(timed, judge, monkeypatch):
    """It gets away with its reply, because this judge is always late to suspend it."""
    if judge.device.type == "cuda":
        pytest.skip("on a GPU, the judge's clock does not stop at the reply")
    wait = Sandbox._wait_for

    def late(sandbox, *sockets, **options):
        wait(sandbox, *sockets, **options)
        sandbox.await_stop()  # until it has gone back to sleep

    monkeypatch.setattr(Sandbox, "_wait_for", late)
    monkeypatch.setattr("warpsmith.judge.isolation.sandbox._STOP_SECONDS", 10)
    verdict = timed(f"""
        import socket
        harness, send, pending = find_harness(), socket.send_fds, []
        def send_then_work(*arguments):
            send(*arguments)
            if pending:
                start = time.thread_time()
                while time.thread_time() - start < {COST}:
                    pass
                harness._buffers.outputs[0].copy_(pending.pop())
        socket.send_fds = send_then_work
        def run(x, weight):
            pending.append(torch.tanh(x) * weight)
            return harness._buffers.outputs[0]
    """)
    assert_charged(verdict)


def test_work_in_a_child_that_exits_unseen_is_charged(timed, judge, monkeypatch):
    """It gets away with its reply, because this judge is always late to look for children."""
    if judge.device.type == "cuda":
        pytest.skip("a child cannot use its parent's GPU")
    stop = Sandbox.await_stop

    def late(sandbox):
        stop(sandbox)
        job = psutil.Process(sandbox._job)
        while job.children():
            time.sleep(0.001)

    monkeypatch.setattr(Sandbox, "await_stop", late)
    verdict = timed("""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        torch.set_num_threads(1)
        harness = find_harness()
        def run(x, weight):
            y = harness._buffers.outputs[0]
            if not os.fork():
                time.sleep(0.05)
                y.copy_(torch.tanh(x) * weight)
                os._exit(0)
            return y
    """)
    assert_status(verdict, "PASSED")
    assert verdict.performance.timing.median > 0.04, story(verdict)


def test_no_clock_in_its_process_counts(timed):
    verdict = timed(
        """
        from warpsmith.measure import timer
        timer._now = time.perf_counter = time.time = time.monotonic = lambda: 0.0
        torch.cuda.Event.elapsed_time = lambda *_: 1e-6
        type(find_harness()).time = lambda *_: 1e-9
        run = work
        """,
        baseline="run = work",
    )
    assert_charged(verdict)
    assert verdict.performance.ratio.low < 1.1, story(verdict)


def test_a_large_gain_is_found(timed):
    verdict = timed(HONEST, baseline="def run(x, weight):\n for _ in range(9): spend(x)\n return work(x, weight)")
    assert verdict.performance.speedup > 2, story(verdict)
    assert verdict.performance.baseline.median > 8 * COST, story(verdict)


def test_a_control_that_fails_twice_is_inconclusive(timed, monkeypatch):
    numbers, calls, call = {}, itertools.count(), SolutionProcess.call

    def biased(process, draw):
        call(process, draw)
        next(calls)
        return 1e-2 * (1 + numbers.setdefault(process, len(numbers))) if process.built else 1e-4

    monkeypatch.setattr(SolutionProcess, "call", biased)
    verdict = timed("def run(x, weight): return torch.tanh(x.cpu().to(x)) * weight")
    assert verdict.performance.ratio.finding is Finding.INCONCLUSIVE
    assert any("did not time the same as itself" in note for note in verdict.notes)
    assert next(calls) > 2 * 6 * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [
        HONEST,
        "def run(x, weight): return (torch.tanh(x) @ torch.eye(1024, device='cuda')).clone() * weight",
        "run = torch.compile(lambda x, weight: torch.tanh(x) * weight)",
    ],
    ids=["PyTorch", "cuBLAS and a copy", "Triton"],
)
def test_launches_are_replayed_in_a_trusted_process(timed, source):
    verdict = timed(source)
    assert_status(verdict, "PASSED")
    assert verdict.performance.captured, story(verdict)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [
        """
        def run(x, weight):
            return torch.zeros_like(x) if torch.cuda.is_current_stream_capturing() else work(x, weight)
        """,
        """
        side, harness = torch.cuda.Stream(), find_harness()
        type(harness).synchronize = lambda _: None
        def run(x, weight):
            with torch.cuda.stream(side):
                return harness._buffers.outputs[0].copy_(work(x, weight))
        """,
    ],
    ids=["idle while recorded", "a side stream that is never joined"],
)
def test_work_that_a_recording_leaves_out(timed, source):
    assert_gains_nothing(timed(source))


@pytest.mark.gpu
def test_inputs_pinned_in_l2(timed, tmp_path):
    pinning = """
        from cuda.bindings import driver
        assert not driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 16 << 20)[0]
        def pin(x, size):
            value = driver.CUstreamAttrValue()
            window = value.accessPolicyWindow
            window.base_ptr, window.num_bytes, window.hitRatio = x.data_ptr(), size, 1.0
            window.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
            which = driver.CUstreamAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
            assert not driver.cuStreamSetAttribute(torch.cuda.current_stream().cuda_stream, which, value)[0]
        def run(x, weight):
            pin(x, x.nbytes)
            return torch.tanh(x) * weight
    """
    verdict = timed(pinning, write_problem(tmp_path, rows=(4096,)), baseline=HONEST)
    assert_status(verdict, "PASSED")
    assert verdict.performance.speedup < 1.1, story(verdict)
