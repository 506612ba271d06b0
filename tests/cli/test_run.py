import io
import os
import re
import subprocess
import sys

import pytest
import tokenizers
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from tests.chat.helpers import script_the_commands
from tests.checkpoints import edit_json, write_checkpoint
from warpsmith.chat import load
from warpsmith.cli import main
from warpsmith.engine.runner import Runner


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def run(folder, *arguments):
    return main(["run", str(folder), "--device", "cpu", "--max-tokens", "12", *arguments])


def user(text):
    return {"role": "user", "content": text}


def answer(folder, *messages, **options):
    return load(folder, device="cpu").chat(list(messages), max_tokens=12, **options).text


@pytest.fixture
def type_in(monkeypatch):
    """A terminal on which lines are typed, and then Ctrl-D."""
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with create_pipe_input() as keys, create_app_session(keys):
        yield lambda *lines: keys.send_text("".join(f"{line}\r" for line in lines) + "\x04")


def test_the_last_line_counts_the_drafts(folder, capsys):
    assert run(folder, "Hello", "--speculate", "model", "--draft-model", str(folder), "--drafts", "3") == 0
    out, err = capsys.readouterr()
    assert out == answer(folder, user("Hello")) + "\n"
    assert "tokens a second, 8 of 8 drafts accepted; cut short" in err
    assert run(folder, "Hello", "--drafts", "9") == 2


def test_the_answer_alone_goes_to_stdout(folder, capsys):
    assert run(folder, "Hello") == 0
    out, err = capsys.readouterr()
    assert out == answer(folder, user("Hello")) + "\n"
    assert re.search(r"12 tokens, \d+\.\d tokens a second; cut short", err)


@pytest.mark.parametrize("data", [b"Two\nlines\n", "\ufeffTwo\r\nlines\r\n".encode()])
def test_a_prompt_on_stdin(folder, capsys, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert run(folder) == 0
    assert capsys.readouterr().out == answer(folder, user("Two\nlines")) + "\n"


def test_a_document_on_stdin_comes_before_the_prompt(folder, capsys, monkeypatch):
    (folder / "document").write_text("A long story.\n")
    with (folder / "document").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert run(folder, "Summarise") == 0
    assert capsys.readouterr().out == answer(folder, user("A long story.\n\nSummarise")) + "\n"


def test_a_terminal_is_shown_the_control_characters_that_a_pipe_gets(folder, capsys, monkeypatch):
    arguments = "Hello", "--max-tokens", "100", "--temperature", "9", "--seed", "1"
    run(folder, *arguments)
    piped = capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run(folder, *arguments)
    controls = "[\0-\x08\x0b-\x1f\x7f-\x9f]"
    assert re.search(controls, piped)
    assert capsys.readouterr().out == re.sub(controls, lambda match: f"\\x{ord(match[0]):02x}", piped)


def test_do_sample_false_means_greedy(folder, capsys):
    edit_json(folder / "generation_config.json", do_sample=False, temperature=1.5)
    assert run(folder, "Hello") == 0
    assert capsys.readouterr().out == answer(folder, user("Hello")) + "\n"


@pytest.mark.parametrize("setting", [{"top_p": 95}, {"min_p": 5}, {"repetition_penalty": 0}, {"temperature": -1}])
def test_a_bad_sampling_default_is_blamed_on_its_file(folder, capsys, setting):
    edit_json(folder / "generation_config.json", **setting)
    assert run(folder, "Hello") == 2
    assert "generation_config.json" in capsys.readouterr().err


def test_sampling_defaults_to_the_checkpoint(folder, capsys):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=1.5, top_k=30)
    run(folder, "Hello", "--seed", "4")
    assert capsys.readouterr().out == answer(folder, user("Hello"), temperature=1.5, top_k=30, seed=4) + "\n"
    run(folder, "Hello", "--temperature", "0")
    assert capsys.readouterr().out == answer(folder, user("Hello")) + "\n"


def test_a_filter_alone_turns_sampling_on(folder, capsys):
    run(folder, "Hello", "--seed", "4", "--top-p", "0.9")
    assert capsys.readouterr().out == answer(folder, user("Hello"), temperature=1, top_p=0.9, seed=4) + "\n"


def test_a_base_model_continues_the_text(folder, capsys):
    edit_json(folder / "tokenizer_config.json", "chat_template")
    assert run(folder, "Once upon") == 0
    [done] = load(folder, device="cpu").generate(["Once upon"], max_tokens=12)
    assert capsys.readouterr().out == done.text + "\n"


def test_a_chat_keeps_its_history(folder, capsys, type_in):
    type_in("One", "", "Never mind\x03Two")
    assert run(folder) == 0
    first = answer(folder, user("One"))
    second = answer(folder, user("One"), {"role": "assistant", "content": first}, user("Two"))
    assert capsys.readouterr().out == f"{first}\n{second}\n"


