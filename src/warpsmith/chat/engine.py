"""`warpsmith.load` and the engine as users call it: text and checked arguments, over an `EngineCore`."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, Unpack, cast, overload

import torch

from warpsmith import jit, progress
from warpsmith.chat.answer import Answer
from warpsmith.chat.arguments import (
    ChatOptions,
    GenerateOptions,
    StreamOptions,
    chat_of,
    check_names,
    check_stop,
    core_options,
    output_of,
    with_plain_contents,
)
from warpsmith.chat.batch import Batch, Request
from warpsmith.chat.completion import Completion, ThinkTags
from warpsmith.chat.formats import Piece
from warpsmith.chat.limits import MAX_CHARACTERS
from warpsmith.chat.model import ChatModel
from warpsmith.chat.pacer import Pacer
from warpsmith.chat.stepper import Stepper
from warpsmith.chat.template import Message
from warpsmith.checkpoint import Tokenizer, open_checkpoint
from warpsmith.engine.core import EngineCore
from warpsmith.engine.loading import assemble, check_kv_cache, check_quantize
from warpsmith.engine.memory_plan import check_gpu_memory, hold_gpu_memory
from warpsmith.engine.request import Options, Prompt, check_count, check_options, check_tokens, new_sequence
from warpsmith.engine.speculate.options import Speculation, check_speculation
from warpsmith.errors import ArgumentError, FileError, shown


class Engine:
    """A loaded model, as `warpsmith.load` returns it. The requests of all threads and coroutines are batched."""

    def __init__(
        self, core: EngineCore, tokenizer: Tokenizer | None, sampling: Mapping[str, float] | None = None
    ) -> None:
        self.core, self.tokenizer = core, tokenizer
        self.checkpoint_sampling = dict(sampling or {})  # the options that the model's makers advise
        self._stepper, self._pacer = Stepper(core), Pacer(core)

    @cached_property
    def chat_model(self) -> ChatModel:
        return ChatModel(self._tokenizer_for("messages"), self.core.spec, self.context)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self.core.context

    # ---- Whole answers

    def generate(
        self, prompts: Iterable[Prompt], *, progress: bool = True, **options: Unpack[GenerateOptions]
    ) -> list[Completion]:
        """Continue each prompt, in one batch as far as memory allows. On a terminal, a long batch shows `progress`."""
        return self._finish(self._prompt_requests(prompts, options), progress)

    async def agenerate(self, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]) -> list[Completion]:
        """As `generate`. Cancelling it ends the requests."""
        return await self._afinish(await asyncio.to_thread(self._prompt_requests, prompts, options))

    @overload
    def chat(self, messages: list[Message], *, progress: bool = ..., **options: Unpack[ChatOptions]) -> Completion: ...

    @overload
    def chat(
        self, messages: list[list[Message]], *, progress: bool = ..., **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...

    def chat(self, messages: Any, *, progress: bool = True, **options: Unpack[ChatOptions]) -> Any:
        """Answer a conversation, or a list of them in one batch. Reasoning comes between <think> tags."""
        completions = self._finish(self._chat_requests(messages, options), progress)
        return completions if _is_batch(messages) else completions[0]

    @overload
    async def achat(self, messages: list[Message], **options: Unpack[ChatOptions]) -> Completion: ...

    @overload
    async def achat(self, messages: list[list[Message]], **options: Unpack[ChatOptions]) -> list[Completion]: ...

    async def achat(self, messages: Any, **options: Unpack[ChatOptions]) -> Any:
        """As `chat`. Cancelling it ends the requests."""
        completions = await self._afinish(await asyncio.to_thread(self._chat_requests, messages, options))
        return completions if _is_batch(messages) else completions[0]

    # ---- Streams

    def stream(self, messages: list[Message], **options: Unpack[StreamOptions]) -> Generator[str, None, None]:
        """As `chat`, in pieces of text. Closing or dropping the generator ends the request."""
        return _with_think_tags(self.pieces(self._stream_request(messages, options)))

    async def astream(self, messages: list[Message], **options: Unpack[StreamOptions]) -> AsyncGenerator[str, None]:
        """As `stream`, for `async for`."""
        request, tags = await asyncio.to_thread(self._stream_request, messages, options), ThinkTags()
        with request.running(self.core):
            while not request.has_ended:
                await self._stepper.step_until(request.has_news)
                for piece in request.read():
                    yield tags.write(piece)

    # ---- Step by step

    def add(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Queue a prompt, as text or token ids. The result is empty until `step` fills it."""
        check_names(options, Options)
        completion = self.prompt_request("prompt", prompt, cast(GenerateOptions, options)).completion
        self._pacer.add(completion)
        return completion

    def step(self) -> list[Completion]:
        """Decode once, and prefill a chunk of prompts. Returns the completions from `add` that grew or failed.

        If it is interrupted or fails, every request stays valid and later steps go on with it.
        """
        return self._pacer.step()

    def abort(self, completion: Completion) -> None:
        """End a request and free its pages. One that has ended already is left as it is."""
        if not isinstance(completion, Completion):
            raise ArgumentError(f"completion is {shown(completion)}; it should come from this engine's add")
        self._pacer.abort(completion)

    # ---- Tokens

    def tokenize(self, text: str | list[Message], **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt that `generate` makes of a text, or that `chat` makes of a conversation with these options."""
        if isinstance(text, str):
            return self._tokenizer_for("text").encode(text)
        chat, salt = chat_of(text, options), options.get("cache_salt")
        if chat.turns:
            return self.chat_model.tokenize_chat(chat, salt, MAX_CHARACTERS)
        return self.chat_model.tokenize_messages(with_plain_contents(text), chat, salt, MAX_CHARACTERS)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of these tokens. Special tokens have none."""
        if self.tokenizer is None:
            raise ArgumentError("the checkpoint has no tokenizer, so token_ids have no text")
        return self.tokenizer.decode(check_tokens("token_ids", token_ids, self.core.spec.vocabulary, may_be_empty=True))

    def logits(self, token_ids: Iterable[int]) -> torch.Tensor:
        """What follows each token: float32 [len(token_ids), vocabulary], on the CPU."""
        tokens = check_tokens("token_ids", token_ids, self.core.spec.vocabulary)
        if len(tokens) > self.context:
            raise ArgumentError(
                f"token_ids has {len(tokens)} tokens; it should have at most the context, {self.context}"
            )
        return self.core.logits(tokens)

    # ---- For the commands too: checking one request, and running requests

    def prompt_request(self, name: str, prompt: Prompt, options: GenerateOptions) -> Request:
        """A request to continue a prompt, which errors call `name`."""
        check_names(options, GenerateOptions)
        if isinstance(prompt, str):
            prompt = self._tokenizer_for(name).encode(prompt, context=self.context)
        stops, output = check_stop(options.get("stop")), output_of(options)
        sequence = new_sequence(
            name, prompt, core_options(options, to_the_end=bool(output)), self.core.spec, self.context
        )
        completion = Completion(sequence, self.tokenizer.decode if self.tokenizer else None, options.get("schema"))
        if not (stops or output):
            return Request(completion)
        if self.tokenizer is None:
            raise ArgumentError("stop, schema and regex work on text, and the checkpoint has no tokenizer")
        if output:
            self.chat_model.constrain(sequence, output)
        answer = Answer(sequence, self.tokenizer, continues=bool(output), stops=stops)
        return Request(completion, answer, self.core.spec.end_tokens)

    def chat_request(self, messages: list[Message], options: ChatOptions) -> Request:
        chat, stops = chat_of(messages, options), check_stop(options.get("stop"))
        model, for_the_core = self.chat_model, core_options(options, to_the_end=True)
        if chat.turns:
            answer = model.prepare_chat(chat, for_the_core, stops)
        else:
            answer = model.prepare_messages(with_plain_contents(messages), for_the_core, stops, chat)
        return Request(Completion(answer.sequence, schema=options.get("schema")), answer, self.core.spec.end_tokens)

    def run(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Yields each request when it ends. It takes them from `requests` only as the engine has room."""
        with closing(Batch(self.core, requests)) as batch:
            while batch.fill():
                self.core.step_until(batch.has_news)
                yield from batch.read()

    def pieces(self, request: Request) -> Generator[Piece, None, None]:
        """Yields the pieces of one answer as they come. Closing or dropping the generator ends the request."""
        with request.running(self.core):
            while not request.has_ended:
                self.core.step_until(request.has_news)
                yield from request.read()

    def _tokenizer_for(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ArgumentError(f"{name} is text, and the checkpoint has no tokenizer; give token ids")
        return self.tokenizer

    def _stream_request(self, messages: list[Message], options: StreamOptions) -> Request:
        check_names(options, StreamOptions)
        return self.chat_request(messages, cast(ChatOptions, options))

    def _prompt_requests(self, prompts: Iterable[Prompt], options: GenerateOptions) -> list[Request]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts is {shown(prompts)}; it should be a list of prompts, even of just one")
        check_names(options, GenerateOptions)
        check_options(core_options(options, to_the_end=True))
        return [self.prompt_request(f"prompts[{index}]", prompt, options) for index, prompt in enumerate(prompts)]

    def _chat_requests(self, messages: Any, options: ChatOptions) -> list[Request]:
        if not _is_batch(messages):
            return [self.chat_request(messages, options)]
        requests = []
        for index, conversation in enumerate(messages):
            try:
                requests.append(self.chat_request(conversation, options))
            except ArgumentError as error:
                if error.param in (None, "messages"):
                    error.args = (f"conversation {index}: {error}",)
                raise
        return requests

    def _finish(self, requests: list[Request], show: bool) -> list[Completion]:
        with progress.if_long("Answering", len(requests), show) as advance, closing(self.run(requests)) as ended:
            for _ in ended:
                advance(1)
        return _completions(requests)

    async def _afinish(self, requests: list[Request]) -> list[Completion]:
        with closing(Batch(self.core, requests)) as batch:
            while batch.fill():
                await self._stepper.step_until(batch.has_news)
                batch.read()
        return _completions(requests)


def _is_batch(messages: object) -> bool:
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)


def _completions(requests: list[Request]) -> list[Completion]:
    """A failure is raised only if all have failed. Otherwise it waits in its completion."""
    if requests and all(request.sequence.finish_reason == "error" for request in requests):
        requests[0].sequence.raise_if_failed()
    return [request.completion for request in requests]


def _with_think_tags(pieces: Generator[Piece, None, None]) -> Generator[str, None, None]:
    with closing(pieces):
        yield from map(ThinkTags().write, pieces)


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    gpu_memory: str | int | None = None,
    random_weights: bool | str = False,
    speculate: str = "auto",
    drafts: int | None = None,
    draft_model: str | os.PathLike[str] | None = None,
) -> Engine:
    """Load a hub id, a folder or a GGUF file, on the GPU if there is one.

    `context` is the most tokens in one sequence and `cache_tokens` in all of them together; both default to
    what fits. A model that cannot fit raises CapacityError before any weight is read. `random_weights`
    needs only the config, and is for benchmarks. `quantize` rounds the matrices while they load, to "Q8_0",
    "IQ4_XS", "MXFP4" or "FP8". `kv_cache="fp8"` caches keys and values in a byte each. `gpu_memory`, such as "16GB" or
    a number of bytes, caps all that the model takes on the GPU. Experts that do not fit there stay in host memory.

    `speculate` is "auto", "off", "lookup", "mtp", or "model" with a `draft_model`. It changes only the speed. `drafts`
    pins the drafts in a round, which otherwise adapt to how many are accepted.
    """
    speculation = check_speculation(speculate, drafts, draft_model)
    return load_engine(
        model, device, context, cache_tokens, quantize, kv_cache, gpu_memory, speculation, random_weights=random_weights
    )


def load_engine(
    model: str | os.PathLike[str],
    device: str | torch.device | None,
    context: int | None,
    cache_tokens: int | None,
    quantize: str | None,
    kv_cache: str | None,
    gpu_memory: str | int | None,
    speculation: Speculation,
    *,
    random_weights: bool | str = False,
    in_command: bool = False,
) -> Engine:
    """`load`, for the commands too. Those need a tokenizer, and hold their whole process to `gpu_memory`."""
    device = jit.resolve_device(device)
    context, cache_tokens = check_count("context", context), check_count("cache_tokens", cache_tokens)
    quantize, cache_dtype, cap = check_quantize(quantize), check_kv_cache(kv_cache), check_gpu_memory(gpu_memory)
    checkpoint = open_checkpoint(model, random_weights=random_weights, with_head=speculation.may_use_head)
    if in_command and checkpoint.tokenizer is None:
        raise FileError(f"{model} has no tokenizer.json or GGUF vocabulary, which it needs to work on text")
    if in_command and cap is not None:
        hold_gpu_memory(device, cap)
    draft = open_checkpoint(speculation.draft_model, random_weights=random_weights) if speculation.draft_model else None
    core = assemble(
        checkpoint,
        device,
        context,
        cache_tokens,
        quantize,
        cache_dtype=cache_dtype,
        gpu_memory=cap,
        speculation=speculation,
        draft=draft,
    )
    return Engine(core, checkpoint.tokenizer, checkpoint.sampling)
