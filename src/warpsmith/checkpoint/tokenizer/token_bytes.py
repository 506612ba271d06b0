"""The bytes that a token stands for, in the two ways that vocabularies write them."""

import re

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTES = {chr(byte): bytes([byte]) for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): bytes([byte]) for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def byte_level(token: str) -> bytes:
    return b"".join(_BYTES.get(character) or utf8(character) for character in token)


def byte_fallback(token: str) -> bytes | None:
    """The byte of a token like <0x0A>, and None for any other."""
    match = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else None
