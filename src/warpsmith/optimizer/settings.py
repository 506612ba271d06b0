"""The fields of a plan's front matter. They are a promise: add to them, and never change what one means."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from warpsmith.judge.problem.documents import NOT_BOOLEAN

VERSION = 1

Language = Literal["cuda", "cute", "triton", "cpp"]
_Count = Annotated[int, Field(ge=1), NOT_BOOLEAN]
_Minutes = Annotated[float, Field(gt=0, le=10**7, allow_inf_nan=False), NOT_BOOLEAN]
_Words = Annotated[str, Field(min_length=1)]
_Paths = Annotated[tuple[_Words, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Fields(BaseModel):
    """A misspelt field is refused: nobody watches an unattended job ignore it."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class Endpoint(Fields):
    """A language model. `key_env` names the variable that holds its key."""

    model: _Words
    api: Literal["openai", "anthropic"] = "openai"
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if self.api == "openai" and self.url is None:
            raise ValueError("it should have a url, such as http://127.0.0.1:8080/v1")
        return self


class _Worker(Fields):
    count: Annotated[_Count, Field(le=1024)] = 1
    language: Language | None = None  # by default, what suits the device


class SearchSettings(_Worker):
    kind: Literal["search"] = "search"


class ModelSettings(_Worker, Endpoint):
    kind: Literal["model"] = "model"
    tokens: _Count | None = None  # for the whole job, shared by the copies
    context: _Count = 32_000  # tokens that a request and its reply may take together


class CommandSettings(_Worker):
    kind: Literal["command"] = "command"
    run: _Words
    minutes: _Minutes = 20  # for each task


WorkerSettings = SearchSettings | ModelSettings | CommandSettings


class Budget(Fields):
    """For the whole job, over all its runs. It ends when either is spent."""

    minutes: _Minutes | None = None
    attempts: _Count | None = None


class Settings(Fields):
    version: Annotated[Literal[1], NOT_BOOLEAN] = 1
    problems: Annotated[_Paths, Field(min_length=1)]
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    budget: Budget = Budget(minutes=30)
    workers: tuple[Annotated[WorkerSettings, Field(discriminator="kind")], ...] = Field(
        (SearchSettings(),), min_length=1
    )
    planner: Endpoint | None = None
    docs: _Paths = ()
    libraries: Literal["allowed", "forbidden"] = "allowed"
    cluster: _Words | None = None
    seed: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0
