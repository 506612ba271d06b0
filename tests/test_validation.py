from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from warpsmith.validation import field_name, requirement


class Point(BaseModel):
    x: int


def refuse(value):
    raise ValueError("it should be {even}")


def first_error(annotation, value):
    with pytest.raises(ValidationError) as invalid:
        TypeAdapter(annotation).validate_python(value)
    return invalid.value.errors()[0]


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (Point, 3, "be an object"),
        (dict[str, int], [], "be an object"),
        (tuple[int, ...], 3, "be a list"),
        (int, "x", "be a valid integer"),
        (int, 1.5, "be a valid integer"),
        (float, "1:30", "be a valid number"),
        (bool, 7, "be true or false"),
        (str, 7, "be a valid string"),
        (Annotated[float, Field(allow_inf_nan=False)], float("nan"), "be a finite number"),
        (Annotated[int, Field(gt=0)], 0, "be greater than 0"),
        (Annotated[int, Field(ge=1)], 0, "be greater than or equal to 1"),
        (Annotated[int, Field(lt=2)], 2, "be less than 2"),
        (Annotated[int, Field(le=2)], 3, "be less than or equal to 2"),
        (Annotated[str, Field(min_length=1)], "", "not be empty"),
        (Annotated[list[int], Field(min_length=1)], [], "not be empty"),
        (Annotated[list[int], Field(min_length=2)], [1], "have at least 2 items"),
        (Annotated[list[int], Field(max_length=2)], [1, 2, 3], "have at most 2 items"),
        (Annotated[str, Field(min_length=2)], "a", "have at least 2 characters"),
        (Annotated[str, Field(max_length=2)], "abc", "have at most 2 characters"),
        (Annotated[str, Field(pattern="^a{2}$")], "b", "match the pattern ^a{2}$"),
        (Literal["a", "b"], "c", "be 'a' or 'b'"),
        (Annotated[int, AfterValidator(refuse)], 1, "be {even}"),
    ],
)
def test_the_wording_does_not_depend_on_pydantics_message(annotation, value, words):
    assert requirement(first_error(annotation, value) | {"msg": "reworded"}) == f"it should {words}"


def test_an_unlisted_type_keeps_pydantics_message():
    error = first_error(Annotated[int, Field(multiple_of=2)], 1)
    assert requirement(error) == error["msg"]


def test_field_names():
    assert field_name(["workers", 0, "kind"]) == "workers[0].kind"
    assert field_name(["a\nb"]) == r"'a\nb'"
