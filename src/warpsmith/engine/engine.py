"""The engine is `add`, `step` and `abort`. Everything else here loops over those."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch

from warpsmith.checkpoint import Checkpoint, Tokenizer
from warpsmith.engine.conversation import begin_answer
from warpsmith.engine.pages import pages_for
from warpsmith.engine.request import Completion, Options, Prompt, check_options, check_tokens
from warpsmith.engine.runner import Runner
from warpsmith.engine.sampler import Flight
from warpsmith.engine.scheduler import Scheduler
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.transcript import Transcript
from warpsmith.engine.turns import Turns
from warpsmith.errors import ArgumentError, CapacityError, shown
from warpsmith.ops.sample import NO_TOKEN, Sampling

Messages = list[dict[str, Any]]


class Usage(NamedTuple):
    running: int
    waiting: int
    pages_in_use: int  # by requests; those that only keep a prefix count as free
    pages: int


class Engine:
    """A loaded model, as `warpsmith.load` returns it. Threads may share it, and their requests are batched."""

    def __init__(self, checkpoint: Checkpoint, runner: Runner, scheduler: Scheduler, context: int) -> None:
        self._spec = checkpoint.spec
        self._tokenizer = checkpoint.tokenizer
        self._runner = runner
        self._scheduler = scheduler
        self._context = context
        self._live: dict[Sequence, Completion] = {}  # oldest first
        # A GPU is given the next decode step before this one's tokens are read, so that it never idles.
        self._runs_ahead = runner.device.type == "cuda"
        self._ahead: Flight | None = None
        # Only the thread that has the turn touches the above, and always on this stream. Others leave word in these
        # queues, as does a finalizer, which the collector may run in the middle of a step.
        self._turns = Turns()
        self._cuda_stream = torch.cuda.current_stream(runner.device) if runner.device.type == "cuda" else None
        self._arrived: deque[Completion] = deque()
        self._abandoned: deque[Completion] = deque()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._context

    def add(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Queue a prompt, as text or token ids. The result is empty until `step` fills it."""
        completion = self._request("prompt", prompt, options)
        completion._sequence.added = True
        self._arrived.append(completion)
        return completion

    def step(self) -> list[Completion]:
        """Prefill one chunk of prompts or decode once. Returns the completions from `add` that grew or failed.

        If it is interrupted or fails, every request stays valid and later steps go on with it.
        """
        changed: list[Completion] = []
        self._in_turn(lambda: changed.extend(self._step()))
        return [completion for completion in changed if completion._sequence.added]

    def abort(self, completion: Completion) -> None:
        """End a request and free its pages. One that has ended already is left as it is."""

        def abort() -> None:
            if not isinstance(completion, Completion) or not (
                completion.finish_reason or completion._sequence in self._live
            ):
                raise ArgumentError(f"completion is {completion!r}; it should come from this engine's add")
            self._abort(completion._sequence)

        self._in_turn(abort)

    def generate(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Completion]:
        """Continue each prompt, in one batch as far as memory allows."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts is {shown(prompts)}; it should be a list of prompts, even of just one")
        check_options(options)
        return self._finish([self._request(f"prompts[{i}]", one, options) for i, one in enumerate(prompts)])

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answer a conversation, through the checkpoint's chat template. Reasoning comes between <think> tags."""
        prompt, transcript = begin_answer(self._tokenizer_for("messages"), messages, self._context)
        return self._finish([self._request("messages", prompt, options, transcript)])[0]

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Generator[str, None, None]:
        """As `chat`, in pieces of text. Closing or dropping the generator ends the request."""
        prompt, transcript = begin_answer(self._tokenizer_for("messages"), messages, self._context)
        return self._stream(self._request("messages", prompt, options), transcript)

    def logits(self, token_ids: Iterable[int]) -> torch.Tensor:
        """What follows each token: float32 [len(token_ids), vocabulary], on the CPU."""
        tokens = check_tokens("token_ids", token_ids, self._spec.vocabulary)
        if len(tokens) > self._context:
            raise ArgumentError(
                f"token_ids has {len(tokens)} tokens; it should have at most the context, {self._context}"
            )
        logits = torch.empty(len(tokens), self._spec.vocabulary, dtype=torch.float32, device="cpu")
        self._in_turn(partial(self._fill_logits, tokens, logits))
        return logits

    # ---- Taking turns

    def _in_turn(self, work: Callable[[], object], unless: Callable[[], object] = bool) -> None:
        def run() -> None:
            with torch.cuda.stream(self._cuda_stream) if self._cuda_stream else nullcontext():
                self._read_queues()
                work()

        self._turns.run(run, unless)

    def _read_queues(self) -> None:
        """An entry is removed only once it is dealt with, so that an interrupt loses none."""
        try:
            while self._arrived:
                if (sequence := self._arrived[0]._sequence) not in self._live and not sequence.finish_reason:
                    self._live[sequence] = self._arrived[0]
                    self._scheduler.waiting[sequence] = None
                self._arrived.popleft()
            while self._abandoned:
                self._abort(self._abandoned[0]._sequence)
                self._abandoned.popleft()
        except BaseException:
            self._restart()
            raise

    def _step_until(self, done: Callable[[], object]) -> None:
        while not done():
            self._in_turn(self._step, unless=done)

    # ---- With the turn

    def _step(self) -> list[Completion]:
        try:
            with torch.inference_mode():
                return self._accept(self._launch())
        except BaseException:
            self._restart()
            raise

    def _abort(self, sequence: Sequence) -> None:
        sequence.aborted = True
        if sequence in self._live:
            self._retire(sequence)

    def _fill_logits(self, tokens: list[int], logits: torch.Tensor) -> None:
        scheduler = self._scheduler
        if scheduler.pool.free < pages_for(len(tokens)) or (scheduler.states and not scheduler.states.free):
            self._restart()
        sequence = Sequence(tokens, len(tokens), len(tokens), frozenset(), Sampling())
        row = 0
        try:
            scheduler.pool.grow(sequence.pages, len(tokens))
            sequence.slot = scheduler.states.take() if scheduler.states else None
            with torch.inference_mode():
                for part in self._runner.logits(sequence, scheduler.chunk_tokens):
                    logits[row : row + len(part)] = part
                    row += len(part)
        finally:
            scheduler.release(sequence)

    def _launch(self) -> Flight | None:
        """The work whose tokens come next."""
        flight, self._ahead = self._ahead, None
        if flight is None or all(sequence.finish_reason for sequence in flight.batch):
            # Chunks and decode steps take turns, so that a long prompt holds up no answer for long.
            batch = self._scheduler.decode() if self._scheduler.owes_decode else []
            if not batch and (flight := self._prefill()):
                return flight
            if not (batch := batch or self._scheduler.decode()):
                return None
            flight = self._runner.decode(batch)
        if self._runs_ahead and self._scheduler.can_repeat(flight.batch):
            self._ahead = self._runner.decode(self._scheduler.decode())
        return flight

    def _prefill(self) -> Flight | None:
        chunk, copies = self._scheduler.prefill(), self._scheduler.pool.copies
        while copies:
            self._runner.copy_page(*copies.pop(0))
        while self._scheduler.states and self._scheduler.states.copies:
            self._runner.copy_slot(*self._scheduler.states.copies.pop(0))
        if not chunk:
            return None
        flight = self._runner.prefill(chunk)
        self._scheduler.share(chunk)
        return flight

    def _accept(self, flight: Flight | None) -> list[Completion]:
        changed = []
        for sequence, token, logprobs in flight.land() if flight else ():
            if sequence.finish_reason is not None:  # it ended after this step was launched
                continue
            changed.append(self._live[sequence])
            if token == NO_TOKEN:
                sequence.failed = True
                continue
            sequence.append(token, logprobs)
            if sequence.finish_reason:
                self._retire(sequence)
        if any(completion._sequence.failed for completion in changed):
            self._restart()  # a NaN spreads to earlier tokens of its tile, whose pages others may have taken
        return changed

    def _retire(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self._live[sequence]

    def _restart(self) -> None:
        """Trust nothing but each request's tokens: an interrupt can land between any two lines."""
        self._ahead = None
        self._live = {sequence: one for sequence, one in self._live.items() if not sequence.finish_reason}
        self._scheduler.restart(self._live)
        self._runner.forget()

    # ---- Requests

    def _tokenizer_for(self, name: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ArgumentError(f"{name} is text, and the checkpoint has no tokenizer; give token ids")
        return self._tokenizer

    def _request(self, name: str, prompt: Prompt, options: Options, reading: Transcript | None = None) -> Completion:
        max_tokens, ignore_eos, alternatives, salt, sampling = check_options(options)
        if isinstance(prompt, str):
            prompt = self._tokenizer_for(name).encode(prompt, context=self._context)
        tokens = check_tokens(name, prompt, self._spec.vocabulary)
        if len(tokens) >= self._context:
            raise ArgumentError(
                f"{name} has {len(tokens)} tokens; it should have fewer than the context, {self._context}"
            )
        limit = min(len(tokens) + (max_tokens or self._context), self._context)
        end_tokens = frozenset() if ignore_eos else self._spec.end_tokens
        decoder = reading or self._tokenizer
        sequence = Sequence(tokens, len(tokens), limit, end_tokens, sampling, alternatives, salt)
        return Completion(sequence, decoder.decode if decoder else None)

    def _finish(self, completions: list[Completion]) -> list[Completion]:
        """A failure is raised at once only if all have failed. Otherwise it waits in its completion."""
        try:
            for completion in completions:
                completion._sequence.watched = False  # so all are prefilled first, and decode as one full batch
            self._arrived.extend(completions)
            for completion in completions:
                self._step_until(partial(getattr, completion, "finish_reason"))
        except BaseException:
            self._abandoned.extend(completions)
            raise
        if completions and all(completion._sequence.failed for completion in completions):
            completions[0]._check()
        return completions

    def _stream(self, completion: Completion, transcript: Transcript) -> Generator[str, None, None]:
        """Queues only once it is started: a generator that never starts cannot clean up."""
        self._arrived.append(completion)
        with closing(follow(self, completion)) as tokens:
            yield from transcript.stream(tokens)

    # ---- For the server and the benchmarks

    def _usage(self) -> Usage:
        self._in_turn(bool)
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Usage(len(scheduler.running), len(scheduler.waiting), pool.size - pool.free, pool.size)

    def _warm_up(self) -> None:
        """After this, no request compiles or captures anything."""
        try:
            with torch.inference_mode():
                self._runner.warm_up(self._scheduler.chunk_tokens)
        finally:
            self._restart()

    def _forget_prefixes(self) -> None:
        """Make the next prompts compute all of their tokens."""
        self._restart()

    @torch.inference_mode()
    def _time_decode(self, prompts: list[list[int]], steps: int) -> float:
        """The seconds of one decode step, over `steps` launches with nothing between them."""
        requests = [self.add(prompt, max_tokens=steps + 3, ignore_eos=True) for prompt in prompts]
        try:
            self._read_queues()
            while flight := self._prefill():
                self._accept(flight)
            for _ in range(steps + 1):
                batch = self._scheduler.decode()
            if len(batch) != len(prompts) or any(sequence.cached > self._context for sequence in batch):
                raise CapacityError(f"{len(prompts)} prompts and {steps} steps do not fit in one batch")
            step = self._runner.prepare(batch)
            times = []
            for count in (1, steps):  # the first launch of a graph also uploads it
                for _ in range(count):
                    self._runner.launch(step)
                if self._runner.device.type == "cuda":
                    torch.cuda.synchronize(self._runner.device)
                times.append(time.perf_counter())
            return (times[1] - times[0]) / steps
        finally:
            for request in requests:
                self.abort(request)
            self._restart()


def follow(engine: Engine, completion: Completion) -> Generator[int, None, None]:
    """Step `engine` and yield the tokens of `completion` as they come, less an end token. Leaving early aborts it."""
    try:
        sequence = completion._sequence
        for position in range(sequence.prompt_length, sequence.limit):
            engine._step_until(partial(_has_reached, sequence, position))
            if position == len(sequence.tokens):
                completion._check()
                break
            if sequence.tokens[position] in sequence.end_tokens:
                break
            yield sequence.tokens[position]
    finally:
        engine._abandoned.append(completion)


def _has_reached(sequence: Sequence, position: int) -> bool:
    return position < len(sequence.tokens) or sequence.finish_reason is not None
