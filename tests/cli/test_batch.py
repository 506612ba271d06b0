import fcntl
import json
import os
import random
import resource
import shutil
import subprocess
import sys

import pytest

from tests.chat.helpers import script_the_commands
from tests.checkpoints import edit_json, write_checkpoint
from tests.server.helpers import CHAT_TOOLS, HELLO, wait_for
from warpsmith.chat import load
from warpsmith.chat.arguments import ChatOptions
from warpsmith.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def core(folder, monkeypatch):
    return script_the_commands(monkeypatch, folder, "Sí\u2028")


class Job:
    def __init__(self, model, folder):
        self.rows, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(model), str(self.rows), "--out", str(self.out), "--device", "cpu"]

    def write(self, *rows):
        self.rows.write_bytes(
            b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)
        )

    def run(self, *flags):
        return main([*self.arguments, *flags])

    def records(self):
        return [json.loads(line) for line in self.out.read_text("utf-8").splitlines()]


@pytest.fixture
def job(folder, tmp_path):
    return Job(folder, tmp_path)


def prompts(*texts):
    return [{"id": text, "prompt": text} for text in texts]


def test_rows_get_the_answers_of_python_in_their_order(folder, job):
    job.write(
        {"id": 7, "messages": HELLO, "metadata": {"gold": "B"}},
        {"custom_id": "x", "prompt": "Once", "max_tokens": 2, "temperature": 2, "seed": 1, "stop": None},
        {"prompt": [5, 6], "max_tokens": 1, "logit_bias": {"70": 100}, "logprobs": 0},
    )
    assert job.run("--max-tokens", "9") == 0
    engine, (chat, sampled, biased) = load(folder, device="cpu"), job.records()
    done = engine.chat(HELLO, max_tokens=9)
    counts = {"prompt_tokens": done.prompt_tokens, "completion_tokens": 9, "finish_reason": "length"}
    assert chat.items() >= {"line": 1, "id": 7, "metadata": {"gold": "B"}, "text": done.text, **counts}.items()
    [done] = engine.generate(["Once"], max_tokens=2, temperature=2, seed=1)
    assert (sampled["custom_id"], sampled["text"]) == ("x", done.text)
    assert (biased["text"], len(biased["logprobs"])) == (engine.detokenize([70]), 1)
    assert {path.name for path in job.out.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_an_answer_to_a_schema_is_parsed(job):
    schema = {"schema": {"const": [1]}}
    body = {"model": "any", "messages": HELLO, "max_completion_tokens": 30}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "one", **schema}}
    openai_row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    job.write({"messages": HELLO} | schema, {"prompt": "a"} | schema, openai_row)
    assert job.run() == 0
    assert [record["parsed"] for record in job.records()] == [[1]] * 3


def test_reasoning_and_calls_have_fields_of_their_own(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "model")
    edit_json(model / "tokenizer_config.json", chat_template="{# <tool_call> <think> #}x")
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    script_the_commands(monkeypatch, model, f"<think>Hm.</think>Wait.{call}")
    (job := Job(model, tmp_path)).write({"messages": HELLO, "tools": CHAT_TOOLS})
    assert job.run() == 0
    [record] = job.records()
    assert (record["reasoning"], record["text"], record["finish_reason"]) == ("Hm.", "Wait.", "tool_calls")
    assert [(call["name"], call["arguments"]) for call in record["tool_calls"]] == [("get_weather", {"city": "Oslo"})]


BAD_ROWS = {
    b'{"prompt": "a"': "not valid JSON",
    b'{"prompt": "caf\xe9"}': "UTF-8",
    b'{"prompt": "\\ud800"}': "not valid JSON",
    b"[" * 5000: "not valid JSON",
    b'"Hello"': "the row is 'Hello'",
    b'{"question": "a"}': "has the fields ['question']",
    b'{"prompt": "a", "temprature": 1}': "temprature is not an option",
    b'{"messages": "Hello"}': "messages is 'Hello'",
    b'{"prompt": "%s"}' % (b"a" * 3000): "3000 tokens",
}


def test_a_bad_row_gets_its_own_error_and_is_tried_again(job, core, capsys):
    job.write(*prompts("a"), *BAD_ROWS, {"id": "b", "prompt": "b", "top_p": 2})
    assert job.run() == 0
    first, *bad, last = job.records()
    assert first["text"] == "Sí\u2028"
    for record, message in zip(bad, BAD_ROWS.values(), strict=True):
        assert message in record["error"]
    assert (last["id"], last["error"][:10]) == ("b", "top_p is 2")
    assert "10 failed, first at line 2" in capsys.readouterr().err

    job.write(*prompts("c", "b", "a"))
    assert job.run() == 0
    assert [(record["line"], record["id"]) for record in job.records()] == [(1, "c"), (2, "b"), (3, "a")]
    assert core.prompts == ["a", "c", "b"]


