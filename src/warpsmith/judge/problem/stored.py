"""Inputs kept in safetensors files."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from warpsmith.errors import FileError
from warpsmith.judge.problem.schema import StoredInput


def read_stored(
    stored: StoredInput, folder: Path, shape: tuple[int, ...], dtype: torch.dtype, field: str
) -> torch.Tensor:
    """The tensor, mapped from its file and not yet read. `field` says who asked, for the errors."""
    path = _find(stored.path, folder)
    if path is None:
        raise FileError(f"{field}.path is {stored.path!r}, which is not in {folder} or a folder above it")
    subject = f"{field}.tensor_key is {stored.tensor_key!r}"
    try:
        with safe_open(path, framework="pt") as file:
            keys = file.keys()
            if stored.tensor_key not in keys:
                raise FileError(f"{subject}, but {path} holds {', '.join(keys[:8]) or 'nothing'}")
            found = file.get_slice(stored.tensor_key).get_shape()
            if found != list(shape):
                raise FileError(f"{subject}, of shape {found} in {path}; the definition says {list(shape)}")
            tensor: torch.Tensor = file.get_tensor(stored.tensor_key)
    except (SafetensorError, OSError) as error:
        raise FileError(f"{field}.path: {path} is cut short, a Git LFS pointer or not safetensors: {error}") from None
    if tensor.dtype != dtype:
        raise FileError(f"{subject}, of type {tensor.dtype} in {path}; the definition says {dtype}")
    return tensor


def _find(written: str, folder: Path) -> Path | None:
    """Paths start at a data set's root, which is above the problem, or of which only the end was copied."""
    path = Path(written.replace("\\", "/"))
    homes = [folder, *([Path(root)] if (root := os.environ.get("FLASHINFER_TRACE_DIR")) else [])]
    candidates = [root / path for root in (*homes, *folder.parents)]
    candidates += [home.joinpath(*path.parts[start:]) for home in homes for start in range(1, len(path.parts))]
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113 (never raises)
