"""Chat templates, rendered as transformers renders them. Each is a stranger's code, so it is sandboxed."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from jinja2.exceptions import SecurityError

from warpsmith.chat.limits import OverBudgetError, check_counts, check_given, check_nesting
from warpsmith.chat.template.sandbox import compile_template, render_template
from warpsmith.checkpoint.settings import read_text
from warpsmith.checkpoint.tokenizer.base import TemplateSource
from warpsmith.checkpoint.tokenizer.markup import markup, with_leading_reasoning
from warpsmith.errors import ArgumentError, FileError, PromptTooLongError, shown

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatTemplate:
    """A model's templates, by name. Each is compiled at first use, so a broken one does not stop plain completions."""

    def __init__(self, sources: Mapping[str, TemplateSource], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        self._defaults |= {name: markup(token) for name, token in special_tokens.items()}
        self._compile = functools.cache(compile_template)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], context: int | None = None) -> str:
        """The prompt, `Marked` with what the template wrote. It stops early if the prompt cannot fit `context`.

        The variable `chat_template` picks a template by name, and the others are given to it.
        """
        variables = {**self._defaults, **variables}
        source = self._choose(variables.pop("chat_template", None), has_tools=variables["tools"] is not None)
        _check(messages, variables, context)
        subject = f"the chat template of {source.origin}"
        try:
            return _render(self._compile(source.text), list(map(_with_markup, messages)), variables, context)
        except jinja2.TemplateSyntaxError as error:
            raise _not_jinja(source, error) from error
        except SecurityError as error:
            raise FileError(f"{subject} does something that templates may not: {error}") from error
        except OverBudgetError as error:
            raise ArgumentError(f"{subject} {error} on these messages, which is past its limit") from error
        except PromptTooLongError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators can
            raise ArgumentError(f"{subject} rejects these messages: {error}") from error

    def _choose(self, name: str | None, *, has_tools: bool) -> TemplateSource:
        if not self._sources:
            raise ArgumentError("this model has no chat template, so give it a plain prompt instead of messages")
        name = name or ("tool_use" if has_tools and "tool_use" in self._sources else "default")
        if name not in self._sources:
            raise ArgumentError(f"chat_template is {name!r:.60}, but should be one of {', '.join(self._sources)}")
        return self._sources[name]


def read_template(path: Path) -> TemplateSource:
    """A template from a file of its own, which is checked at once."""
    source = TemplateSource(read_text(path), path.name)
    if not source.text.strip():
        raise FileError(f"{path} is empty; it should hold a chat template")
    try:
        compile_template(source.text)
    except jinja2.TemplateSyntaxError as error:
        raise _not_jinja(source, error) from error
    return source


def _not_jinja(source: TemplateSource, error: jinja2.TemplateSyntaxError) -> FileError:
    return FileError(f"the chat template of {source.origin} is not valid Jinja: line {error.lineno}: {error.message}")


def _render(
    template: jinja2.Template, messages: list[Message], variables: Mapping[str, Any], context: int | None
) -> str:
    try:
        return render_template(template, {**variables, "messages": messages}, context)
    except jinja2.TemplateError:
        roles = [message["role"] for message in messages]
        if "user" in roles:
            raise
    # Some templates insist on a user's turn, and agents do not always have one.
    at = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    empty = _with_markup({"role": "user", "content": ""})
    return _render(template, [*messages[:at], empty, *messages[at:]], variables, context)


def _check(messages: object, variables: Mapping[str, Any], context: int | None) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(
            f"messages is {shown(messages)}, but should be a list of one or more like {_EXAMPLE}", "messages"
        )
    check_counts(messages, variables.get("tools"))
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"messages[{index}] is {shown(message)}, but should be like {_EXAMPLE}", "messages")
        if "content" not in message and "tool_calls" not in message:
            raise ArgumentError(f"messages[{index}] has no content, but should be like {_EXAMPLE}", "messages")
    rest = {name: value for name, value in variables.items() if name != "tools"}
    given = {"messages": list(messages), "tools": variables.get("tools"), "chat_template_kwargs": rest}
    check_given(sum(check_nesting(name, value) for name, value in given.items()), context)


def _with_markup(message: Message) -> Message:
    """The message with its role and leading think tags as markup. Some templates build a token such as <|user|>."""
    role, content = message["role"], message.get("content")
    marked = {**message, "role": markup(role) if role.isidentifier() else role}
    if role == "assistant" and isinstance(content, str):
        marked["content"] = with_leading_reasoning(content)
    return marked
