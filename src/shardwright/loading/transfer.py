"""Copies from the host to a device, each byte once and in its final dtype.

Tensors are cut into pieces, and pieces are packed into batches of one pinned buffer each. To fill a buffer is to copy,
cast or read a batch into it. The link drains a buffer several times faster than one core fills it, so a large model is
filled by several threads. All of them send on the caller's stream, which orders each copy after whatever used the
target's memory before.
"""

import ctypes
import os
import threading
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

import torch

from shardwright._compat.tensors import TORCH_EXTENSION
from shardwright.loading.files import Position, Reader

MIB = 1 << 20
_ALIGNMENT = 512  # of a piece in its buffer, which suits every dtype and the device's copy engine
_BACKLOG = 4  # batches a thread by which the caller may run ahead, allocating device memory while earlier ones cross


@dataclass(frozen=True)
class Settings:
    """How a transfer runs. The defaults suit a small model, and `make bench-gpu` sweeps all three."""

    threads: int = 0  # with none, the caller fills the buffers, on torch's intra-op threads
    buffer_bytes: int = 4 * MIB
    read_files: bool = False  # with read(), which takes no page faults, in place of touching a mapping

    @property
    def buffers(self) -> int:
        """One for each thread to fill, and half as many again on their way."""
        return max(self.threads + self.threads // 2, 2)


def choose_settings(device: torch.device, nbytes: int, ranks_on_node: int) -> Settings:
    """The settings for sending `nbytes`. Pinning memory is slow, so only a large transfer earns many buffers."""
    if nbytes < 256 * MIB or device.type == "mps":  # Metal takes work from one thread only
        return Settings()
    # OMP_NUM_THREADS is no guide, since torchrun sets it to 1 on any machine.
    cores = (os.cpu_count() or 1) // ranks_on_node
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return Settings(
        threads=max(min(cores, nbytes // (32 * MIB), 14), 1),
        buffer_bytes=(8 if nbytes >= 4096 * MIB else 4) * MIB,  # a larger piece pays less often for the GIL
        read_files=True,
    )


class _Piece(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor
    position: Position | None  # of the source's bytes, if they are to be read from their file
    offset: int  # in the buffer


class Transfer:
    """A `with` block of copies to one device. However it ends, no thread is left and no copy is under way."""

    def __init__(self, device: torch.device, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self._sender: _Sender | None = None
        self._batch: list[_Piece] = []
        self._used = 0  # bytes of the buffer that the batch takes

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.release_sources()
        finally:
            sender, self._sender, self._batch, self._used = self._sender, None, [], 0
            if sender is not None:
                sender.close()

    def copy(self, target: torch.Tensor, source: torch.Tensor, position: Position | None = None) -> None:
        """Starts a copy. The target may be read after the block, and the source changed after `release_sources`.

        `position` says where a source that is mapped from a file lies in it.
        """
        if target.is_cpu or not source.is_cpu:
            target.copy_(source)
        elif self._suits_buffers(target, source):
            self._cut(target, source, position if self.settings.read_files else None)
        else:
            target.copy_(source.to(target.dtype))

    def release_sources(self) -> None:
        """Waits until every source so far has been read, and drops the references to them."""
        self._submit()
        if self._sender is not None:
            self._sender.wait()

    def _suits_buffers(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        # Alone, a small copy gains nothing from a buffer. Beside threads, it would wait for all that they have sent.
        smallest = 1 if self.settings.threads else min(MIB, self.settings.buffer_bytes)
        return (
            target.nbytes >= smallest
            and target.device == self.device
            and target.shape == source.shape
            and _is_plain(source)
            and _is_plain(target)
        )

    def _cut(self, target: torch.Tensor, source: torch.Tensor, position: Position | None) -> None:
        length = self.settings.buffer_bytes // target.itemsize
        if target.numel() <= length:
            self._add(target, source, position)
            return
        for to, part in zip(target.view(-1).split(length), source.view(-1).split(length), strict=True):
            self._add(to, part, position)
            if position is not None:
                position = position.after(part.nbytes)

    def _add(self, target: torch.Tensor, source: torch.Tensor, position: Position | None) -> None:
        size = target.nbytes
        if self._used + size > self.settings.buffer_bytes:
            self._submit()
        self._batch.append(_Piece(target, source, position, self._used))
        self._used += size + -size % _ALIGNMENT
        if self._used >= self.settings.buffer_bytes:
            self._submit()

    def _submit(self) -> None:
        batch, self._batch, self._used = self._batch, [], 0
        if batch:
            if self._sender is None:
                self._sender = _Sender(self.device, self.settings)
            self._sender.submit(batch)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the bytes at the tensor's address are its values, in order."""
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class _Buffer:
    """Pinned memory, and the event after which the device has read all of it."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.sent = torch.Event(device)
        self._views: dict[tuple[int, torch.dtype, torch.Size], torch.Tensor] = {}

    def room_for(self, piece: _Piece) -> torch.Tensor:
        """Views are kept, because every torch call hands over the GIL, and most pieces are alike."""
        target, offset = piece.target, piece.offset
        key = offset, target.dtype, target.shape
        if key not in self._views:
            self._views[key] = self.memory[offset : offset + target.nbytes].view(target.dtype).view(target.shape)
        return self._views[key]


class _Sender:
    """Fills buffers with batches and sends them, on threads of its own if the settings give it any."""

    def __init__(self, device: torch.device, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.stream = torch.accelerator.current_stream(device)
        # The one that was sent longest ago comes first. Each is pinned at its first use, by the thread that needs it.
        self.buffers: deque[_Buffer | None] = deque([None] * settings.buffers)
        self.reader = Reader()  # the caller's
        self.threads: list[threading.Thread] = []
        self.batches: SimpleQueue[list[_Piece] | None] = SimpleQueue()
        self.finished: SimpleQueue[None] = SimpleQueue()  # an item for each batch that is sent or dropped
        self.pending = 0
        self.error: BaseException | None = None
        self.closed = False

    def submit(self, batch: list[_Piece]) -> None:
        if not self.settings.threads:
            self._send(batch, self.reader)
            return
        self.batches.put(batch)
        self.pending += 1
        if len(self.threads) < self.settings.threads:
            self.threads.append(threading.Thread(target=self._work, name="shardwright-transfer", daemon=True))
            self.threads[-1].start()
        self.wait(_BACKLOG * self.settings.threads)

    def wait(self, backlog: int = 0) -> None:
        """Waits until at most `backlog` batches are unsent, and raises what a thread has raised."""
        while self.pending > backlog and self.error is None:
            self.finished.get()
            self.pending -= 1
        if self.error is not None:
            raise self.error

    def close(self) -> None:
        """Drops the batches that no thread has begun, and waits for the others to arrive."""
        self.closed = True
        self.batches.put(None)
        for thread in self.threads:
            if thread.is_alive():  # Ctrl-C may have come before it started
                thread.join()
        self.reader.close()
        self.stream.synchronize()
        self.buffers.clear()

    def _work(self) -> None:
        ready = False
        # A thread does not inherit inference mode, and only in that mode may it write a target that was made in it.
        with closing(Reader()) as reader, torch.inference_mode():
            while (batch := self.batches.get()) is not None:
                try:
                    if not ready:
                        self._set_up_thread()
                        ready = True
                    if not self.closed and self.error is None:
                        self._send(batch, reader)
                except BaseException as error:
                    self.error = self.error or error
                batch.clear()  # the caller may be waiting to free the sources
                self.finished.put(None)
        self.batches.put(None)  # for the next thread

    def _set_up_thread(self) -> None:
        """A new thread starts on device 0 and its default stream, whatever the caller's are."""
        torch.accelerator.set_device_index(self.device.index)
        torch.accelerator.set_stream(self.stream)
        _use_one_core()

    def _send(self, batch: list[_Piece], reader: Reader) -> None:
        buffer = self.buffers.popleft() or _Buffer(self.device, self.settings.buffer_bytes)
        buffer.sent.synchronize()
        rooms = [buffer.room_for(piece) for piece in batch]
        for room, piece in zip(rooms, batch, strict=True):
            self._fill(room, piece, reader)
        for room, piece in zip(rooms, batch, strict=True):
            piece.target.copy_(room, non_blocking=True)
        buffer.sent.record(self.stream)
        self.buffers.append(buffer)

    def _fill(self, room: torch.Tensor, piece: _Piece, reader: Reader) -> None:
        source = piece.source
        if piece.position is not None:
            reader.read_into(room, piece.position, source.dtype)
        elif self.settings.threads and source.dtype == room.dtype:
            # The C library uses the processor's block copy, which need not load the lines that it overwrites.
            ctypes.memmove(room.data_ptr(), source.data_ptr(), room.nbytes)
        else:
            room.copy_(source)


def _use_one_core() -> None:
    """Keeps this thread's casts on this thread, where each would otherwise start a team as large as the machine.

    `torch.set_num_threads` would change the whole process, while OpenMP's own setting belongs to the calling thread.
    """
    for library in (None, TORCH_EXTENSION):
        if torch.get_num_threads() > 1:  # the first call also makes torch set this thread up, which would undo ours
            with suppress(AttributeError, OSError, TypeError):  # a torch without OpenMP has one pool for all threads
                ctypes.CDLL(library).omp_set_num_threads(1)
