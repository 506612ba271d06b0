"""The fields of SOL-ExecBench's definition.json and workload.jsonl."""

from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictBool, field_validator

from warpsmith.judge.problem.base import Tolerance
from warpsmith.judge.problem.documents import NOT_BOOLEAN, Schema
from warpsmith.judge.problem.limits import MAX_DIMENSIONS

DTYPES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float4_e2m1": torch.float4_e2m1fn_x2,
    "float4_e2m1fn_x2": torch.float4_e2m1fn_x2,
    "int64": torch.int64,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "bool": torch.bool,
}


def _known_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"it should be one of {', '.join(DTYPES)}")
    return name


def _scalar(value: object) -> object:
    if not isinstance(value, int | float) or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        raise ValueError("it should be a 64-bit number, true or false")
    return value


Text = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=0, lt=2**63), NOT_BOOLEAN]
_TextOrInteger = Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class ConstantAxis(Schema):
    type: Literal["const"]
    value: _Count


class VariableAxis(Schema):
    type: Literal["var"]


class ExpressionAxis(Schema):
    type: Literal["expr"]
    expression: Text


class TensorSpec(Schema):
    shape: Annotated[tuple[_TextOrInteger, ...], Field(max_length=MAX_DIMENSIONS)] | None  # None for a Python scalar
    dtype: Annotated[str, AfterValidator(_known_dtype)]
    description: str | None = None
    constant: StrictBool = False
    scratch: StrictBool = False


class Definition(Schema):
    name: Text
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, Annotated[ConstantAxis | VariableAxis | ExpressionAxis, Field(discriminator="type")]]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec] = Field(min_length=1)
    reference: Text
    constraints: tuple[str, ...] | None = None
    custom_inputs_entrypoint: str | None = None


class RandomInput(Schema):
    type: Literal["random"]


class ScalarInput(Schema):
    type: Literal["scalar"]
    value: Annotated[Any, PlainValidator(_scalar)]


class StoredInput(Schema):
    type: Literal["safetensors"]
    path: Text
    tensor_key: Text


class CustomInput(Schema):
    type: Literal["custom"]


class WorkloadLine(Schema):
    uuid: _TextOrInteger
    axes: dict[str, _Count]
    inputs: dict[str, Annotated[RandomInput | ScalarInput | StoredInput | CustomInput, Field(discriminator="type")]]
    tolerance: Tolerance = Tolerance()

    @field_validator("tolerance", mode="before")
    @classmethod
    def _null_is_default(cls, value: object) -> object:
        return {} if value is None else value
