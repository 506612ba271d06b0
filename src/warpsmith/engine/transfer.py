"""Copies between the host and the device that keep the host from waiting. On the CPU they are plain."""

from typing import Any

import numpy as np
import torch


def upload(source: torch.Tensor | np.ndarray, target: torch.Tensor) -> torch.Tensor:
    """Queues a copy. PyTorch keeps the pinned buffer from reuse until the copy has run."""
    source = torch.from_numpy(source) if isinstance(source, np.ndarray) else source
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def to_device(values: np.ndarray, device: torch.device, dtype: type[np.generic] = np.int32) -> torch.Tensor:
    source = torch.from_numpy(values.astype(dtype, copy=False))
    return upload(source, torch.empty_like(source, device=device))


class Download:
    """The values that tensors have at this point in the stream. Reading them waits for nothing later."""

    def __init__(self, *sources: torch.Tensor) -> None:
        self._values = [source.to("cpu", non_blocking=True, copy=True) for source in sources]  # pinned, if from a GPU
        self._arrived = torch.cuda.current_stream(sources[0].device).record_event() if sources[0].is_cuda else None

    def wait(self) -> list[torch.Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values

    def read(self) -> list[list[Any]]:
        return [values.tolist() for values in self.wait()]
