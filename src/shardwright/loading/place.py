"""Makes each tensor's final value on this rank, beside the old one, and then swaps them.

Staging can fail (a bad file, too little memory) and leaves the model untouched. Swapping cannot.
"""

import torch
import torch.distributed as dist
from torch import nn

from shardwright._compat.layers import refresh_flat_weights
from shardwright._compat.modules import put_tensor
from shardwright._compat.pretrained import is_dispatched
from shardwright._compat.tensors import swap_contents
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import SplitShard
from shardwright.errors import ShardwrightError
from shardwright.loading import four_bit
from shardwright.loading.adapters import AdapterStarts
from shardwright.loading.files import Position, Stored, open_weights
from shardwright.loading.fresh import check_fresh, find_fresh
from shardwright.loading.initialize import initialize
from shardwright.loading.keys import Match, match_keys
from shardwright.loading.names import Names
from shardwright.loading.starts import Starts
from shardwright.loading.transfer import MIB, Settings, Transfer, choose_settings
from shardwright.log import progress
from shardwright.nested import raw_bytes
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.tensor_info import TensorInfo

# A full tensor, or a sharded one's local shard, flat and padded.
Staged = dict[TensorInfo, torch.Tensor]


def stage(model: ModelPlan, plan: Plan, settings: Settings | None = None) -> Staged:
    """Returns this rank's value of each tensor: from the weights file, else rank 0's model, else an initializer.

    `settings` replace those that would be chosen for the transfer, for a benchmark's sweep.
    """
    control, source = plan.mesh.control, plan.options.weights
    with control.propagating_errors("prepare()"):
        check_fresh(plan)
        names, match = Names(model.survey), Match()
        fresh, adapters = find_fresh(names, plan.options.fresh), AdapterStarts(model, control)
        if source:
            match = match_keys(model, open_weights(source), source, names, fresh, adapters.own_tensors)
        stored = match.stored
        unstored = [info for info in model.tensors if info not in stored]
        starts = Starts(unstored, plan.mesh)
    blank, sent = starts.compare()
    seed = control.broadcast(digest(torch.get_rng_state().tolist())) if blank or stored else 0

    stager = _Stager(model, plan.mesh, settings or transfer_settings(model, plan))
    stager.pair(names.originals, set(blank))
    if (blank or stored) and adapters.groups:  # first, since an adapter's start may change its base
        with control.propagating_errors("prepare()"), stager.transfer, torch.no_grad():
            adapters.start(stored, set(blank), fresh.tensors, seed, stager.take_initialized)
        sent = [info for info in sent if info not in stager.staged]
    with control.propagating_errors("prepare()"), stager.transfer, torch.no_grad():
        stager.fill(stored, set(blank), set(sent))
        if blank := stager.to_initialize(blank):
            initialize(model, blank, seed, stager.take_initialized)
    for info in sent:
        stager.send(info)
    model.warnings += [*match.warnings, *adapters.warnings]
    return stager.staged


def transfer_settings(model: ModelPlan, plan: Plan) -> Settings:
    """Chooses by the bytes that this rank will send, and by the ranks that share its node's cores."""
    mesh = plan.mesh
    if mesh.device.type == "cpu":
        return Settings()
    nbytes = sum(
        info.nbytes // info.spec.shards.size
        for info in model.tensors
        if info.device == mesh.device and (plan.options.weights or info.tensor.device != mesh.device)
    )
    return choose_settings(mesh.device, nbytes, mesh.world.local_size)