def test_no_value_in_any_field_ends_the_job(job, core):
    generator = random.Random(0)
    values = [True, -1, 1, 10**30, 0.5, "", "x", [], [1], ["x"], [[]], [{}], [{"role": 1}], {}, {"x": []}, {"1": "x"}]
    fields = [*ChatOptions.__annotations__, "messages", "prompt", "body", "response_format"]
    starts = [{"prompt": "a"}, {"messages": HELLO}, {"messages": HELLO, "tools": CHAT_TOOLS}]
    job.write(*(rows := [generator.choice(starts) | {field: value} for field in fields for value in values]))
    assert job.run("--max-tokens", "3") == 0
    assert [("text" in record) + ("error" in record) for record in job.records()] == [1] * len(rows)


def test_a_job_with_no_good_row_fails(job, core):
    job.write(b"[", b"]")
    assert job.run() == 1


def test_a_bom_crlf_and_blank_lines_change_nothing(job, core):
    job.rows.write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n{"prompt": "b"}')
    assert job.run() == 0
    assert [record["line"] for record in job.records()] == [1, 3]
    job.write({"prompt": "a"}, {"prompt": "b"})
    assert (job.run(), core.prompts) == (0, ["a", "b"])


def test_an_output_that_is_cut_anywhere_is_completed(job, core):
    job.write(*prompts("a", "b", "a", "c"))
    job.run()
    whole = job.out.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in (*range(0, len(whole), 23), 3, *ends, len(whole)):
        job.out.write_bytes(whole[:size] + b"\0" * (size % 3))
        core.prompts.clear()
        assert job.run() == 0
        assert (job.out.read_bytes(), len(core.prompts)) == (whole, sum(end > size for end in ends))


def test_a_full_disk_is_an_error_that_loses_no_answer(job, core, capsys):
    job.write(*prompts("a"))
    job.run()  # so that no module is compiled and saved under the limit
    job.write(*prompts(*"abcdefgh"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        code = job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, f"{job.out}: File too large" in capsys.readouterr().err) == (2, True)
    kept = job.out.read_bytes().count(b"\n")
    core.prompts.clear()
    assert (job.run(), len(job.records()), len(core.prompts)) == (0, 8, 8 - kept)


@pytest.mark.parametrize("content", [b"my notes", b'{"prompt": "a"}\n', b'{"line": 1}'])
def test_another_file_is_left_as_it_is(job, core, capsys, content):
    job.write(*prompts("a"))
    job.out.write_bytes(content)
    assert (job.run(), job.out.read_bytes()) == (2, content)
    assert "was not written by" in capsys.readouterr().err


def test_a_model_is_known_by_its_weights_and_not_by_its_place(folder, job, core, tmp_path, capsys):
    job.write(*prompts("a"))
    job.run()
    moved = shutil.copytree(folder, tmp_path / "later" / folder.name)
    assert Job(moved, tmp_path).run() == 0
    weights = next(moved.glob("*.safetensors"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) * 9 // 10].ljust(len(whole), b"\1"))
    assert Job(moved, tmp_path).run() == 2
    assert "whose weights differ" in capsys.readouterr().err


def test_the_answers_of_another_job_are_left_as_they_are(job, core, capsys):
    job.write(*prompts("a"))
    job.run()
    whole = job.out.read_bytes()
    assert Job("other/model", job.out.parent).run() == 2
    with job.out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert job.run() == 2
    job.write(*prompts("b"))
    assert (job.run(), job.out.read_bytes()) == (2, whole)
    err = capsys.readouterr().err
    assert all(text in err for text in ("and not of other/model", "in use by another job", "does not have"))


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        (None, "out", "No such file"),
        (b"\n", "out", "is empty"),
        ('{"prompt": "a"}'.encode("utf-16"), "out", "UTF-16"),
        (b"{}", "in.jsonl", "not the input"),
        (b"{}", "absent/out", "No such file"),
    ],
)
def test_bad_files_are_refused_before_the_model_is_opened(tmp_path, capsys, content, out, message):
    job = Job(tmp_path / "absent", tmp_path)
    if content:
        job.rows.write_bytes(content)
    assert job.run("--out", str(tmp_path / out)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_job_resumes_with_no_row_lost_or_done_twice(job):
    job.write(*({"id": index, "prompt": "a", "max_tokens": 1 + index % 40, "temperature": 9} for index in range(300)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-m", "warpsmith", *job.arguments], env=environment) as process:
        try:
            wait_for(lambda: job.out.exists() and job.out.read_bytes().count(b"\n") >= 10, 300)
        finally:
            process.kill()
    before = job.out.read_bytes().split(b"\n")[:-1]
    assert len(before) < 300
    assert job.run() == 0
    assert [record["id"] for record in job.records()] == list(range(300))
    assert set(before) < set(job.out.read_bytes().split(b"\n"))  # with no seed, a second answer would differ
