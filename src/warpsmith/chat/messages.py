"""Python's messages and tools, in the shapes that OpenAI and transformers use, checked and made into a `Chat`."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PydanticUserError, TypeAdapter, ValidationError

from warpsmith.chat.formats import Call, Chat, Json, Tool, Turn
from warpsmith.chat.limits import MAX_STOP_LENGTH, MAX_STOPS, TOOL_NAME, check_counts
from warpsmith.chat.model import split_reasoning
from warpsmith.errors import ArgumentError, shown
from warpsmith.validation import field_name, requirement

ToolLike = Mapping[str, Any] | Callable[..., Any]

_Model = TypeVar("_Model", bound=BaseModel)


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
    return "\n".join(part["text"] for part in content)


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


def uses_tools(messages: object, tools: object, tool_choice: object) -> bool:
    """Whether the chat format must write the conversation. Any other goes to the template as it is."""
    if tools or tool_choice not in ("auto", "none"):
        return True
    return isinstance(messages, list | tuple) and any(
        isinstance(message, Mapping) and message.get("tool_calls") for message in messages
    )


def chat_of(messages: object, tools: Iterable[ToolLike] | None, tool_choice: object) -> Chat:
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


def check_variables(variables: object) -> Json:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        message = f"chat_template_kwargs is {shown(variables)}; it should be a dict of the template's variables"
        raise ArgumentError(message, "chat_template_kwargs")
    return dict(variables)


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
            name, parameters = getattr(tool, "__name__", None), TypeAdapter(tool).json_schema()
        except PydanticUserError as error:
            message = f"tools[{index}] is {shown(tool)}; its parameters should have types that JSON can hold"
            raise ArgumentError(message, "tools") from error
        tool = {"name": name, "description": inspect.cleandoc(tool.__doc__ or "") or None, "parameters": parameters}
    checked = _checked(_Tool, _function_in(tool), "tools", index)
    return Tool(checked.name, checked.description, checked.parameters)


def _checked(model: type[_Model], value: object, argument: str, index: int) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = field_name((argument, index, *error["loc"]))
        problem = "missing" if error["type"] == "missing" else f"{shown(error['input'])}; {requirement(error)}"
        raise ArgumentError(f"{name} is {problem}", argument) from None
