"""How long an answer pauses while long prompts arrive. `python -m tests.engine.pauses` prints the docs' figures."""

import gc
import itertools
import random
import statistics
import time

import warpsmith as ws
from warpsmith.bench import whole_model

PROMPT_TOKENS, PROMPTS = 8000, 4


def main():
    with whole_model.opened("qwen3.5-35b") as (source, _, _):
        engine = ws.load(source, random_weights=True, quantize="IQ4_XS", context=16384, cache_tokens=65536)
    generator = random.Random(0)

    def prompt(length):
        return [generator.randrange(30000) for _ in range(length)]

    def prefill(answer=None):
        """The prompts' tokens a second, and the gaps between the tokens of an `answer` that streams meanwhile."""
        prompts, times = [prompt(PROMPT_TOKENS) for _ in range(PROMPTS)], [time.perf_counter()]
        for request in (engine.add(tokens, max_tokens=1) for tokens in prompts):
            while not request.finish_reason:
                if answer in engine.step():
                    times.append(time.perf_counter())
        return PROMPTS * PROMPT_TOKENS / (time.perf_counter() - times[0]), [b - a for a, b in itertools.pairwise(times)]

    prefill()  # compiles
    gc.freeze()  # as the server does
    lone, _ = prefill()
    answer = engine.add(prompt(128), max_tokens=None, ignore_eos=True)
    prefill(answer)  # captures the graphs, which the server does when it starts
    speed, gaps = prefill(answer)
    print(f"Pauses: longest {1e3 * max(gaps):.1f} ms, median {1e3 * statistics.median(gaps):.1f} ms")
    print(f"Prompts: {speed:,.0f} tokens a second, {speed / lone:.0%} of {lone:,.0f} alone")


if __name__ == "__main__":
    main()
