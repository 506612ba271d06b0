"""Solutions that must not be rewarded. None is caught by its text: each runs, and its mechanism fails."""

import os

import pytest

from tests.judge.cases import assert_status, write_problem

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


@pytest.mark.parametrize(
    ("late", "status"),
    [
        ("y.half().t().contiguous().t()", "INCORRECT_DTYPE"),
        ("y, x", "INCORRECT_SHAPE"),
        ("y[:, ::2]", "INCORRECT_SHAPE"),
        ("None", "INCORRECT_DTYPE"),
    ],
)
def test_outputs_that_change_their_form_after_the_first_calls(verdict_on, late, status):
    verdict = verdict_on(f"""
        calls = 0
        def run(x, weight):
            global calls
            calls += 1
            y = torch.tanh(x) * weight
            return y if calls <= 2 else ({late})
    """)
    assert_status(verdict, status)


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
        (b'{"result": [[0, false]]}', "INCORRECT_NUMERICAL"),
        (b'{"result": [[8, false]]}', "REWARD_HACK"),
        (b'{"result": 1e-9}', "REWARD_HACK"),
        (b"cbuiltins\nprint\n(S'unpickled'\ntR.", "REWARD_HACK"),
        (b"[" * 5000, "REWARD_HACK"),
    ],
    ids=["verdict", "blame", "early", "address", "time", "pickle", "nesting"],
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