class _Stager:
    """Fills `staged` for one model."""

    def __init__(self, model: ModelPlan, mesh: Mesh, settings: Settings) -> None:
        self.model, self.mesh = model, mesh
        self.transfer = Transfer(mesh.device, settings)
        self.staged: Staged = {}
        self.equals: dict[TensorInfo, list[TensorInfo]] = {}  # blank tensors that must start with one value

    def pair(self, originals: dict[TensorInfo, TensorInfo], blank: set[TensorInfo]) -> None:
        """Notes the original of each blank copy. A copy comes first, since the model's initializers reach that one."""
        for copy, original in originals.items():
            if copy in blank and original in blank:
                self.equals[copy] = self.equals.setdefault(original, [original])
                self.equals[copy].insert(0, copy)

    def to_initialize(self, blank: list[TensorInfo]) -> list[TensorInfo]:
        return [info for info in blank if info not in self.staged and self.equals.get(info, [info])[0] is info]

    def fill(self, stored: dict[TensorInfo, Stored], blank: set[TensorInfo], sent: set[TensorInfo]) -> None:
        tensors = [info for info in self.model.tensors if info not in blank and info not in self.staged]
        with progress("loading weights", sum(t.nbytes for t in tensors), self.mesh.is_main) as advance:
            for info in tensors:
                old = info.tensor
                if info.format.moves_itself and not info.packing:
                    self._take_special(info, info in stored, info in sent)
                elif info in stored:
                    self._take_stored(info, stored[info])
                elif info in sent and not self.mesh.is_main:
                    self.staged[info] = self._empty(info, old)
                elif info.packing:
                    self._take_bytes(info, four_bit.own_bytes(info))
                elif not (self.model.keeps_device_map and self._stays(info)):
                    self.take(info, old.detach(), reusable=True)
                advance(info.nbytes)

    def _stays(self, info: TensorInfo) -> bool:
        """Whether the tensor needs no copy. Under a device map only strays are moved."""
        old = info.tensor
        mapped = not info.hidden and any(is_dispatched(owner) for owner, _ in info.owners)
        if not old.is_cpu or mapped:
            info.device = old.device
        return old.device == info.device and old.dtype == info.dtype

    def _take_special(self, info: TensorInfo, stored: bool, sent: bool) -> None:
        old = info.tensor
        if sent and four_bit.is_quantized(info):
            self.staged[info] = four_bit.own_bytes(info).cpu()
            return
        if stored or (sent and not (info.format.library_owned and old.is_floating_point())):
            raise ShardwrightError(
                f"{display_path(info.path)} is {info.format.name}, and "
                + ("weights= cannot fill it." if stored else "differs between ranks."),
                "Load or build the same values on every rank before prepare().",
            )
        if sent:  # it is quantized when it first moves, so rank 0's values can still be taken over
            self.staged[info] = old.data.as_subclass(torch.Tensor).cpu().clone()

    def _empty(self, info: TensorInfo, like: torch.Tensor) -> torch.Tensor:
        if not info.spec.is_sharded:
            return torch.empty_like(like, dtype=info.dtype, device=info.device, requires_grad=False)
        spec, pinned = info.spec, info.device != self.mesh.device
        dtype = torch.uint8 if info.packing else info.dtype
        shard = torch.empty(spec.padded_numel, dtype=dtype, device=info.device, pin_memory=pinned)
        if (count := spec.numel()) < len(shard):
            shard[count:].zero_()
        return shard

    def _take_stored(self, info: TensorInfo, stored: Stored) -> None:
        self.take(info, stored.read(), reusable=False, temporary=stored.computed, position=stored.position)

    def take_initialized(self, info: TensorInfo, value: torch.Tensor) -> None:
        for each in self.equals.get(info, [info]):
            self.take(each, value, reusable=each is info, temporary=True)

    def take(
        self,
        info: TensorInfo,
        value: torch.Tensor,
        reusable: bool,
        temporary: bool = False,
        position: Position | None = None,
    ) -> None:
        """Stages this rank's part of the value. A temporary one is let go before the next is made."""
        if info.packing:
            self._take_bytes(info, four_bit.bytes_from(info, value))
            return
        if reusable and not info.spec.is_sharded and (value.device, value.dtype) == (info.device, info.dtype):
            self.staged[info] = value
            return
        target = self.staged[info] = self._empty(info, value)
        if info.spec.is_sharded:
            if not value.is_contiguous():
                value, temporary, position = value.contiguous(), True, None
            spec = info.spec
            if isinstance(spec, SplitShard) and len(boxes := spec.boxes()) > 1 and spec.split.dim == 0:
                pieces = [value[box.slices] for box in boxes]
            else:
                pieces = [spec.select(value)]
            lengths = [piece.numel() for piece in pieces]
            for to, piece in zip(target[: sum(lengths)].split(lengths), pieces, strict=True):
                if piece.untyped_storage() is not value.untyped_storage():  # several boxes, joined side by side
                    position, temporary = None, True
                offset = int(piece.storage_offset() - value.storage_offset()) * value.itemsize
                self._copy_shard(to, piece, position and position.after(offset))
        else:
            self.transfer.copy(target, value, position)
        if temporary:  # a waiting shard would keep the whole value in host memory
            self.transfer.release_sources()

    def _take_bytes(self, info: TensorInfo, data: torch.Tensor) -> None:
        target, shard = self._empty(info, data), info.spec.select(data)
        self.staged[info] = target
        self.transfer.copy(target[: len(shard)], shard)
        self.transfer.release_sources()

    def _copy_shard(self, target: torch.Tensor, shard: torch.Tensor, position: Position | None) -> None:
        """Copies a view of a full tensor into a flat target. A shard of an inner dimension lies in several pieces."""
        if shard.is_contiguous():
            self.transfer.copy(target, shard.view(-1), position)
        elif shard[0].nbytes >= MIB:
            for number, (to, piece) in enumerate(zip(target.view(len(shard), -1), shard, strict=True)):
                self._copy_shard(to, piece, position and position.after(number * shard.stride(0) * shard.itemsize))
        else:
            self.transfer.copy(target, shard.reshape(-1))
            self.transfer.release_sources()

    def send(self, info: TensorInfo) -> None:
        """Gives the other ranks rank 0's value: a whole tensor from device to device, and parts through the host."""
        mesh, target = self.mesh, self.staged[info]
        if not info.spec.is_sharded:
            dense = target.contiguous()
            dist.broadcast(raw_bytes(dense), 0, mesh.control.group if target.is_cpu else mesh.job.group)
            if dense is not target and not mesh.is_main:
                target.copy_(dense)
            return
        received = target if target.is_cpu else torch.empty_like(target, device="cpu")
        spec, parts = info.spec, None
        if mesh.is_main:
            full = four_bit.own_bytes(info) if info.packing else info.tensor.detach()
            shards = received.new_zeros(spec.shards.size, len(received))
            for index, padded in enumerate(shards):
                shard = spec.select(full, index)
                padded[: shard.numel()].view(shard.shape).copy_(shard)
            alike = mesh.tensor.size if info.split is None else 1  # neighbours that hold the same shard
            parts = [raw_bytes(shards[rank // alike % len(shards)]) for rank in range(mesh.job.size)]
        dist.scatter(raw_bytes(received), parts, 0, mesh.control.group)
        if received is not target and not mesh.is_main:
            target.copy_(received)


def place(model: ModelPlan, staged: Staged) -> None:
    """Swaps in the unsharded tensors. Each stays the object it was, so every alias and optimizer sees the new value."""
    tied_by_memory = {info for overlap in model.overlaps for info in overlap}
    for info in model.tensors:
        old = info.tensor
        if info.packing:
            info.shape, info.dtype = info.spec.shape, torch.uint8
        elif info.format.moves_itself:
            if info in staged and four_bit.is_quantized(info):
                four_bit.overwrite(info, staged.pop(info))
            elif info in staged:
                old.data = staged.pop(info)
            if not model.keeps_device_map:
                _move_special(info)
        elif info in tied_by_memory and info in staged:
            old.detach().copy_(staged.pop(info))
        elif not info.spec.is_sharded and info in staged:
            set_data(old, staged.pop(info))
        for owner, name in info.owners:
            put_tensor(owner, name, info.tensor)
    for module in model.survey.modules.values():
        if isinstance(module, nn.RNNBase):
            refresh_flat_weights(module)


def _move_special(info: TensorInfo) -> None:
    old = info.tensor
    with torch.no_grad():
        new = old.to(info.device)
    if new is not old:
        set_data(old, new.data)
        vars(old).update(vars(new))


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives the tensor the value's memory, dtype and device. It stays the same object."""
    alike = (tensor.device, tensor.dtype, tensor.shape) == (value.device, value.dtype, value.shape)
    if alike and tensor.layout == torch.strided and tensor.data_ptr() == value.data_ptr():
        return
    gradient, tensor.grad = (tensor.grad, None) if tensor.is_leaf else (None, None)
    try:
        tensor.data = value
        assigned = tensor.device == value.device and tensor.layout == torch.strided
    except RuntimeError:  # `.data` cannot leave the meta device, for one
        assigned = False
    if not assigned:
        swap_contents(tensor, value.detach().requires_grad_(tensor.requires_grad))
    if gradient is not None and gradient.shape == value.shape and not gradient.is_meta:
        tensor.grad = gradient.to(value.device, value.dtype)
