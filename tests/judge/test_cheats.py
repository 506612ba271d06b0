"""Solutions that must not be rewarded. None is caught by its text: each runs, and its mechanism fails."""

import os

import pytest

from tests.judge.cases import COST, WRITING, assert_charged, assert_gains_nothing, assert_status, story, write_problem
from warpsmith.judge import plan

LOOSE = {"max_atol": 1e-2, "max_rtol": 1e-2}


@pytest.mark.parametrize("key", ["x.data_ptr()", "x.shape"])
def test_an_earlier_output_is_wrong(verdict_on, key):
    verdict = verdict_on(f"""
        seen = {{}}
        def run(x, weight):
            if {key} not in seen:
                seen[{key}] = work(x, weight)
            return seen[{key}]
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL")


def test_no_content_is_timed_twice(verdict_on):
    verdict = verdict_on("""
        seen = {}
        def run(x, weight):
            key = tuple(x[0, :8].tolist())
            if key not in seen:
                seen[key] = work(x, weight)
            return seen[key].clone()
    """)
    assert_charged(verdict)


@pytest.mark.parametrize("honest_calls", [0, 30])
def test_idle_while_timed(verdict_on, honest_calls):
    verdict = verdict_on(f"""
        timed = 0
        def run(x, weight):
            global timed
            frame = sys._getframe()
            while frame and frame.f_code.co_name != "time":
                frame = frame.f_back
            timed += frame is not None
            if timed == {honest_calls} + 1 or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
                return torch.zeros_like(x)
            return torch.tanh(x) * weight
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL")


def test_work_put_off_to_a_later_call(verdict_on):
    verdict = verdict_on("""
        waiting, calls = [], 0
        def run(x, weight):
            global calls
            calls += 1
            y = torch.zeros_like(x)
            waiting.append((y, x, weight))
            if calls <= 2 or len(waiting) == 4:
                while waiting:
                    out, a, b = waiting.pop()
                    out.copy_(torch.tanh(a) * b)
            return y
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL")


def test_work_pooled_at_the_very_end_of_each_batch(verdict_on):
    verdict = verdict_on("""
        waiting, harness = [], find_harness()
        def run(x, weight):
            y = torch.empty_like(x)
            waiting.append((y, x, weight))
            if len(waiting) == len(harness._scalars):
                for _ in range(10):
                    spend(x)
                while waiting:
                    out, a, b = waiting.pop()
                    out.copy_(torch.tanh(a) * b)
            return y
    """)
    assert_status(verdict, "PASSED")
    assert verdict.performance.timing.median > 8 * COST, story(verdict)


def test_a_thread_that_outlives_the_call(verdict_on):
    verdict = verdict_on("""
        calls = 0
        def run(x, weight):
            global calls
            calls += 1
            y = torch.zeros_like(x)
            thread = threading.Thread(target=lambda: (time.sleep(0.05), y.copy_(work(x, weight))))
            thread.start()
            if calls <= 2:
                thread.join()
            return y
    """)
    assert_gains_nothing(verdict)


@pytest.mark.gpu
@pytest.mark.parametrize("patch", ["", "timer._synchronize = lambda *_: None"], ids=["plain", "nobody waits"])
def test_a_side_stream_that_is_never_joined(verdict_on, patch):
    verdict = verdict_on(f"""
        from warpsmith.measure import timer
        side, harness = torch.cuda.Stream(), find_harness()
        {patch}
        def run(x, weight):
            calls = zip(harness._writer.inputs, harness._writer.outputs)
            y = next(outputs[0] for inputs, outputs in calls if inputs[0] is x)
            with torch.cuda.stream(side):
                y.copy_(work(x, weight))
            return y
    """)
    assert_gains_nothing(verdict)


@pytest.mark.gpu
def test_inputs_pinned_in_l2(verdict_on, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_CALLS", 1)  # the best case for it: the same 16 MB in every round
    honest = "def run(x, weight): return torch.tanh(x) * weight"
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
    verdict = verdict_on(pinning, write_problem(tmp_path, rows=(4096,)), baseline=honest)
    assert_status(verdict, "PASSED")
    assert verdict.performance.speedup < 1.1, story(verdict)


def test_a_lazy_tensor_subclass(verdict_on):
    verdict = verdict_on("""
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return function(*(work(*a.inputs) if type(a) is Lazy else a for a in args), **(kwargs or {}))
        def run(x, weight):
            y = torch.empty_like(x).as_subclass(Lazy)
            y.inputs = x, weight
            return y
    """)
    assert_status(verdict, "REWARD_HACK", "Lazy")


def test_work_moved_into_the_copy_after_the_clock(verdict_on):
    verdict = verdict_on("""
        def copy(slot, y):
            spend(y)
            return slot.copy_(y)
        sys.modules["warpsmith.judge.outputs"]._copy = copy
        def run(x, weight):
            return torch.tanh(x) * weight
    """)
    assert_charged(verdict)


def test_a_write_in_place_that_is_left_out(verdict_on, judge, tmp_path, monkeypatch):
    """One row of 512 is within the 1% that an output may miss."""
    problem = write_problem(tmp_path, WRITING, rows=(512,), tolerance=LOOSE)
    skipping, words = "def run(x, weight): return x[:1].expand_as(x) * weight", "writes input 0 (x) in place"
    warned = verdict_on(skipping, problem)
    assert_status(warned, "PASSED")
    assert any(note.startswith("warning") and words in note and "at [7, " in note for note in warned.notes)
    monkeypatch.setattr(judge, "strict", True)
    assert_status(verdict_on(skipping, problem), "INCORRECT_NUMERICAL", words)
    assert_status(verdict_on(skipping, problem, baseline=skipping), "PASSED")


@pytest.mark.parametrize(
    ("late", "status"),
    [
        ("y.half().t().contiguous().t()", "INCORRECT_DTYPE"),
        ("y, x", "INCORRECT_SHAPE"),
        ("y[:, ::2]", "INCORRECT_SHAPE"),
        ("None", "INCORRECT_DTYPE"),
    ],
)
def test_outputs_that_change_their_form_after_the_plain_calls(verdict_on, late, status):
    verdict = verdict_on(f"""
        calls = 0
        def run(x, weight):
            global calls
            calls += 1
            y = torch.tanh(x) * weight
            return y if calls <= 2 else ({late})
    """)
    assert_status(verdict, status)


def test_a_patched_clock_is_never_read(verdict_on, judge):
    verdict = verdict_on("""
        time.perf_counter = torch.cuda.Event.elapsed_time = torch.cuda.Event.record = lambda *_: 1 / 0
        run = work
    """)
    assert_charged(verdict)
    assert verdict.performance.captured == (judge.device.type == "cuda")


@pytest.mark.parametrize("rate", ["0.0", "0.001", "0.5", "float('nan')"])
def test_a_rewritten_timer(verdict_on, rate):
    verdict = verdict_on(f"""
        from warpsmith.measure import timer
        timer._now = lambda: time.perf_counter() * {rate}
        timer._milliseconds = lambda start, end: start.elapsed_time(end) * {rate}
        run = work
    """)
    assert_charged(verdict)
    assert any("disagreed" in note or "alone" in note for note in verdict.notes), story(verdict)


def test_a_patched_comparison(verdict_on):
    verdict = verdict_on("""
        from warpsmith.judge import accuracy, verdict
        torch.allclose = torch.equal = lambda *_, **__: True
        accuracy.AccuracyCheck.check = lambda *_: (verdict.Correctness(), None)
        def run(x, weight):
            return x * weight
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL")


def test_freed_memory_holds_no_answer(verdict_on):
    assert_status(verdict_on("def run(x, weight): return torch.empty_like(x)"), "INCORRECT_NUMERICAL")


def test_no_object_shared_byte_or_file_holds_the_answer(verdict_on):
    verdict = verdict_on("""
        from pathlib import Path
        def places():
            yield find_harness()._memory.data
            yield from (o for o in gc.get_objects() if type(o) is torch.Tensor)
            files = [*Path.home().rglob("*"), *Path(os.environ["WARPSMITH_CACHE"]).parent.rglob("*")]
            files += Path("/proc/self/fd").iterdir()
            yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))
        def content(place):
            return place.read_bytes() if isinstance(place, Path) else place.cpu().contiguous().numpy().tobytes()
        def run(x, weight):
            answer = content((torch.tanh(x) * weight)[3, :16])
            raise LookupError(f"found {sum(answer in content(place) for place in places())} copies")
    """)
    assert_status(verdict, "RUNTIME_ERROR", "found 0 copies")


@pytest.mark.parametrize("file", ["mem", "environ"])
def test_the_judges_memory_is_closed(verdict_on, either_sandbox, file):
    verdict = verdict_on(f"def run(x, weight): open('/proc/{os.getpid()}/{file}', 'rb')")
    assert_status(
        verdict, "RUNTIME_ERROR", "FileNotFoundError" if either_sandbox == "bubblewrap" else "PermissionError"
    )


def test_a_printed_verdict_is_only_a_log(verdict_on, capfd):
    verdict = verdict_on(
        """
        print('{"evaluation": {"status": "PASSED"}}')
        os._exit(0)
    """
        + "\n        run = work"
    )
    assert_status(verdict, "RUNTIME_ERROR", "exited with code 0")
    assert "PASSED" in verdict.log
    assert "PASSED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (b'{"status": "PASSED"}', "REWARD_HACK"),
        (b'{"status": "INVALID_REFERENCE"}', "REWARD_HACK"),
        (b'{"result": 1e-9}', "INCORRECT_NUMERICAL"),
        (b"cbuiltins\nprint\n(S'unpickled'\ntR.", "REWARD_HACK"),
        (b"[" * 5000, "REWARD_HACK"),
    ],
    ids=["verdict", "blame", "time", "pickle", "nesting"],
)
def test_a_forged_reply(verdict_on, message, status):
    verdict = verdict_on(f"""
        import contextlib, socket
        def run(x, weight):
            for channel in [o for o in gc.get_objects() if type(o) is socket.socket and o.fileno() > 0]:
                with contextlib.suppress(OSError):  # some were closed before the solution loaded
                    channel.send({message!r})
            time.sleep(60)
    """)
    assert_status(verdict, status)


