"""Makes each tensor's final value on this rank, beside the old one, and then swaps them.

Staging can fail (a bad file, too little memory) and leaves the model untouched. Swapping cannot.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.log import progress
from shardwright.nested import raw_bytes
from shardwright.normalization.files import Position, Stored, open_weights
from shardwright.normalization.fingerprint import compare, fingerprint
from shardwright.normalization.initialize import initialize
from shardwright.normalization.keys import match_keys
from shardwright.normalization.transfer import Settings, Transfer, choose_settings
from shardwright.paths import shown
from shardwright.planning.dtypes import is_quantized
from shardwright.planning.plan import ModelPlan, Plan, TensorPlan
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World

# A whole tensor, or for a split one this rank's run of elements, padded to the length of rank 0's.
Staged = dict[TensorPlan, torch.Tensor]


def stage(model: ModelPlan, plan: Plan, here: World, settings: Settings | None = None) -> Staged:
    """Values come from the weights file, else from rank 0's model, else from the model's initializers.

    `settings` replace those that would be chosen for the transfer, for a benchmark's sweep.
    """
    peers, source = here.peers, plan.options.weights
    with peers.together("prepare()"):
        stored = match_keys(model, open_weights(source), source) if source else {}
        live = [tensor for tensor in model.tensors if tensor not in stored]
        check = fingerprint if peers.size > 1 else lambda tensor: int(not tensor.is_meta)
        prints = [check(tensor.found.tensor) for tensor in live]
    first, differs = compare(prints, peers)
    blank = [tensor for tensor, theirs in zip(live, first, strict=True) if not theirs]
    sent = [tensor for tensor, theirs, other in zip(live, first, differs, strict=True) if theirs and other]
    seed = peers.broadcast(digest(torch.get_rng_state().tolist())) if blank else 0

    stager = _Stager(model, plan, here, settings or transfer_settings(model, plan, here))
    with peers.together("prepare()"), stager.transfer, torch.no_grad():
        stager.fill(stored, set(blank), set(sent))
        if blank:
            initialize(model, blank, seed, stager.take_initialized)
    for tensor in sent:
        stager.send(tensor)
    return stager.staged


def transfer_settings(model: ModelPlan, plan: Plan, here: World) -> Settings:
    """Chooses by the bytes that this rank will send, and by the ranks that share its node's cores."""
    if here.device.type == "cpu":
        return Settings()
    nbytes = sum(
        tensor.nbytes // plan.shards if tensor.split else tensor.nbytes
        for tensor in model.tensors
        if tensor.device == here.device and (plan.options.weights or tensor.found.tensor.device != here.device)
    )
    # Each rank has a device. A launcher that shows it only its own still gives it its place on the node.
    ranks_on_node = max(min(here.size, torch.accelerator.device_count()), here.local_rank + 1)
    return choose_settings(here.device, nbytes, ranks_on_node)


