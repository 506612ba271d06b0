"""The arguments of `Engine`'s methods, checked. Messages and tools have the shapes that OpenAI and transformers use."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from warpsmith.chat.completion import SchemaLike
from warpsmith.chat.formats import Call, Chat, Json, Output, Tool, Turn
from warpsmith.chat.limits import MAX_STOP_LENGTH, MAX_STOPS, TOOL_NAME, check_counts
from warpsmith.chat.model import split_reasoning
from warpsmith.engine.request import Options
from warpsmith.errors import ArgumentError, shown
from warpsmith.validation import field_name, requirement

ToolLike = Mapping[str, Any] | Callable[..., Any]

_Model = TypeVar("_Model", bound=BaseModel)


class GenerateOptions(Options, total=False):
    """With a schema or a regex, `max_tokens` is None by default."""

    stop: str | list[str] | None  # the text ends before the first of these
    schema: SchemaLike | None  # a JSON schema or a Pydantic model, which the text must match
    regex: str | None  # the same


class StreamOptions(GenerateOptions, total=False):
    """For a conversation, `max_tokens` is None by default."""

    chat_template_kwargs: Mapping[str, Any] | None
    thinking_budget: int | None  # the tokens after which reasoning is closed


class ChatOptions(StreamOptions, total=False):
    tools: list[ToolLike] | None  # as OpenAI or Anthropic describe them, or functions with type hints
    tool_choice: str | ToolLike  # "auto"; or "none", "required" or the tool to call


def _function_in(value: object) -> object:
    """OpenAI's chat API wraps a tool, a call and a choice in {"type": "function", "function": ...}."""
    if isinstance(value, Call):
        return vars(value)
    if isinstance(value, Mapping) and isinstance(value.get("function"), Mapping):
        return {**value, **value["function"]}
    return value


