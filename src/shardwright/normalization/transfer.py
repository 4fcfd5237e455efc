"""Copies from the host to a device, each byte once and in its final dtype."""

from typing import Any

import torch

SLAB = 4 << 20  # bytes in each of the two pinned buffers, which stay in the cache
_LARGE = 1 << 20  # a smaller copy gains nothing from them


class Transfer:
    """Large copies go through two pinned buffers on a side stream: the host fills one while the other is sent."""

    def __init__(self, device: torch.device, slab: int = SLAB) -> None:
        self.device, self.slab = device, slab
        self.stream: Any = None
        self.buffers: list[tuple[torch.Tensor, Any]] = []

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        self.buffers.clear()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """The target may be read once the `with` block has ended."""
        if target.is_cpu or not source.is_cpu:
            target.copy_(source)
        elif target.nbytes < min(_LARGE, self.slab) or not (source.is_contiguous() and target.is_contiguous()):
            target.copy_(source.to(target.dtype))
        else:
            self._stream(target.view(-1), source.view(-1))

    def _stream(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self.stream is None:
            self.stream = torch.Stream(self.device)
            for _ in range(2):
                pinned = torch.empty(self.slab, dtype=torch.uint8, device="cpu", pin_memory=True)
                self.buffers.append((pinned, torch.Event(self.device)))
        # The allocator may have handed out memory that earlier work on the current stream still uses.
        self.stream.wait_stream(torch.accelerator.current_stream(self.device))
        length = self.slab // target.dtype.itemsize
        for to, part in zip(target.split(length), source.split(length), strict=True):
            self.buffers.reverse()
            pinned, sent = self.buffers[0]
            sent.synchronize()
            staged = pinned.view(to.dtype)[: len(part)].copy_(part)  # reads the file's pages, and casts
            with self.stream:
                to.copy_(staged, non_blocking=True)
            sent.record(self.stream)
