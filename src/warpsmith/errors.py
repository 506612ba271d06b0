"""Every error that Warpsmith raises on purpose."""

import reprlib


class WarpsmithError(Exception):
    """The base of them all. The message names the argument or file, what it was and what it should be."""


class ArgumentError(WarpsmithError, ValueError):
    """An argument has the wrong type, shape, device or value. `param` names it, if one alone is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(ArgumentError):
    """A prompt does not fit the context. Agents look for the message's first words, and then shorten their history."""

    def __init__(self, size: str, context: int | None = None) -> None:
        limit = f"the context holds {context} tokens with the answer" if context else "no more are allowed"
        super().__init__(f"prompt is too long: it has {size}, and {limit}")


class FileError(WarpsmithError):
    """A file is missing, damaged or describes something that Warpsmith does not support."""


class CapacityError(WarpsmithError):
    """The work does not fit in memory."""


class DeviceError(WarpsmithError):
    """The GPU, its driver or its compiler is missing or has failed."""


class NumericalError(WarpsmithError):
    """The model's logits for one request were NaN, infinite or all zero."""


def shown(value: object) -> str:
    """A short `repr` for a message. Python refuses to write an integer of thousands of digits."""
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a huge number"
