"""From a row of `warpsmith batch` to a request, and from its answer to the fields of a record."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from pydantic_core import from_json

from warpsmith.chat.batch import Request
from warpsmith.chat.engine import Engine
from warpsmith.chat.formats import Json
from warpsmith.errors import ArgumentError, NumericalError, shown

_LABELS = ("id", "custom_id", "metadata")  # copied to the record
_SYNONYMS = {"max_completion_tokens": "max_tokens"}
_EXAMPLES = '{"messages": [{"role": "user", "content": "Hello"}]} or {"prompt": "Once upon"}'

WithDefaults = Callable[[Json, bool], Any]  # completes a row's options, given whether the answer has an end


def answer_rows(
    engine: Engine, rows: Iterable[tuple[int, bytes]], with_defaults: WithDefaults, write: Callable[[int, Json], None]
) -> None:
    """Calls `write` once for each row, as it ends, with its line and its answer or its error."""
    under_way: dict[Request, tuple[int, Json]] = {}

    def requests() -> Iterator[Request]:
        for line, text in rows:
            labels: Json = {}
            try:
                row = _parse(text)
                labels = {name: row.pop(name) for name in _LABELS if name in row}
                request = _request(engine, row, with_defaults)
            except ArgumentError as error:
                write(line, labels | {"error": str(error)})
            else:
                under_way[request] = line, labels
                yield request

    with closing(engine.run(requests())) as ended:
        for request in ended:
            line, labels = under_way.pop(request)
            write(line, labels | _outcome(request))


def _parse(text: bytes) -> Json:
    try:
        row = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ArgumentError(f"the row is not valid JSON in UTF-8: {str(error).replace('line 1 ', '')}") from None
    if not isinstance(row, dict):
        raise ArgumentError(f"the row is {shown(row)}; it should be like {_EXAMPLES}")
    return row


def _request(engine: Engine, row: Json, with_defaults: WithDefaults) -> Request:
    if isinstance(row.get("body"), dict) and row.keys() <= {"method", "url", "body"}:  # OpenAI's Batch API
        row = row["body"]
    row = {_SYNONYMS.get(name, name): value for name, value in row.items() if value is not None and name != "model"}
    if "response_format" in row:
        row |= _schema_in(row.pop("response_format"))
    if ("messages" in row) == ("prompt" in row):
        raise ArgumentError(f"the row has the fields {shown(list(row))}; it should be like {_EXAMPLES}")
    if isinstance(bias := row.get("logit_bias"), dict):  # JSON's keys are strings
        row["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: bias[key] for key in bias}
    if "messages" in row:
        return engine.chat_request(row.pop("messages"), with_defaults(row, True))
    return engine.prompt_request("prompt", row.pop("prompt"), with_defaults(row, "schema" in row or "regex" in row))


def _schema_in(response_format: object) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"schema": schema}
    raise ArgumentError(f"response_format is {shown(response_format)}; it should be as in OpenAI's chat API")


def _outcome(request: Request) -> Json:
    done = request.completion
    try:
        fields: Json = {"text": done.text}
    except (ArgumentError, NumericalError) as error:
        return {"error": str(error)}
    if reasoning := request.text_of("reasoning"):
        fields = {"text": request.text_of("text"), "reasoning": reasoning}
    if done.tool_calls:
        fields["tool_calls"] = done.tool_calls
    for name in ("parsed", "logprobs", "prompt_logprobs"):
        if (value := getattr(done, name)) is not None:
            fields[name] = value
    counts = {"prompt_tokens": done.prompt_tokens, "completion_tokens": len(done.token_ids)}
    return fields | {"finish_reason": done.finish_reason} | counts