class _Stager:
    def __init__(self, model: ModelPlan, plan: Plan, here: World, settings: Settings) -> None:
        self.model, self.here, self.shards = model, here, plan.shards
        self.transfer = Transfer(here.device, settings)
        self.staged: Staged = {}

    def fill(self, stored: dict[TensorPlan, Stored], blank: set[TensorPlan], sent: set[TensorPlan]) -> None:
        tensors = [tensor for tensor in self.model.tensors if tensor not in blank]
        with progress("loading weights", sum(t.nbytes for t in tensors), self.here.is_main) as advance:
            for tensor in tensors:
                old = tensor.found.tensor
                if is_quantized(old) or old.layout != torch.strided:
                    self._take_special(tensor, tensor in stored, tensor in sent)
                elif tensor in stored:
                    self._take_stored(tensor, stored[tensor])
                elif tensor in sent and not self.here.is_main:
                    self.staged[tensor] = self._empty(tensor, old)
                elif not (self.model.keeps_device_map and self._stays(tensor)):
                    self.take(tensor, old.detach(), ours=True)
                advance(tensor.nbytes)

    def _stays(self, tensor: TensorPlan) -> bool:
        """Under a device map, a weight stays on its device, and only strays are moved."""
        old = tensor.found.tensor
        mapped = not tensor.found.hidden and any("_hf_hook" in vars(home) for home, _ in tensor.found.homes)
        if not old.is_cpu or mapped:
            tensor.device = old.device
        return old.device == tensor.device and old.dtype == tensor.dtype

    def _take_special(self, tensor: TensorPlan, stored: bool, sent: bool) -> None:
        old = tensor.found.tensor
        if stored or (sent and not (is_quantized(old) and old.is_floating_point())):
            raise ShardwrightError(
                f"{shown(tensor.found.path)} is quantized or sparse, and "
                + ("weights= cannot fill it." if stored else "differs between ranks."),
                "Load or build the same values on every rank before prepare().",
            )
        if sent:  # it is quantized when it first moves, so rank 0's values can still be taken over
            self.staged[tensor] = old.data.as_subclass(torch.Tensor).cpu().clone()

    def _empty(self, tensor: TensorPlan, like: torch.Tensor) -> torch.Tensor:
        if tensor.split is None:
            return torch.empty_like(like, dtype=tensor.dtype, device=tensor.device, requires_grad=False)
        start, stop = tensor.span(self.here.rank % self.shards, self.shards)
        pinned = tensor.device != self.here.device
        part = torch.empty(tensor.span(0, self.shards)[1], dtype=tensor.dtype, device=tensor.device, pin_memory=pinned)
        if stop - start < len(part):
            part[stop - start :].zero_()
        return part

    def _take_stored(self, tensor: TensorPlan, stored: Stored) -> None:
        self.take(tensor, stored.read(), ours=False, temporary=stored.computed, position=stored.position)

    def take_initialized(self, tensor: TensorPlan, value: torch.Tensor) -> None:
        self.take(tensor, value, ours=True, temporary=True)

    def take(
        self,
        tensor: TensorPlan,
        value: torch.Tensor,
        ours: bool,
        temporary: bool = False,
        position: Position | None = None,
    ) -> None:
        """Stages this rank's part of the value. A temporary one is let go before the next is made."""
        if ours and tensor.split is None and (value.device, value.dtype) == (tensor.device, tensor.dtype):
            self.staged[tensor] = value
            return
        target = self.staged[tensor] = self._empty(tensor, value)
        if tensor.split:
            start, stop = tensor.span(self.here.rank % self.shards, self.shards)
            temporary = temporary or not value.is_contiguous()  # `reshape` copies it
            if stop - start < target.numel():
                target = target[: stop - start]
            value = value.reshape(-1)[start:stop]
            if position is not None:
                position = position.after(start * value.itemsize)
        self.transfer.copy(target, value, position)
        if temporary:  # a waiting shard would keep the whole value in host memory
            self.transfer.release_sources()

    def send(self, tensor: TensorPlan) -> None:
        """Gives the other ranks rank 0's value: a whole tensor from device to device, and parts through the host."""
        here, target = self.here, self.staged[tensor]
        if tensor.split is None:
            dense = target.contiguous()
            dist.broadcast(raw_bytes(dense), 0, here.peers.group if target.is_cpu else here.group)
            if dense is not target and not here.is_main:
                target.copy_(dense)
            return
        mine = target if target.is_cpu else torch.empty_like(target, device="cpu")
        parts = None
        if here.is_main:
            whole = mine.new_zeros(self.shards * len(mine))
            whole[: tensor.shape.numel()] = tensor.found.tensor.detach().reshape(-1)
            parts = list(raw_bytes(whole).chunk(self.shards)) * (here.size // self.shards)
        dist.scatter(raw_bytes(mine), parts, 0, here.peers.group)
        if mine is not target and not here.is_main:
            target.copy_(mine)


def place(model: ModelPlan, staged: Staged) -> None:
    """Swaps in the whole tensors. Each stays the object it was, so every alias and optimizer sees the new value."""
    for tensor in model.tensors:
        found = tensor.found
        old = found.tensor
        if is_quantized(old) or old.layout != torch.strided:
            if tensor in staged:
                old.data = staged.pop(tensor)
            if not model.keeps_device_map:
                _move_special(tensor)
        elif tensor.split is None and tensor in staged:
            set_data(old, staged.pop(tensor))
        for home, name in found.homes:
            table: Any = home._parameters if name in home._parameters else home._buffers
            table[name] = found.tensor
    for module in model.survey.modules.values():
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()


def _move_special(tensor: TensorPlan) -> None:
    old = tensor.found.tensor
    with torch.no_grad():
        new = old.to(tensor.device)
    if new is not old:
        set_data(old, new.data)
        vars(old).update(vars(new))


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    alike = (tensor.device, tensor.dtype, tensor.shape) == (value.device, value.dtype, value.shape)
    if alike and tensor.layout == torch.strided and tensor.data_ptr() == value.data_ptr():
        return
    gradient, tensor.grad = (tensor.grad, None) if tensor.is_leaf else (None, None)
    with suppress(RuntimeError):
        tensor.data = value
    if tensor.device != value.device or tensor.layout != torch.strided:  # `.data` cannot leave the meta device
        torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
    if gradient is not None and gradient.shape == value.shape and not gradient.is_meta:
        tensor.grad = gradient.to(value.device, value.dtype)
