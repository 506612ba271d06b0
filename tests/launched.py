"""A record of the kernel variants that tests have launched, from which `test_targets.py` compiles."""

import functools
import json
from pathlib import Path

from warpsmith.jit import cache
from warpsmith.jit.variant import PACKAGE, Variant, read_with_headers

FOLDER = Path(__file__).parents[1] / "build" / "launched"


def folder_of(source):
    """It changes with the source and its headers, so that macros which no longer apply are forgotten."""
    texts = read_with_headers([source], Variant(source, ()).include_path)
    return FOLDER / f"{source.stem}-{cache.fingerprint(texts)}"


@functools.cache
def record(variant):
    if variant.source.is_relative_to(PACKAGE):
        text = json.dumps(variant.macros)
        cache.write_atomically(folder_of(variant.source) / f"{cache.fingerprint([text])}.json", text.encode())


def variants_of(source):
    records = sorted(folder_of(source).glob("*.json"))
    return [Variant(source, tuple(map(tuple, json.loads(path.read_text())))) for path in records]
