"""The names of version 1 of the tuning table, and the translation of such a table to version 2.

A kernel that is not listed here kept its name, its keys and its fields.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Substitutions = tuple[tuple[str, str], ...]  # each a regular expression and its replacement


class Renaming(NamedTuple):
    """What version 2 calls one kernel of version 1, the fields of its entries, and parts of its keys."""

    kernel: str
    fields: Mapping[str, str]
    key: Substitutions = ()


_SPLIT_K = {"team": "warps_per_row", "depth": "loads_in_flight"}
_GEMV = _SPLIT_K | {"teams": "groups_per_warp", "staged": "smem_input", "resident": "min_blocks_per_sm"}
_SKINNY = _SPLIT_K | {"ahead": "prefetch_next"}
_GEMM = {"rows": "block_m", "columns": "block_n"}
_DECODE_ATTENTION = {
    "warp_keys": "keys_per_warp",
    "resident": "min_blocks_per_sm",
    "splits": "max_splits",
    "solo_keys": "split_kv_threshold",
    "shelves": "smem_stages",
}
_PREFILL_ATTENTION = {"bands": "m_tiles", "keys": "block_n", "slack": "rescale_threshold"}

_BUCKETS = (" fused$", " normed"), (" sparse$", " one_tile"), (" crowded$", " multi_tile")
_LOADERS = (
    (r"<Grid<.*?>>", ""),  # these keys held the whole code book of IQ3_S and IQ3_XXS
    (r"\bMapped<", "TmaLoader<"),
    (r"\bCopied<", "CpAsyncLoader<"),
    (r"\bDecoded<", "DequantLoader<"),
)

KERNELS = {
    "warp_linear": Renaming("gemv_linear", _GEMV, _BUCKETS),
    "warp_gate_up": Renaming("gemv_gate_up", _GEMV, _BUCKETS),
    "warp_down": Renaming("gemv_down", _GEMV, _BUCKETS),
    "tile_linear": Renaming("skinny_linear", _SKINNY),
    "tile_gate_up": Renaming("skinny_gate_up", _SKINNY, _BUCKETS),
    "tile_down": Renaming("skinny_down", _SKINNY, _BUCKETS),
    "core_linear": Renaming("gemm_linear", _GEMM, _LOADERS),
    "core_gate_up": Renaming("grouped_gemm_gate_up", _GEMM, _LOADERS),
    "core_down": Renaming("grouped_gemm_down", _GEMM, _LOADERS),
    "decode_attention": Renaming("decode_attention", _DECODE_ATTENTION),
    "prefill_attention": Renaming("prefill_attention", _PREFILL_ATTENTION),
    "hopper_attention": Renaming("hopper_attention", _PREFILL_ATTENTION),
    "inner_gradient": Renaming("intermediate_gradient", _GEMM, _LOADERS),
    "input_gradient": Renaming("input_gradient", _GEMM, _LOADERS),
    "weight_gradient": Renaming("weight_gradient", _GEMM, _LOADERS),
}


def migrate(chips: Mapping[str, Any]) -> dict[str, Any]:
    """The `chips` of a version-1 table, as version 2 names them."""
    migrated: dict[str, Any] = {}
    for chip, kernels in chips.items():
        new_kernels = migrated.setdefault(chip.replace(" multiprocessors", " SMs"), {})
        for kernel, entries in kernels.items():
            renaming = KERNELS.get(kernel, Renaming(kernel, {}))
            for key, entry in entries.items():
                for pattern, replacement in renaming.key:
                    key = re.sub(pattern, replacement, key)
                fields = {renaming.fields.get(name, name): value for name, value in entry.items()}
                new_kernels.setdefault(renaming.kernel, {})[key] = fields
    return migrated
