"""Copies between the host and the device that keep the host from waiting. On the CPU they are plain."""

import torch


def upload(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Queue a copy. PyTorch keeps the pinned buffer from reuse until the copy has run."""
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


class Download:
    """The values that a tensor has at this point in the stream. Reading them waits for nothing later."""

    def __init__(self, source: torch.Tensor) -> None:
        self._values = source.to("cpu", non_blocking=True, copy=True)  # pinned, if it comes from a GPU
        self._arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def read(self) -> list[int]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values.tolist()
