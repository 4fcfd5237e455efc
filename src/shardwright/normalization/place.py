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
from shardwright.normalization.files import Stored, open_weights
from shardwright.normalization.fingerprint import compare, fingerprint
from shardwright.normalization.initialize import initialize
from shardwright.normalization.keys import match_keys
from shardwright.normalization.transfer import Transfer
from shardwright.paths import shown
from shardwright.planning.dtypes import is_quantized
from shardwright.planning.plan import ModelPlan, Plan, TensorPlan
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World

# A whole tensor, or for a split one this rank's run of elements, padded to the length of rank 0's.
Staged = dict[TensorPlan, torch.Tensor]


def stage(model: ModelPlan, plan: Plan, here: World) -> Staged:
    """Values come from the weights file, else from rank 0's model, else from the model's initializers."""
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

    stager = _Stager(model, plan, here)
    with peers.together("prepare()"), stager.transfer, torch.no_grad():
        stager.fill(stored, set(blank), set(sent))
        if blank:
            initialize(model, blank, seed, lambda tensor, value: stager.take(tensor, value, ours=True))
    for tensor in sent:
        stager.send(tensor)
    return stager.staged


class _Stager:
    def __init__(self, model: ModelPlan, plan: Plan, here: World) -> None:
        self.model, self.here, self.shards = model, here, plan.shards
        self.transfer = Transfer(here.device)
        self.staged: Staged = {}

    def fill(self, stored: dict[TensorPlan, Stored], blank: set[TensorPlan], sent: set[TensorPlan]) -> None:
        tensors = [tensor for tensor in self.model.tensors if tensor not in blank]
        with progress("loading weights", sum(t.nbytes for t in tensors), self.here.is_main) as advance:
            for tensor in tensors:
                old = tensor.found.tensor
                if is_quantized(old) or old.layout != torch.strided:
                    self._take_special(tensor, tensor in stored, tensor in sent)
                elif tensor in stored:
                    self.take(tensor, stored[tensor].read(), ours=False)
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

    def take(self, tensor: TensorPlan, value: torch.Tensor, ours: bool) -> None:
        if ours and tensor.split is None and (value.device, value.dtype) == (tensor.device, tensor.dtype):
            self.staged[tensor] = value
            return
        target = self.staged[tensor] = self._empty(tensor, value)
        if tensor.split:
            start, stop = tensor.span(self.here.rank % self.shards, self.shards)
            target, value = target[: stop - start], value.reshape(-1)[start:stop]
        self.transfer.copy(target, value)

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
