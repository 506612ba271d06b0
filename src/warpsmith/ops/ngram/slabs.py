"""A table in several allocations of pinned host memory, whose rows a GPU reads in place."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.jit import selfcheck
from warpsmith.jit.signature import extents_of
from warpsmith.jit.sizes import ceil_div

THREADS = 128


class Slabs:
    def __init__(self, slabs: Sequence[Weight], device: torch.device) -> None:
        """All but the last have as many rows."""
        readers, matrices = zip(*map(formats.describe, slabs), strict=True)
        self._slabs, self._reader, (self._rows, self._width) = slabs, readers[0], slabs[0].shape
        gpu = jit.gpu_for(device)
        assert gpu is not None
        fields = [
            [gpu.address_of(codes), 0 if headers is None else gpu.address_of(headers), *strides]
            for codes, headers, *strides in matrices
        ]
        self._matrices = torch.tensor(fields, device=device)
        self._argument = jit.Fields.of(self._matrices, self._rows)
        self._argument.extents += extents_of(matrices)

    def read(self, gpu: jit.Gpu, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """[ids, width], for int32 `ids` that lie within the table."""
        if not gpu.verified:
            gpu = self._checked(gpu, dtype)
        y = ids.new_empty(len(ids), self._width, dtype=dtype)
        blocks = ceil_div(y.numel() // self._reader.vec, THREADS)
        _kernel(gpu, self._reader, self._width, dtype).launch(blocks, THREADS, self._argument, ids, len(ids), y)
        return y

    def _checked(self, gpu: jit.Gpu, dtype: torch.dtype) -> jit.Gpu:
        """The self-check, on some rows of the last slab."""

        def trial(gpu: jit.Gpu, inputs: selfcheck.Inputs) -> list[selfcheck.Comparison]:
            *others, last = self._slabs
            rows = selfcheck.some_rows(last.shape[0])
            expected = formats.rows_of(last, torch.tensor(rows, device=last.device)).double()
            selfcheck.require_signal(expected, dtype)
            actual = self.read(gpu, inputs.integers(rows) + len(others) * self._rows, dtype)
            return [selfcheck.Comparison(actual, expected, selfcheck.ROUNDING[dtype])]

        key = "read_rows", self._reader, self._width, dtype
        return selfcheck.passing("n-gram table", gpu, self._matrices.device, lambda _: key, trial)


@functools.cache
def _kernel(gpu: jit.Gpu, reader: formats.Reader, width: int, dtype: torch.dtype) -> jit.Kernel:
    source = Path(__file__).with_name("read_rows.cu")
    return gpu.kernel(source, READER=reader.name, WIDTH=width, ELEMENT=dtype, THREADS=THREADS)
