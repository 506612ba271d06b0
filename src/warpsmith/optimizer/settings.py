"""The fields of a plan's front matter. Users' plans depend on them: add fields, but never change what one means."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from warpsmith.judge.problem.documents import NOT_BOOLEAN
from warpsmith.optimizer.autotune.cases import Subject
from warpsmith.optimizer.fields import ONE_OR_MANY, Count, Fields, Words

VERSION = 1

Language = Literal["cuda", "cute", "triton", "cpp"]
_Minutes = Annotated[float, Field(gt=0, le=10**7, allow_inf_nan=False), NOT_BOOLEAN]
_Share = Annotated[float, Field(gt=0, le=1), NOT_BOOLEAN]
_Paths = Annotated[tuple[Words, ...], ONE_OR_MANY]


class Endpoint(Fields):
    """A language model. `key_env` names the variable that holds its key."""

    model: Words
    api: Literal["openai", "anthropic"] = "openai"
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if self.api == "openai" and self.url is None:
            raise ValueError("it should have a url, such as http://127.0.0.1:8080/v1")
        return self


class _Worker(Fields):
    count: Annotated[Count, Field(le=1024)] = 1
    language: Language | None = None  # by default, what suits the device


class SearchSettings(_Worker):
    kind: Literal["search"] = "search"


class ModelSettings(_Worker, Endpoint):
    kind: Literal["model"] = "model"
    tokens: Count | None = None  # for the whole job, shared by the copies
    context: Count = 32_000  # tokens that a request and its reply may take together


class CommandSettings(_Worker):
    kind: Literal["command"] = "command"
    run: Words
    minutes: _Minutes = 20  # for each task


WorkerSettings = SearchSettings | ModelSettings | CommandSettings


class Budget(Fields):
    """The budget of the whole job, over all its runs. The job ends when either part is spent."""

    minutes: _Minutes | None = None
    attempts: Count | None = None


class Settings(Fields):
    version: Annotated[Literal[1], NOT_BOOLEAN] = 1
    problems: Annotated[_Paths, Field(min_length=1)] = ()
    tune: tuple[Annotated[Subject, Field(discriminator="kind")], ...] = ()
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    budget: Budget = Budget(minutes=30)
    workers: tuple[Annotated[WorkerSettings, Field(discriminator="kind")], ...] = Field(
        (SearchSettings(),), min_length=1
    )
    planner: Endpoint | None = None
    docs: _Paths = ()
    libraries: Literal["allowed", "forbidden"] = "allowed"
    sandbox: Literal["auto", "none"] = "auto"
    cluster: Words | None = None
    shares: dict[str, _Share] = Field(default_factory=dict)  # of a model's time, by problem
    inputs: Words | None = None  # a file of the model's example inputs
    knob_trials: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 6  # for each new kernel by a model or an agent
    lessons: _Paths = ()  # earlier jobs' results
    seed: Annotated[int, Field(ge=0), NOT_BOOLEAN] = 0
