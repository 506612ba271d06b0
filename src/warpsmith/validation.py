"""The wording of Pydantic's validation errors, for files and HTTP requests alike.

It is keyed on each error's `type`, which Pydantic keeps stable, and never on its English message.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# What the value should do. The fields in braces come from the error's context.
_REQUIREMENTS = {
    **dict.fromkeys(("model_type", "model_attributes_type", "dict_type"), "be an object"),
    **dict.fromkeys(("list_type", "tuple_type"), "be a list"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "be a valid integer"),
    **dict.fromkeys(("float_type", "float_parsing"), "be a valid number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "be true or false"),
    **dict.fromkeys(("string_type", "string_unicode"), "be a valid string"),
    "finite_number": "be a finite number",
    "greater_than": "be greater than {gt}",
    "greater_than_equal": "be greater than or equal to {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be less than or equal to {le}",
    "too_short": "have at least {min_length} items",
    "too_long": "have at most {max_length} items",
    "string_too_short": "have at least {min_length} characters",
    "string_too_long": "have at most {max_length} characters",
    "string_pattern_mismatch": "match the pattern {pattern}",
    "literal_error": "be {expected}",
    "union_tag_invalid": "be one of {expected_tags}",
    "union_tag_not_found": "be an object with the field {discriminator}",
}


def requirement(error: Mapping[str, Any]) -> str:
    """What an invalid value should be, as a clause such as "it should be a list".

    A validator's `ValueError` is quoted as it is, so it should hold such a clause. A type of error that has no entry
    keeps Pydantic's message.
    """
    kind, context = error["type"], error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if context.get("min_length") == 1:
        return "it should not be empty"
    return f"it should {_REQUIREMENTS[kind].format_map(context)}" if kind in _REQUIREMENTS else str(error["msg"])


def field_name(location: Iterable[str | int]) -> str:
    """The path to a value, such as `workers[0].kind`. Control characters in it are escaped."""
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")
    return name if name.isprintable() else ascii(name)