def _text_of(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("it should be a string, or a list of text parts")
    return "".join(part["text"] for part in content)


def _arguments_of(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return parsed if isinstance(parsed := json.loads(value or "{}"), dict) else value
    return value


class _Call(BaseModel):
    id: str | None = None
    name: str
    arguments: Annotated[Json | str, BeforeValidator(_arguments_of)] = {}


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of)] = ""
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    tool_calls: list[Annotated[_Call, BeforeValidator(_function_in)]] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Tool(BaseModel):
    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    parameters: Json = Field(
        {"type": "object", "properties": {}}, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool | None = None


class _ClosedObjects(GenerateJsonSchema):
    """Pydantic ignores a field that it does not know, so the model should not be free to write one."""

    def model_schema(self, schema: Any) -> Json:
        written = super().model_schema(schema)
        return {"additionalProperties": False} | written if "properties" in written else written


def check_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise ArgumentError(f"{min(unknown)} is not an option; the options are {', '.join(known.__annotations__)}")


def core_options(options: Options, *, to_the_end: bool) -> Options:
    """Those that the engine's core takes. `to_the_end` is the default for an answer that is sure to have an end."""
    kept = {name: value for name, value in options.items() if name in Options.__annotations__}
    return cast(Options, {"max_tokens": None} | kept if to_the_end else kept)


def check_stop(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else [stop] if isinstance(stop, str) else stop
    if (
        not isinstance(stops, list | tuple | set)
        or len(stops) > MAX_STOPS
        or not all(isinstance(one, str) and 0 < len(one) <= MAX_STOP_LENGTH for one in stops)
    ):
        wanted = f"a string of 1 to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS} of them"
        raise ArgumentError(f"stop is {shown(stop)}; it should be {wanted}", "stop")
    return tuple(stops)


def output_of(options: GenerateOptions) -> Output | None:
    schema, regex = options.get("schema"), options.get("regex")
    if not isinstance(regex, str | None):
        raise ArgumentError(f"regex is {shown(regex)}; it should be a string", "regex")
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = _schema_of(schema)
    elif schema is not None and not (isinstance(schema, dict) and _is_json(schema)):
        raise ArgumentError(f"schema is {shown(schema)}; it should be a JSON schema or a Pydantic model", "schema")
    return None if schema is None and regex is None else Output(schema, regex)


def chat_of(messages: object, options: ChatOptions) -> Chat:
    """It has turns only if there are tools or calls to write. Other messages go to the template as they are."""
    check_names(options, ChatOptions)
    variables, budget = options.get("chat_template_kwargs"), options.get("thinking_budget")
    if not isinstance(variables, Mapping | None) or not all(isinstance(name, str) for name in variables or ()):
        message = f"chat_template_kwargs is {shown(variables)}; it should be a dict of the template's variables"
        raise ArgumentError(message, "chat_template_kwargs")
    if budget is not None and (type(budget) is not int or budget < 0):
        raise ArgumentError(f"thinking_budget is {shown(budget)}; it should be a number of tokens", "thinking_budget")
    tools, choice = options.get("tools"), options.get("tool_choice") or "auto"
    chat = _with_tools(messages, tools, choice) if _uses_tools(messages, tools, choice) else Chat([])
    return replace(chat, variables=dict(variables or {}), output=output_of(options), thinking_budget=budget)


def with_plain_contents(messages: Any) -> Any:
    """The messages, with a string for a content of None or of text parts, which many templates would print or drop."""
    if not isinstance(messages, list | tuple):
        return messages  # the template's own check refuses it
    check_counts(messages, None)
    return [_with_plain_content(message, index) for index, message in enumerate(messages)]


def _with_plain_content(message: object, index: int) -> object:
    if not isinstance(message, Mapping) or not isinstance(content := message.get("content", ""), list | None):
        return message
    if content is None and message.get("role") != "assistant":
        raise ArgumentError(f"messages[{index}].content is None; it should be a string", "messages")
    try:
        return {**message, "content": _text_of(content)}
    except ValueError as error:
        raise ArgumentError(f"messages[{index}].content is {shown(content)}; {error}", "messages") from None


def _uses_tools(messages: object, tools: object, tool_choice: object) -> bool:
    if tools or tool_choice not in ("auto", "none"):
        return True
    return isinstance(messages, list | tuple) and any(
        isinstance(message, Mapping) and message.get("tool_calls") for message in messages
    )


def _with_tools(messages: object, tools: Iterable[ToolLike] | None, tool_choice: object) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise ArgumentError(f"messages is {shown(messages)}; it should be a list of one or more messages", "messages")
    if not isinstance(tools, list | tuple | None):
        raise ArgumentError(f"tools is {shown(tools)}; it should be a list of tools, even of just one", "tools")
    check_counts(messages, tools)
    turns = _turns([_checked(_Message, message, "messages", index) for index, message in enumerate(messages)])
    offered = [_tool(tool, index) for index, tool in enumerate(tools or ())]
    if tool_choice in ("auto", "none", "required"):
        return Chat(turns, [] if tool_choice == "none" else offered, must_call=tool_choice == "required")
    choice = _function_in(tool_choice)
    name = choice.get("name") if isinstance(choice, Mapping) else getattr(choice, "__name__", choice)
    if not isinstance(name, str):
        wanted = '"auto", "none", "required" or the name of a tool'
        raise ArgumentError(f"tool_choice is {shown(tool_choice)}; it should be {wanted}", "tool_choice")
    return Chat(turns, offered, must_call=True, named_tool=name, one_call=True)


def _turns(messages: list[_Message]) -> list[Turn]:
    """transformers lets calls and results go without ids. A result then answers the first call that has none yet."""
    turns: list[Turn] = []
    unanswered: list[str] = []
    for message in messages:
        calls = [
            Call(call.id or f"call_{len(turns)}_{index}", call.name, call.arguments)
            for index, call in enumerate(message.tool_calls or ())
        ]
        reasoning, content, call_id = "", message.content, message.tool_call_id
        if message.role == "assistant":
            reasoning, content = split_reasoning(content)
            unanswered = [call.id for call in calls]
        elif message.role == "tool" and unanswered:
            call_id = call_id or unanswered[0]
            unanswered = [other for other in unanswered if other != call_id]
        role = "system" if message.role == "developer" else message.role
        turns.append(Turn(role, content, message.reasoning or reasoning, calls, call_id, message.name))
    return turns


def _tool(tool: object, index: int) -> Tool:
    if callable(tool):
        try:
            name, parameters = getattr(tool, "__name__", None), TypeAdapter(cast(Any, tool)).json_schema()
        except PydanticUserError as error:
            message = f"tools[{index}] is {shown(tool)}; its parameters should have types that JSON can hold"
            raise ArgumentError(message, "tools") from error
        tool = {"name": name, "description": inspect.cleandoc(tool.__doc__ or "") or None, "parameters": parameters}
    checked = _checked(_Tool, _function_in(tool), "tools", index)
    if not _is_json(checked.parameters):
        raise ArgumentError(f"tools[{index}].parameters is {shown(checked.parameters)}; it should be JSON", "tools")
    return Tool(checked.name, checked.description, checked.parameters, bool(checked.strict))


@functools.lru_cache(64)
def _schema_of(model: type[BaseModel]) -> Json:
    try:
        return model.model_json_schema(schema_generator=_ClosedObjects)
    except PydanticUserError as error:
        message = f"schema is {model.__name__}; its fields should have types that JSON can hold"
        raise ArgumentError(message, "schema") from error


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _checked(model: type[_Model], value: object, argument: str, index: int) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = field_name((argument, index, *error["loc"]))
        problem = "missing" if error["type"] == "missing" else f"{shown(error['input'])}; {requirement(error)}"
        raise ArgumentError(f"{name} is {problem}", argument) from None
