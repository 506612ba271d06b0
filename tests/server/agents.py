"""The real Codex CLI and Claude Code, with their default settings, against a model that recites a script.

    python -m tests.server.agents VOCABULARY.gguf TEMPLATE.jinja --codex PATH --claude PATH

The model is a small random Qwen3.5 with recurrent layers, on the real engine, and a constraint makes it recite. The
vocabulary and the template are Qwen3.5's, as llama.cpp's repository has them. Everything runs in a network namespace
that has only loopback, and each agent gets an empty environment and home.
"""

import argparse
import itertools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import matplotlib.image
import numpy as np
import torch

from tests.checkpoints import COMMON, SETTINGS
from tests.server.helpers import serving
from tests.server.isolated import leave_the_network, run_bare
from warpsmith.chat import Engine
from warpsmith.chat.template import read_template
from warpsmith.checkpoint import open_checkpoint
from warpsmith.checkpoint.gguf.header import read_file
from warpsmith.checkpoint.tokenizer.gguf import read_tokenizer
from warpsmith.engine.constraint import Constraint, bitmask, narrow
from warpsmith.engine.loading import assemble

TASK, MORE = "Survey the harbour notes.", "Go on with the other berths."
CALLS, IMAGE_AT, MORE_AT = 20, 7, 14
CONTEXT = 2**16


class Recital(Constraint):
    def __init__(self, tokens):
        self._tokens = tokens

    def restrict(self, answer, allowed):
        narrow(allowed, bitmask(self._tokens[len(answer) :][:1], len(allowed)))


def reciting_engine(vocabulary, template, folder):
    tokenizer = read_tokenizer(read_file(vocabulary).metadata)
    tokenizer = replace(tokenizer, templates={"default": read_template(template)})
    sizes = {"vocab_size": len(tokenizer.vocabulary.tokens), "max_position_embeddings": CONTEXT}
    config = COMMON | SETTINGS["qwen3_5_moe_text"] | sizes | {"model_type": "qwen3_5_moe_text"}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = open_checkpoint(folder, random_weights=True)
    checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, end_tokens=tokenizer.end_tokens))
    return Engine(assemble(checkpoint, torch.device("cpu"), CONTEXT, 2 * CONTEXT, None), tokenizer)


def call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def claude_call(step, work):
    if step == 3:
        return call("ToolSearch", query="select:CronList")
    if step == 4:
        return call("CronList")
    return call("Read", file_path=work / ("chart.png" if step == IMAGE_AT else f"{step}.txt"))


def codex_call(step, work):
    """With its default model, Codex offers one tool, which runs JavaScript."""
    if step == IMAGE_AT:
        return call("exec", input=f'image((await tools.view_image({{path: "{work}/chart.png"}})).image_url)')
    return call("exec", input=f'text(await tools.exec_command({{cmd: "cat {step}.txt"}}))')


def codex_named_call(step, work):
    if step == 3:
        return call("close_agent", target="nobody")  # which is in a namespace
    return (
        call("view_image", path=work / "chart.png") if step == IMAGE_AT else call("exec_command", cmd=f"cat {step}.txt")
    )


def session(server, command, resume, variables, next_call, folder):
    """Runs an agent to the end of the script, over two prompts. Returns the sequences of its main conversation."""
    (work := folder / "work").mkdir(parents=True)
    for step in range(CALLS):
        (work / f"{step}.txt").write_text(f"Berth {step} is dredged to {step + 5} metres.\n" * 20)
    matplotlib.image.imsave(work / "chart.png", np.random.default_rng(0).random((300, 400)))
    tokenizer, core, main = server.tokenizer, server.engine.core, []

    def add(*sequences):
        for sequence in sequences:
            prompt, said = tokenizer.spell(sequence.tokens), "Done."
            if TASK in prompt and "# Tools" in prompt:
                main.append(sequence)
                if (step := prompt.count("Now for step ")) < (CALLS if MORE in prompt else MORE_AT):
                    said = f"Now for step {step}.\n\n{next_call(step, work)}"
            thought = f"I have made {len(main)} requests.\n</think>\n\n" * prompt.endswith("<think>\n")
            sequence.constraints.append(Recital(tokenizer.encode(f"{thought}{said}<|im_end|>", special=False)))
        type(core).add(core, *sequences)

    core.add = add
    for words in [TASK], [*resume, MORE]:
        ran = run_bare([*command, *words], folder, variables)
        assert (ran.returncode, ran.stdout.strip()) == (0, "Done."), ran
    return main


def report(name, server, sequences):
    last = server.tokenizer.spell(sequences[-1].tokens)
    shares = [min(after.cached_tokens / len(before.tokens), 1) for before, after in itertools.pairwise(sequences)]
    print(
        f"{name}: {len(sequences)} requests, prompts of {sequences[0].prompt_length} to {sequences[-1].prompt_length} "
        f"tokens; of the earlier conversation, {min(shares):.1%} cached at least and {np.mean(shares):.1%} on average"
    )
    assert last.count("<tool_response>") == CALLS
    assert "An image is attached" in last
    assert f"Berth {CALLS - 1} is dredged" in last
    assert min(shares) >= 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "vocabulary", "template", "--codex", "--claude":
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--keep", type=Path, help="a folder for each session's last prompt")
    given = parser.parse_args()
    leave_the_network(__spec__.name)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(reciting_engine(given.vocabulary, given.template, Path(folder))) as server,
    ):
        provider = f'model_providers.warpsmith={{name="Warpsmith",base_url="{server.url}/v1"}}'
        codex = [given.codex, "exec", "--skip-git-repo-check", "-c", 'model_provider="warpsmith"', "-c", provider]
        claude = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "none"}
        runs = {
            "codex": (codex, ["resume", "--last"], {}, codex_call),
            "codex-named": ([*codex, "--model", "local"], ["resume", "--last"], {}, codex_named_call),
            "claude": ([given.claude, "-p"], ["--continue"], claude, claude_call),
        }
        for name, (command, resume, variables, next_call) in runs.items():
            if command[0]:
                sequences = session(server, command, resume, variables, next_call, Path(folder, name))
                if given.keep:
                    (given.keep / f"{name}.txt").write_text(server.tokenizer.spell(sequences[-1].tokens))
                report(name, server, sequences)
        assert server.metric("requests_total") == server.metric("requests_total", status="200")


if __name__ == "__main__":
    main()
