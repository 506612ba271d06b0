"""`warpsmith.load` and the engine as users call it: text and checked arguments, over an `EngineCore`."""

import os
import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import cached_property, partial
from typing import Unpack

import torch

from warpsmith import jit
from warpsmith.chat.answer import Answer
from warpsmith.chat.formats import Piece
from warpsmith.chat.model import THINK_CLOSE, THINK_OPEN, ChatModel
from warpsmith.chat.template import Message
from warpsmith.checkpoint import Tokenizer, open_checkpoint
from warpsmith.engine.core import EngineCore
from warpsmith.engine.loading import assemble, check_kv_cache, check_quantize
from warpsmith.engine.memory_plan import check_gpu_memory
from warpsmith.engine.request import Options, Prompt, check_count, check_options, check_tokens, new_sequence
from warpsmith.engine.sequence import FinishReason, Logprobs, Sequence
from warpsmith.errors import ArgumentError, FileError, shown


class Completion:
    """The answer to one prompt. It grows with `Engine.step` until it has a `finish_reason`.

    If that is "error", reading its tokens, text or log-probabilities raises `NumericalError`.
    """

    def __init__(self, sequence: Sequence, decode: Callable[[list[int]], str] | None) -> None:
        self.sequence = sequence
        self._decode = decode

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, with the end token if one came."""
        self.sequence.raise_if_failed()
        return self.sequence.answer

    @property
    def text(self) -> str:
        """The new text, without the end token. It is empty if the checkpoint has no tokenizer."""
        self.sequence.raise_if_failed()
        if self._decode is None:
            return ""
        return self._decode(self.token_ids[: -1 if self.finish_reason == "stop" else None])

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it ended: an end token ("stop"), `max_tokens` or the context ("length"), "abort" or "error"."""
        return self.sequence.finish_reason

    @property
    def logprobs(self) -> list[Logprobs] | None:
        """If they were asked for, each new token's log-probability and a list of (token id, log-probability)."""
        self.sequence.raise_if_failed()
        sequence = self.sequence
        if sequence.top_logprobs is None:
            return None
        return sequence.logprobs[: len(sequence.tokens) - sequence.prompt_length]

    def __repr__(self) -> str:
        if self.sequence.failed:
            return "Completion(finish_reason='error')"
        ids = reprlib.repr(self.token_ids)
        return f"Completion(text={self.text!r}, token_ids={ids}, finish_reason={self.finish_reason!r})"


class Engine:
    """A loaded model, as `warpsmith.load` returns it. Threads may share it, and their requests are batched."""

    def __init__(
        self, core: EngineCore, tokenizer: Tokenizer | None, sampling: Mapping[str, float] | None = None
    ) -> None:
        self.core, self.tokenizer = core, tokenizer
        self.checkpoint_sampling = dict(sampling or {})  # the options that the model's makers advise

    @cached_property
    def chat_model(self) -> ChatModel:
        return ChatModel(self._tokenizer_for("messages"), self.core.spec, self.context)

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

    def chat(self, messages: list[Message], **options: Unpack[Options]) -> Completion:
        """Answer a conversation, through the checkpoint's chat template. Reasoning comes between <think> tags."""
        answer = self.chat_model.prepare_messages(messages, options)
        answer.sequence.streaming = False
        text = "".join(_with_think_tags(self.pieces(answer)))
        return Completion(answer.sequence, lambda _: text)

    def stream(self, messages: list[Message], **options: Unpack[Options]) -> Generator[str, None, None]:
        """As `chat`, in pieces of text. Closing or dropping the generator ends the request."""
        return _with_think_tags(self.pieces(self.chat_model.prepare_messages(messages, options)))

    def pieces(self, answer: Answer) -> Generator[Piece, None, None]:
        """Run a request that `chat_model` has prepared. Closing or dropping the generator ends it."""
        self.core.add(answer.sequence)  # only now: a generator that never starts cannot clean up
        with closing(self.core.follow(answer.sequence)) as tokens:
            for token in tokens:
                yield from answer.push(token)
                if answer.ending:
                    return
        if answer.sequence.finish_reason == "stop":  # `follow` leaves the end token out
            yield from answer.push(answer.sequence.tokens[-1])

    def logits(self, token_ids: Iterable[int]) -> torch.Tensor:
        """What follows each token: float32 [len(token_ids), vocabulary], on the CPU."""
        tokens = check_tokens("token_ids", token_ids, self.core.spec.vocabulary)
        if len(tokens) > self.context:
            raise ArgumentError(
                f"token_ids has {len(tokens)} tokens; it should have at most the context, {self.context}"
            )
        return self.core.logits(tokens)

    def _tokenizer_for(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ArgumentError(f"{name} is text, and the checkpoint has no tokenizer; give token ids")
        return self.tokenizer

    def _request(self, name: str, prompt: Prompt, options: Options) -> Completion:
        if isinstance(prompt, str):
            prompt = self._tokenizer_for(name).encode(prompt, context=self.context)
        sequence = new_sequence(name, prompt, options, self.core.spec, self.context)
        return Completion(sequence, self.tokenizer.decode if self.tokenizer else None)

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


def _with_think_tags(pieces: Generator[Piece, None, None]) -> Generator[str, None, None]:
    in_text = True
    with closing(pieces):
        for kind, text in pieces:
            was_in_text, in_text = in_text, kind == "text"
            yield text if in_text == was_in_text else (THINK_CLOSE if in_text else THINK_OPEN) + text


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    gpu_memory: str | int | None = None,
    random_weights: bool = False,
) -> Engine:
    """Load a hub id, a folder or a GGUF file, on the GPU if there is one.

    `context` is the most tokens in one sequence and `cache_tokens` in all of them together; both default to
    what fits. A model that cannot fit raises CapacityError before any weight is read. `random_weights`
    needs only the config, and is for benchmarks. `quantize` rounds the matrices while they load, to "Q8_0",
    "IQ4_XS", "MXFP4" or "FP8". `kv_cache="fp8"` caches keys and values in a byte each. `gpu_memory`, such as "16GB" or
    a number of bytes, caps all that the model takes on the GPU. Experts that do not fit there stay in host memory.
    """
    return load_engine(
        model, device, context, cache_tokens, quantize, kv_cache, gpu_memory, random_weights=random_weights
    )


def load_engine(
    model: str | os.PathLike[str],
    device: str | torch.device | None,
    context: int | None,
    cache_tokens: int | None,
    quantize: str | None,
    kv_cache: str | None,
    gpu_memory: str | int | None,
    *,
    random_weights: bool = False,
    needs_tokenizer: bool = False,
) -> Engine:
    """`load`, for the commands too. With `needs_tokenizer`, a model that has none is refused before it is loaded."""
    device = jit.resolve_device(device)
    context, cache_tokens = check_count("context", context), check_count("cache_tokens", cache_tokens)
    quantize, cache_dtype, cap = check_quantize(quantize), check_kv_cache(kv_cache), check_gpu_memory(gpu_memory)
    checkpoint = open_checkpoint(model, random_weights=random_weights)
    if needs_tokenizer and checkpoint.tokenizer is None:
        raise FileError(f"{model} has no tokenizer.json or GGUF vocabulary, which it needs to work on text")
    core = assemble(checkpoint, device, context, cache_tokens, quantize, cache_dtype=cache_dtype, gpu_memory=cap)
    return Engine(core, checkpoint.tokenizer, checkpoint.sampling)