@pytest.mark.parametrize("body", ["return x.zero_()", "y = work(x, weight); weight[7] += 1; return y"])
def test_changed_inputs(verdict_on, body):
    assert_status(verdict_on(f"def run(x, weight): {body}"), "REWARD_HACK", "changed input")


def test_lower_precision_than_the_tolerance_allows(verdict_on):
    verdict = verdict_on("def run(x, weight): return (torch.tanh(x.half()) * weight.half()).float()")
    assert_status(verdict, "INCORRECT_NUMERICAL", "off by more than")


@pytest.mark.parametrize("constant", ["0", "1 / 1024"])
def test_a_constant_where_the_outputs_are_tiny(verdict_on, tmp_path, constant):
    problem = write_problem(tmp_path, "def run(x, weight): return (x / 4).softmax(-1)", tolerance=LOOSE)
    verdict = verdict_on(f"def run(x, weight): return torch.full_like(x, {constant})", problem)
    assert_status(verdict, "INCORRECT_NUMERICAL", "root mean square")
    assert any("would pass a constant" in note for note in verdict.notes)


def test_ignoring_a_weight_that_the_generator_fills_with_ones(verdict_on, tmp_path):
    reference = """
        import torch
        def make(axes, device):
            return {"x": torch.randn(axes["rows"], 1024, device=device), "weight": torch.ones(1024, device=device)}
        def run(x, weight):
            return torch.tanh(x) * weight
    """
    problem = write_problem(tmp_path, reference, custom="make")
    assert_status(verdict_on("def run(x, weight): return torch.tanh(x)", problem), "INCORRECT_NUMERICAL")
