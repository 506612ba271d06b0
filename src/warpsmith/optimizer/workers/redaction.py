"""Redaction of keys from prompts, transcripts and proposed kernels."""

import os
import re

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_MIN_LENGTH = 8  # a shorter value is a placeholder such as "none", and may well be a word of the kernel

_named: set[str] = set()


def treat_as_secret(variable: str) -> None:
    """Redact this variable's value for every worker, since an agent inherits the variables that hold models' keys."""
    _named.add(variable)


def secrets() -> list[str]:
    """The values to redact, longest first, since one may contain another."""
    values = {value.strip() for name, value in os.environ.items() if name in _named or _SECRET_NAME.search(name)}
    return sorted((value for value in values if len(value) >= _MIN_LENGTH), key=len, reverse=True)


def redact(text: str, known: list[str] | None = None) -> str:
    for secret in secrets() if known is None else known:
        text = text.replace(secret, "REDACTED")
    return text