def test_a_paste_is_one_message_and_alt_enter_starts_a_line(folder, monkeypatch, type_in):
    prompts = script_the_commands(monkeypatch, folder, "Yes").prompts
    type_in("\x1b[200~/exit\r\rdef f():\r\n\tpass\r\x1b[201~Why\x1b\rnot?")
    assert run(folder) == 0
    assert prompts == ["<|start|><|turn|>user: /exit\n\ndef f():\n\tpass\nWhy\nnot?<|end|><|turn|>assistant: "]


def test_commands_never_reach_the_model_and_clear_keeps_the_system_message(folder, capsys, monkeypatch, type_in):
    prompts = script_the_commands(monkeypatch, folder, "Yes").prompts
    type_in("One", "/help", "/clean", "Two", "/clear ", "/etc/hosts", "/exit", "Three")
    assert run(folder, "--system", "Be brief") == 0
    assert [re.findall(r": (.*?)<", prompt) for prompt in prompts] == [
        ["Be brief", "One"],
        ["Be brief", "One", "Yes", "Two"],
        ["Be brief", "/etc/hosts"],
    ]
    out, err = capsys.readouterr()
    assert (out, "Alt-Enter" in err, "/clean is not a command" in err) == ("Yes\n" * 3, True, True)


def test_a_system_message_for_one_prompt_needs_a_template(folder, capsys):
    assert run(folder, "Hello", "--system", "Be brief") == 0
    assert capsys.readouterr().out == answer(folder, {"role": "system", "content": "Be brief"}, user("Hello")) + "\n"
    edit_json(folder / "tokenizer_config.json", "chat_template")
    assert run(folder, "Hello", "--system", "Be brief") == 2
    assert "--system needs a chat template" in capsys.readouterr().err


def test_harmony_reasons_on_stderr_and_only_its_answer_joins_the_history(folder, capsys, monkeypatch, type_in):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|channel|>", "<|message|>", "<|return|>"])
    backend.save(str(folder / "tokenizer.json"))
    template = "{# <|channel|> #}{% for message in messages %}{{ message.content }};{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template, eos_token="<|return|>")
    edit_json(folder / "config.json", "eos_token_id")
    (folder / "generation_config.json").unlink()
    script = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hé<|return|>"
    prompts = script_the_commands(monkeypatch, folder, script).prompts
    type_in("One", "Two")
    assert run(folder, "--max-tokens", "50") == 0
    out, err = capsys.readouterr()
    assert (out, err.count("Hm.\n"), prompts) == ("Hé\nHé\n", 2, ["One;", "One;Hé;Two;"])


def test_an_fp8_cache_reaches_the_decoder(folder, monkeypatch):
    run_step, kinds = Runner.run, set()
    monkeypatch.setattr(Runner, "run", lambda self, step: kinds.add(self.cache[0][0].itemsize) or run_step(self, step))
    assert (run(folder, "Hello", "--kv-cache", "fp8"), kinds) == (0, {1})


def test_a_chat_outlives_its_context(folder, capsys, type_in):
    type_in("One", "x" * 100, "Two")
    assert run(folder, "--context", "48") == 0
    out, err = capsys.readouterr()
    assert out == f"{answer(folder, user('One'))}\n{answer(folder, user('Two'))}\n"
    assert "the context holds 48 tokens" in err
    assert "oldest turns" in err


def test_ctrl_c_stops_an_answer_and_not_the_chat(folder, capsys, monkeypatch, type_in):
    type_in("One", "Two")
    steps, step = iter(range(100)), Runner.run

    def interrupted(runner, scheduled):
        if next(steps) == 3:
            raise KeyboardInterrupt
        return step(runner, scheduled)

    monkeypatch.setattr(Runner, "run", interrupted)
    assert run(folder) == 0
    assert capsys.readouterr().err.count("tokens a second") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hello", "--temperature", "-1"], "temperature is -1"),
        ([" "], "the prompt is empty"),
        (["Hi", "--kv-cache=q4"], "kv_cache is"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_opened(tmp_path, capsys, arguments, message):
    assert run(tmp_path / "absent", *arguments) == 2
    assert message in capsys.readouterr().err


def test_a_checkpoint_without_a_tokenizer_is_refused(tmp_path, capsys):
    assert run(write_checkpoint(tmp_path, tokenizer=False), "Hello") == 2
    assert "has no tokenizer.json" in capsys.readouterr().err


def test_a_closed_pipe_is_quiet(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "warpsmith", "run", str(folder), "Hello", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, env=environment)
    os.close(writer)
    assert done.returncode == 0
    assert "Error" not in done.stderr
