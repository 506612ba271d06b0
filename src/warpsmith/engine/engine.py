"""The engine as users call it: text and checked arguments, over an `EngineCore`."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Unpack

import torch

from warpsmith.checkpoint import Tokenizer
from warpsmith.engine.conversation import begin_answer
from warpsmith.engine.core import EngineCore
from warpsmith.engine.request import Completion, Options, Prompt, check_options, check_tokens, new_sequence
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.transcript import Transcript
from warpsmith.errors import ArgumentError, shown

Messages = list[dict[str, Any]]


class Engine:
    """A loaded model, as `warpsmith.load` returns it. Threads may share it, and their requests are batched."""

    def __init__(self, core: EngineCore, tokenizer: Tokenizer | None) -> None:
        self.core = core
        self._tokenizer = tokenizer

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self.core.context

    def add(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Queue a prompt, as text or token ids. The result is empty until `step` fills it."""
        completion = self._request("prompt", prompt, options)
        completion.sequence.owner = completion
        self.core.add(completion.sequence)
        return completion

    def step(self) -> list[Completion]:
        """Decode once, and prefill a chunk of prompts. Returns the completions from `add` that grew or failed.

        If it is interrupted or fails, every request stays valid and later steps go on with it.
        """
        return [output.sequence.owner for output in self.core.step() if output.sequence.owner is not None]

    def abort(self, completion: Completion) -> None:
        """End a request and free its pages. One that has ended already is left as it is."""
        if not isinstance(completion, Completion):
            raise ArgumentError(f"completion is {shown(completion)}; it should come from this engine's add")
        self.core.abort(completion.sequence)

    def generate(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Completion]:
        """Continue each prompt, in one batch as far as memory allows."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts is {shown(prompts)}; it should be a list of prompts, even of just one")
        check_options(options)
        return self._finish([self._request(f"prompts[{i}]", one, options) for i, one in enumerate(prompts)])

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answer a conversation, through the checkpoint's chat template. Reasoning comes between <think> tags."""
        prompt, transcript = begin_answer(self._tokenizer_for("messages"), messages, self.context)
        return self._finish([self._request("messages", prompt, options, transcript)])[0]

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Generator[str, None, None]:
        """As `chat`, in pieces of text. Closing or dropping the generator ends the request."""
        prompt, transcript = begin_answer(self._tokenizer_for("messages"), messages, self.context)
        return self._stream(self._request("messages", prompt, options).sequence, transcript)

    def logits(self, token_ids: Iterable[int]) -> torch.Tensor:
        """What follows each token: float32 [len(token_ids), vocabulary], on the CPU."""
        tokens = check_tokens("token_ids", token_ids, self.core.spec.vocabulary)
        if len(tokens) > self.context:
            raise ArgumentError(
                f"token_ids has {len(tokens)} tokens; it should have at most the context, {self.context}"
            )
        return self.core.logits(tokens)

    def _tokenizer_for(self, name: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ArgumentError(f"{name} is text, and the checkpoint has no tokenizer; give token ids")
        return self._tokenizer

    def _request(self, name: str, prompt: Prompt, options: Options, reading: Transcript | None = None) -> Completion:
        if isinstance(prompt, str):
            prompt = self._tokenizer_for(name).encode(prompt, context=self.context)
        decoder = reading or self._tokenizer
        sequence = new_sequence(name, prompt, options, self.core.spec, self.context)
        return Completion(sequence, decoder.decode if decoder else None)

    def _finish(self, completions: list[Completion]) -> list[Completion]:
        """A failure is raised at once only if all have failed. Otherwise it waits in its completion."""
        sequences = [completion.sequence for completion in completions]
        try:
            for sequence in sequences:
                sequence.streaming = False
            self.core.add(*sequences)
            for sequence in sequences:
                self.core.step_until(partial(getattr, sequence, "finish_reason"))
        except BaseException:
            self.core.abandon(*sequences)
            raise
        if sequences and all(sequence.failed for sequence in sequences):
            sequences[0].raise_if_failed()
        return completions

    def _stream(self, sequence: Sequence, transcript: Transcript) -> Generator[str, None, None]:
        """Queues only once it is started: a generator that never starts cannot clean up."""
        self.core.add(sequence)
        with closing(self.core.follow(sequence)) as tokens:
            yield from transcript.stream(tokens)
