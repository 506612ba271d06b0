"""Chat templates, rendered as transformers renders them. Each is a stranger's code, so it is sandboxed."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from jinja2.exceptions import SecurityError

from warpsmith.checkpoint.limits import OverBudgetError, PromptTooLongError, check_counts, check_given, check_nesting
from warpsmith.checkpoint.markup import markup, with_leading_reasoning
from warpsmith.checkpoint.sandbox import compile_template, render_template
from warpsmith.errors import ArgumentError, FileError, shown

Message = Mapping[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatTemplate:
    """Compiled at first use, so that a broken template does not stop a model from completing text."""

    def __init__(self, source: str, origin: str) -> None:
        self.source = source
        self._origin = origin
        self._compiled: jinja2.Template | None = None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], context: int | None = None) -> str:
        """The text, `Marked` with what the template wrote. One that cannot fit the context is not finished."""
        _check(messages, variables, context)
        subject = f"the chat template of {self._origin}"
        try:
            return self._render(list(map(_with_markup, messages)), variables, context)
        except jinja2.TemplateSyntaxError as error:
            raise FileError(f"{subject} is not valid Jinja: line {error.lineno}: {error.message}") from error
        except SecurityError as error:
            raise FileError(f"{subject} does something that templates may not: {error}") from error
        except OverBudgetError as error:
            raise ArgumentError(f"{subject} {error} on these messages, which is past its limit") from error
        except PromptTooLongError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators can
            raise ArgumentError(f"{subject} rejects these messages: {error}") from error

    def _render(self, messages: list[Message], variables: Mapping[str, Any], context: int | None) -> str:
        self._compiled = self._compiled or compile_template(self.source)
        try:
            return render_template(self._compiled, {**variables, "messages": messages}, context)
        except jinja2.TemplateError:
            roles = [message["role"] for message in messages]
            if "user" in roles:
                raise
        # Some templates insist on a user's turn, and agents do not always have one.
        at = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        empty = _with_markup({"role": "user", "content": ""})
        return self._render([*messages[:at], empty, *messages[at:]], variables, context)


def _check(messages: object, variables: Mapping[str, Any], context: int | None) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(f"messages is {shown(messages)}, but should be a list of one or more like {_EXAMPLE}")
    check_counts(messages, variables.get("tools"))
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"messages[{index}] is {shown(message)}, but should be like {_EXAMPLE}")
        if "content" not in message and "tool_calls" not in message:
            raise ArgumentError(f"messages[{index}] has no content, but should be like {_EXAMPLE}")
    rest = {name: value for name, value in variables.items() if name != "tools"}
    given = {"messages": list(messages), "tools": variables.get("tools"), "chat_template_kwargs": rest}
    check_given(sum(check_nesting(name, value) for name, value in given.items()), context)


def _with_markup(message: Message) -> Message:
    """Some templates build a control token from the role, as <|user|>."""
    role, content = message["role"], message.get("content")
    marked = {**message, "role": markup(role) if role.isidentifier() else role}
    if role == "assistant" and isinstance(content, str):
        marked["content"] = with_leading_reasoning(content)
    return marked
