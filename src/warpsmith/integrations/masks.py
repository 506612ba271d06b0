"""transformers' attention masks as the bounds that `attention` takes. No mask is ever made in memory."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError


class Mask(NamedTuple):
    """What a model hands to its layers in place of a mask."""

    causal: bool
    keys: int | None = None  # how many it was made for
    window: int | None = None
    kv_starts: Tensor | None = None
    kv_lengths: Tensor | None = None
    packed_starts: Tensor | None = None  # of the sequences, when the batch's rows are laid end to end
    # With padding between tokens: orders of the keys and of the queries that put it first.
    key_order: Tensor | None = None
    query_order: Tensor | None = None

    @property
    def ndim(self) -> int:
        """transformers leaves a mask of four dimensions as it is."""
        return 4

    @property
    def dtype(self) -> NoReturn:
        raise unsupported("a model that edits its mask as a tensor")


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **_options: Any,
) -> Mask:
    """A mask function. Keys start at the position `kv_offset`, and a static cache has more than it has filled."""
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead of a model that it may compile
        return attention_mask
    mask = _pattern(mask_function, Mask(causal=False, keys=kv_length))
    stop = q_offset + q_length - kv_offset if mask.causal else kv_length
    if attention_mask is None and isinstance(stop, int) and stop == kv_length:
        return mask
    stops = torch.zeros(batch_size, dtype=torch.int32, device=device) + stop
    if attention_mask is None:
        return mask._replace(kv_lengths=stops.int())

    given = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    real = torch.nn.functional.pad(given, (0, kv_length - given.shape[1]))
    real = real & (torch.arange(kv_length, device=device) < stops[:, None])
    counts, starts = real.sum(1), real.byte().argmax(1)
    unbroken = ((real.diff(dim=1, prepend=torch.zeros_like(real[:, :1])) & real).sum(1) <= 1).all()
    if torch.compiler.is_compiling() or (real.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(unbroken, "a compiled or captured model takes padding only at the ends of a sequence")
    elif not unbroken:
        return _with_padding_first(mask, real, stops, q_length)
    # Causal tokens never see the padding after them, and it keeps the last query level with the last key.
    return mask._replace(kv_starts=starts.int(), kv_lengths=(stops if mask.causal else starts + counts).int())


def unsupported(what: str) -> ArgumentError:
    return ArgumentError(f'attn_implementation="warpsmith" cannot compute {what}. Use "sdpa" or "eager".')


def _pattern(function: Any, mask: Mask) -> Mask:
    """Add one of the functions that transformers builds its masks from. Trying it out would take quadratic time."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        return mask._replace(causal=True)
    return mask if function is bidirectional_mask_function else _closure_pattern(function, mask)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _closure_pattern(function: Any, mask: Mask) -> Mask:
    """Dynamo cannot look into a closure."""
    maker = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    match maker, inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}:
        case "and_masks", {"mask_functions": parts}:
            for part in parts:
                mask = _pattern(part, mask)
            return mask
        case "sliding_window_overlay", {"sliding_window": window}:
            return mask._replace(window=min(window, mask.window or window))
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequences}:
            firsts = torch.nn.functional.pad(sequences.diff(dim=1) != 0, (1, 0), value=True).flatten()
            starts = torch.nn.functional.pad(firsts, (0, 1), value=True).nonzero()[:, 0]
            return mask._replace(packed_starts=starts.int())
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            # Positions rise by one within a packed sequence, and our patterns depend only on their differences.
            return _pattern(inner, mask)
    raise unsupported(f"a mask made by {maker}")


def _with_padding_first(mask: Mask, real: Tensor, stops: Tensor, q_length: int) -> Mask:
    if mask.window is not None:
        raise unsupported("a sliding window over padding that lies between tokens")
    mask = mask._replace(kv_starts=(~real).sum(1).int(), key_order=real.argsort(dim=1, stable=True))
    if not mask.causal:
        return mask
    slots = stops[:, None] + torch.arange(-q_length, 0, device=real.device)
    return mask._replace(query_order=real.gather(1, slots).argsort(dim=1, stable=True))
