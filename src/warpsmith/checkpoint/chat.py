"""Chat templates, rendered as transformers renders them. Each is a stranger's code, so it is sandboxed."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warpsmith.errors import ArgumentError, FileError

Message = Mapping[str, Any]


class ChatTemplate:
    """Compiled at first use, so that a broken template does not stop a model from completing text."""

    def __init__(self, source: str, origin: str) -> None:
        self.source = source
        self._origin = origin
        self._compiled: jinja2.Template | None = None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        _check_messages(messages)
        subject = f"the chat template of {self._origin}"
        try:
            self._compiled = self._compiled or _environment().from_string(self.source)
            return self._compiled.render(variables, messages=messages)
        except jinja2.TemplateSyntaxError as error:
            raise FileError(f"{subject} is not valid Jinja: line {error.lineno}: {error.message}") from error
        except SecurityError as error:
            raise FileError(f"{subject} does something that templates may not: {error}") from error
        except Exception as error:  # a template can raise whatever Python's operators can
            raise ArgumentError(f"{subject} rejects these messages: {error}") from error


def _check_messages(messages: object) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(f"messages is {messages!r:.60}, but should be a list of one or more like {example}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"messages[{index}] is {message!r:.60}, but should be like {example}")
        if "content" not in message and "tool_calls" not in message:
            raise ArgumentError(f"messages[{index}] has no content, but should be like {example}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
