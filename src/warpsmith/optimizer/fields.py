"""The base class and field types of a plan's settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from warpsmith.judge.problem.documents import NOT_BOOLEAN

Count = Annotated[int, Field(ge=1), NOT_BOOLEAN]
Words = Annotated[str, Field(min_length=1)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)


class Fields(BaseModel):
    """A group of settings. An unknown field is an error, since nobody would notice an unattended job ignoring it."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )
