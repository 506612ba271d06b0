"""The arguments of one attention call, in the single form that the reference and every kernel take."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES

FP8 = torch.float8_e4m3fn
MAX_ROWS = 1 << 29  # kernels add and subtract positions in 32 bits
MAX_HEAD_DIM = 512  # the queries of four prefill warps then take 64 KB of shared memory
MAX_LATENT_DIM = 768  # of an MLA latent with its RoPE part


class AttentionShape(NamedTuple):
    """What a kernel knows of a call when it is compiled. It holds no length, so a server soon stops compiling."""

    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    query_heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    page_size: int = 0  # 0 without a page table
    latent: bool = False  # MLA: the values are the keys' leading columns
    fused_rope: bool = False  # the decode kernel does `rope_and_append` too
    sparse: bool = False  # the decode kernel is the last stage of a layer of sparse attention

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.query_heads // self.kv_heads

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q_dtype == FP8 else self.q_dtype


class AttentionParams(NamedTuple):
    """The tensors and options of a call.

    A sequence's keys are its slots `kv_starts` to `kv_lengths - 1`, both kept within `capacity`. Its last query stands
    at the last of them, and the others before it in order.
    """

    q: Tensor  # [sequences, heads, queries, head_dim]; with `cu_seqlens_q`, [1, heads, tokens, head_dim]
    k: Tensor  # [sequences or pages, kv_heads, slots, head_dim]
    v: Tensor  # the same, with head_dim_v
    scale: float  # not negative
    causal: bool = False
    window: int | None = None  # only if causal
    sinks: Tensor | None = None  # float32 [heads]: a score that joins the softmax as it is, with a value of zero
    kv_starts: Tensor | None = None  # int32 [sequences]
    kv_lengths: Tensor | None = None  # int32 [sequences]
    page_table: Tensor | None = None  # int32 [sequences, pages]; entries that hold no visible key are never read
    cu_seqlens_q: Tensor | None = None  # int32 [sequences + 1]
    q_scale: Tensor | None = None  # float32 [heads], of any stride
    k_scale: Tensor | None = None  # float32 [kv_heads], of any stride
    v_scale: Tensor | None = None  # the same
    latent: bool = False  # `v` is a view of the leading columns of `k`, and there are no sinks or scale tensors

    @property
    def shape(self) -> AttentionShape:
        q, k, v = self[:3]
        _, kv_heads, slots, head_dim = k.shape
        page_size = 0 if self.page_table is None else slots
        return AttentionShape(q.dtype, k.dtype, q.shape[1], kv_heads, head_dim, v.shape[3], page_size, self.latent)

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def decode_rows(self) -> int | None:
        """The sequences, if each is known to have one query. It is None for a prefill."""
        return self.q.shape[0] if self.cu_seqlens_q is None and self.q.shape[2] == 1 else None

    @property
    def capacity(self) -> int:
        """The slots that a sequence has room for."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    def new_results(self, with_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        """Allocates the output and each row's LSE (the log of its sum of exponentials), both indexed as `q` is."""
        batch, heads, queries, _ = self.q.shape
        tokens_first = self.cu_seqlens_q is not None or self.q.stride(1) < self.q.stride(2)

        def empty(dtype: torch.dtype, *last: int) -> Tensor:
            if tokens_first:
                return self.q.new_empty(batch, queries, heads, *last, dtype=dtype).transpose(1, 2)
            return self.q.new_empty(batch, heads, queries, *last, dtype=dtype)

        return empty(self.shape.output_dtype, self.v.shape[3]), empty(torch.float32) if with_lse else None

    def for_kernels(self) -> "AttentionParams":
        """The call as kernels read it: rows in aligned 16-byte chunks, and dense indices. Other views are copied."""
        most = MAX_LATENT_DIM if self.latent else MAX_HEAD_DIM
        tensors = {"q": self.q, "k": self.k, "v": self.v}
        for name, x in tensors.items():
            vec = MAX_LOAD_BYTES // x.itemsize
            if x.shape[3] % vec or x.shape[3] > most:
                raise ArgumentError(
                    f"{name} has heads of {x.shape[3]}; on a GPU they should be a multiple of {vec} up to {most}"
                )
        copies = {name: _aligned_copy(x) for name, x in tensors.items() if not _is_aligned(x)}
        for name in "sinks", "kv_starts", "kv_lengths", "page_table", "cu_seqlens_q":
            if (x := getattr(self, name)) is not None and x.stride(-1) != 1:
                copies[name] = x.contiguous()
        return self._replace(**copies) if copies else self  # type: ignore[arg-type]


def scales_argument(scales: Tensor | None) -> jit.Argument:
    """A kernel's `Scales`."""
    return scales, 0 if scales is None else scales.stride(0)


def _is_aligned(x: Tensor) -> bool:
    outer, head, row, column = x.stride()
    return column == 1 and (x.data_ptr() | (outer | head | row) * x.itemsize) % MAX_LOAD_BYTES == 0


def _aligned_copy(x: Tensor) -> Tensor:
    distinct = x if x.stride(0) else x[:1]  # packed keys are one tensor, which every sequence sees
    return distinct.new_empty(distinct.shape).copy_(distinct).expand(x.shape)
