"""Runs an `AttentionParams` on the kernel that `select` chooses, or on the reference."""

from collections.abc import Sequence

from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention import decode, prefill, reference, trial
from warpsmith.ops.attention.params import AttentionParams
from warpsmith.ops.attention.select import DecodeConfig, has_kernel, select
from warpsmith.ops.batch import Span


def run(
    gpu: jit.Gpu | None, params: AttentionParams, with_lse: bool = False, spans: Sequence[Span] | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output, and the LSE if it is asked for.

    `spans` are the host's copy of a packed call's lengths. They spare the reference from reading those from a GPU.
    """
    output, lse = params.new_results(with_lse)
    if output.numel() == 0:
        return output, lse
    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, run, params, with_lse)
    if gpu is None or not has_kernel(gpu, params.decode_rows):
        reference.attention(params, output, lse, spans)
        return output, lse
    params = params.for_kernels()
    config = select(gpu, params.shape, params.decode_rows)
    if isinstance(config, DecodeConfig):
        decode.launch(gpu, config, params, output, lse)
    else:
        prefill.launch(gpu, config, params, output, lse)
    return output, lse
