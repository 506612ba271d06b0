"""Capture, optimize and apply on a model from the hub, on a CPU with AVX-512.

    OMP_NUM_THREADS=1 python -m tests.optimizer.experiments.hub_model smollm2|bert|minilm FOLDER [--compile]

It exports the captured job's tasks, answers them with the files in kernels/, which a language model wrote, and hands
them in. A second run on the same folder only applies and times. Times are the thread's own, so use one thread.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import torch
import transformers

import warpsmith as ws
from warpsmith.cli import main
from warpsmith.measure.timer import alternating

TEXT = "The capital of France is Paris, and the capital of Germany is Berlin."
ROUNDS = 12


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"{TEXT} " * 4, return_tensors="pt").input_ids[:, :32]
    options = {"max_new_tokens": 8, "do_sample": False}
    return transformers.AutoModelForCausalLM.from_pretrained(name), lambda model: model.generate(ids, **options), "bf16"


def bert(name="google-bert/bert-base-uncased"):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), lambda model: model(**inputs).last_hidden_state, "fp32"


MODELS = {"smollm2": smollm2, "bert": bert, "minilm": lambda: bert("sentence-transformers/all-MiniLM-L6-v2")}


def optimize(model, run, kernels, folder):
    print(ws.capture(model, run, out=folder), flush=True)
    with (plan := folder / "PLAN.md").open("r+") as file:
        text = file.read().replace("workers:", "knob_trials: 1\nworkers:", 1)
        file.seek(0)
        file.write(text)
    job = ["optimize", str(plan), "--out", str(folder / "results")]
    main([*job, "--export", str(folder / "tasks")])
    title, source = (Path(__file__).with_name("kernels") / f"{kernels}.cpp").read_text().split("\n", 1)
    for task in (folder / "tasks").iterdir():
        if f"defined({(entry := re.sub(r'(_[0-9x]+)?-[0-9]+$', '', task.name).upper())})" in source:
            (task / "solution.cpp").write_text(f"{title}\n#define {entry}\n{source}")
    main([*job, "--hand-in", str(folder / "tasks")])


def compare(models, run):
    seconds = {name: [] for name in models}
    with torch.no_grad():
        expected = run(models["eager"])
        errors = {name: float((run(model) - expected).abs().max()) for name, model in models.items() for _ in range(2)}
        for order in alternating(list(models), ROUNDS):
            for name in order:
                run(models[name])  # so that the caches hold this model's weights
                start = time.thread_time()
                run(models[name])
                seconds[name].append(time.thread_time() - start)
    for name, times in seconds.items():
        ratios = sorted(eager / ours for eager, ours in zip(seconds["eager"], times, strict=True))
        print(
            f"{name}: {1e3 * statistics.median(times):.1f} ms, {statistics.median(ratios):.2f}× "
            f"({ratios[2]:.2f} to {ratios[-3]:.2f}); largest difference {errors[name]:.1g}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compile", action="store_true", help="also time the model under torch.compile")
    arguments = parser.parse_args()
    load = MODELS[arguments.model]
    model, run, kernels = load()
    if not arguments.folder.exists():
        optimize(model, run, kernels, arguments.folder)
    models = {"eager": model, "ws.apply": ws.apply(model, arguments.folder / "results", run)}
    print(models["ws.apply"].applied, flush=True)
    if arguments.compile:
        models["torch.compile"] = compiled = load()[0]
        compiled.forward = torch.compile(compiled.forward)
    compare(models, run)
