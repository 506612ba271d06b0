"""From a `Request` to the answers that the engine is to run. It is slow, so it runs beside the event loop."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from warpsmith.chat import Engine
from warpsmith.chat.answer import Answer
from warpsmith.chat.formats import Chat, Json
from warpsmith.chat.infill import Infill
from warpsmith.engine.request import Options, check_options
from warpsmith.server.request import THINKING_SWITCHES, HttpError, Request, Texts

MAX_PROMPT_TOKENS = 2**20  # in all the choices of one request
MAX_TOTAL_BIASES = 2**18  # the same. Every step uploads them


@dataclass(frozen=True)
class Defaults:
    """What a request gets if it does not say, in place of the checkpoint's advice."""

    options: Json = field(default_factory=dict)
    variables: Json = field(default_factory=dict)  # of the chat template


class Preparer:
    def __init__(self, engine: Engine, defaults: Defaults) -> None:
        self.model = engine.chat_model
        self._options = {"max_tokens": None, "temperature": 1.0, **engine.checkpoint_sampling, **defaults.options}
        self._variables = defaults.variables
        self._infill = Infill(self.model.tokenizer)
        self.model.warm_up()

    def answers(self, request: Request, salt: str) -> list[Answer]:
        """`request.n` for each prompt in turn."""
        options = cast(Options, self._options | request.options | {"cache_salt": salt})
        check_options(options)
        choices = request.n * (1 if isinstance(request.prompt, Chat) else len(request.prompt.prompts))
        if choices * len(options.get("logit_bias") or ()) > MAX_TOTAL_BIASES:
            message = f"logit_bias's entries times the number of choices should be at most {MAX_TOTAL_BIASES:,}"
            raise HttpError(400, message, param="logit_bias")
        if isinstance(request.prompt, Chat):
            chat = self.with_defaults(request.prompt)
            made = self.model.prepare_choices(chat, _reseeded(options, request.n), request.stops)
        else:
            made = self._continuations(request.prompt, request, options)
        answers, tokens = [], 0
        for answer in made:
            answers.append(answer)
            tokens += answer.prompt_tokens
            if tokens > max(MAX_PROMPT_TOKENS, self.model.context):
                raise HttpError(400, f"the prompts of all choices should have at most {MAX_PROMPT_TOKENS:,} tokens")
        return answers

    def with_defaults(self, chat: Chat) -> Chat:
        """A request's own effort prevails over the server's variables for reasoning."""
        decided = (*THINKING_SWITCHES, "reasoning_effort") if chat.effort else ()
        variables = {name: value for name, value in self._variables.items() if name not in decided}
        return replace(chat, variables=variables | chat.variables)

    def _continuations(self, texts: Texts, request: Request, options: Options) -> Iterator[Answer]:
        if not (options.get("ignore_eos") or texts.output):
            options["stop_token_ids"] = [
                *(options.get("stop_token_ids") or ()),
                *self._infill.end_tokens(request.stops),
            ]
        for prompt in texts.prompts:
            if texts.suffix:
                prompt = self._infill.prompt(cast(str, prompt), texts.suffix)
            for each in _reseeded(options, request.n):
                answer = self.model.prepare_text(prompt, each, request.stops, output=texts.output)
                prompt = answer.sequence.tokens
                yield answer


def compiles(request: Request) -> bool:
    """Whether preparing it may compile a grammar."""
    return request.prompt.is_constrained if isinstance(request.prompt, Chat) else request.prompt.output is not None


def _reseeded(options: Options, count: int) -> list[Options]:
    """A seed makes all the choices repeatable, and each differ from the others."""
    if (seed := options.get("seed")) is None:
        return [options] * count
    return [options | {"seed": (seed + index) % 2**64} for index in range(count)]
