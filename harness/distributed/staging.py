"""Copies tensors to the host from a background thread, while the training thread goes on."""

from collections.abc import Sequence

import torch
from torch import Tensor


class HostCopy:
    """Create it on the training thread, and call `run` on another. The tensors must not change until that returns."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors, self._stream = list(tensors), None
        if device.type != "cpu":
            self._stream = torch.Stream(device)
            self._stream.wait_stream(torch.accelerator.current_stream(device))  # for the work queued so far only

    def run(self) -> list[Tensor]:
        """Makes the side stream and its device the calling thread's current ones."""
        if self._stream is not None:
            torch.accelerator.set_device_index(self._stream.device_index)
            torch.accelerator.set_stream(self._stream)
        try:
            # From an accelerator, a non-blocking copy lands in pinned memory, which torch keeps for the next one.
            return [tensor.to("cpu", non_blocking=True, copy=True) for tensor in self._tensors]
        finally:
            if self._stream is not None:
                self._stream.synchronize()
            self._tensors.clear()  # only now may the allocator reuse their memory
