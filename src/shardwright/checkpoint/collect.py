"""Turns the objects of a `save` call into the manifest's entries and the tensors that this rank could write.

Each tensor, and each parameter's optimizer state, is described by one rank: the one that holds its first element.
"""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.checkpoint import four_bit, records
from shardwright.checkpoint.codec import encode, package_of
from shardwright.checkpoint.datafile import json_tensor
from shardwright.checkpoint.export_layout import layout_of
from shardwright.checkpoint.objects import STATEFUL_KINDS
from shardwright.checkpoint.tiling import Tiling, in_one_file, slices_within, tiling_of
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.sharding import ShardSpec
from shardwright.distributed.world import World
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.nested import is_dtensor, local_tensor, map_tensors
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.ema import EMA
from shardwright.step.optimizer import state_placement, stepper_of


class Collector:
    """One rank's side of a save. Only the `gather_` methods communicate, so other refusals can be told to all."""

    def __init__(self, world: World, trainable_only: bool, replicas_help: bool = True) -> None:
        self.world, self.trainable_only = world, trainable_only
        self.replicas_help = replicas_help  # ranks that hold the same shard divide the writing
        self.shards: dict[str, torch.Tensor] = {}  # what this rank holds of the manifest's tensors
        self.tilings: dict[str, Tiling] = {}  # of those that it describes
        self.own: dict[str, dict[str, torch.Tensor]] = {}  # the tensors of each value that may differ by rank
        self.gathered: dict[int, torch.Tensor] = {}  # the results of `gather_state`, by id

    def gather_state(self, optimizer: Optimizer) -> dict[Any, Any]:
        """Returns its state, with full tensors for DTensors that are sharded otherwise than their parameter."""

        def gather(param: Any, tensor: Any) -> torch.Tensor:
            if not is_dtensor(tensor) or (tensor.shape, tensor.placements) == (param.shape, param.placements):
                return tensor
            full = tensor.full_tensor()
            self.gathered[id(full)] = full
            return full

        return {
            param: map_tensors(state, partial(gather, param), objects=True) if is_dtensor(param) else state
            for param, state in optimizer.state.items()
        }

    def add_shard(self, name: str, info: TensorInfo, spec: ShardSpec, shard: torch.Tensor) -> None:
        replicas_agree = records.is_prepared(info) and info.engine.options.audit  # or else the first one's counts
        tiling = tiling_of(spec, shard.dtype, replicas_agree and self.replicas_help)
        self.shards[name] = _plain(shard)
        if tiling.first_rank == self.world.rank:
            self.tilings[name] = tiling

    def add_full(self, tensor: torch.Tensor, where: str) -> str:
        """Adds a tensor that this rank writes alone, and returns its name."""
        name = _add(self.shards, "", tensor, where)
        self.tilings[name] = in_one_file(tensor.dtype, tensor.shape, self.world.rank, self.world.size)
        return name

    def from_main(self, value: Any, where: str, package: str = "") -> Any:
        """Encodes a value of which rank 0's counts. The other ranks only check theirs."""
        store: Callable[[torch.Tensor, str], str] = self.add_full if self.world.is_main else partial(_add, {}, "")
        return encode(value, where, store, package)

    def model(self, name: str, model: nn.Module) -> dict[str, Any]:
        tensors = records.model_tensors(model)
        if self.trainable_only:
            tensors = {info: keys for info, keys in tensors.items() if not _is_frozen_parameter(info)}
        for info, keys in tensors.items():
            self.add_shard(f"{name}/{keys[0]}", info, info.spec, records.local_shard(info))
        quantized = {} if self.trainable_only else four_bit.changed_weights(model)
        for key, info in quantized.items():
            self.add_shard(f"{name}/{key}", info, *four_bit.local_bytes(info))
        extra = {key: module.get_extra_state() for key, module in records.with_extra_state(model).items()}
        return {
            "keys": list(tensors.values()),
            "four_bit": {key: four_bit.describe(info) for key, info in quantized.items()},
            "extra_state": self.from_main(extra, f"{name}: get_extra_state()"),
            "export": dataclasses.asdict(layout_of(model)) if self.world.is_main else None,
        }

    def ema(self, name: str, ema: EMA) -> dict[str, Any]:
        ema._require_own_weights("save()")
        for info, average in ema._averages.items():
            self.add_shard(f"{name}/{info.fqn}", info, info.spec, average)
        return {"decay": ema.decay, "keys": [info.fqn for info in ema._averages]}

    def optimizer(self, name: str, optimizer: Optimizer, state: Any, models: list[nn.Module]) -> dict[str, Any]:
        stepper, package = stepper_of(optimizer), package_of(optimizer)
        if stepper and stepper.window.micro_step:
            raise ShardwrightError(
                f"save() was called inside an accumulation window ({stepper.window.micro_step} of "
                f"{stepper.window.size} micro-batches), whose gradients a checkpoint does not hold.",
                "Save after a real step: `if opt.stepped: sw.save(...)`.",
            )
        infos, outside = records.optimizer_tensors(optimizer, models)
        for key in outside:
            self.add_shard(f"{name}/{key}", infos[key], infos[key].spec, records.local_shard(infos[key]))
        keys = {id(info.tensor): key for key, info in infos.items()}
        settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        with state_placement(optimizer):
            trees = {
                key: self.param_state(f"{name}/{key}", info, state.get(info.tensor), package)
                for key, info in infos.items()
            }
        common = {key: value for key, value in state.items() if isinstance(key, str)}
        scaler = stepper.window.scaler if stepper else None
        return {
            "class": type(optimizer).__name__,
            "groups": [[keys[id(param)] for param in group["params"]] for group in optimizer.param_groups],
            "settings": self.from_main(settings, f"{name}: param_groups", package),
            "outside": outside,
            "state": {key: tree for key, tree in trees.items() if tree},
            "common": self.from_main(common, f"{name}: state", package),
            "steps": stepper.window.steps if stepper else 0,
            "loss_scale": dataclasses.asdict(scaler) if scaler else None,
        }

    def param_state(self, name: str, info: TensorInfo, state: Any, package: str) -> dict[str, Any] | None:
        """Adds this rank's shards of one parameter's optimizer state, and returns its description if that is ours."""
        stepped, spec = records.optim_shard(info), records.optim_spec(info)
        if not state or stepped is None:
            return None
        describes = tiling_of(spec, info.tensor.dtype, replicas_agree=False).first_rank == self.world.rank
        local_shape = local_tensor(stepped).shape

        def store(value: torch.Tensor, where: str) -> Any:
            local, is_step = local_tensor(value), where.endswith("['step']")
            # A gathered tensor is a full one, even if it happens to have a shard's shape, as a row statistic may.
            if not is_step and local.shape == local_shape and id(value) not in self.gathered:
                self.add_shard(where, info, spec, local)
            elif not is_step and local.shape == info.shape:
                self.add_shard(where, info, spec, spec.select(local))
            else:
                return self.add_full(value, where) if describes else None
            return {"like_weight": where}

        tree = encode(dict(state), name, store, package)
        return {"dtype": dtype_text(info.tensor.dtype), "values": tree} if describes else None

    def gather_objects(self, kinds: dict[str, list[Any]]) -> dict[str, tuple[Any, str]]:
        """Returns each stateful object's state and package, with full tensors for those made from sharded weights."""
        things = {f"{kind} {i}": thing for kind in STATEFUL_KINDS for i, thing in enumerate(kinds[kind])}
        if not things:
            return {}
        with self.world.control.propagating_errors("save()"):
            states = {name: thing.state_dict() for name, thing in things.items()}

        def gather(tensor: Any) -> torch.Tensor:
            return tensor.detach().full_tensor().cpu() if is_dtensor(tensor) else tensor

        return {name: (map_tensors(states[name], gather), package_of(thing)) for name, thing in things.items()}

    def rank_states(self, objects: dict[str, tuple[Any, str]]) -> dict[str, int]:
        """Adds the values that may differ from rank to rank, and returns a digest of each."""
        values = {"random": (rng.capture(self.world.device), ""), **objects}
        digests, prefix = {}, f"rank {self.world.rank}/"
        for name, (value, package) in values.items():
            tensors = self.own[name] = {}
            tree = encode(value, name, partial(_add, tensors, prefix), package)
            digests[name] = digest((repr(tree).replace(prefix, ""), [fingerprint(t) for t in tensors.values()]))
            tensors[f"{prefix}{name}.json"] = json_tensor(tree)
        return digests

    def own_tensors(self, differ_by_rank: Collection[str]) -> dict[str, torch.Tensor]:
        """Returns the tensors of `rank_states` that this rank writes. Values that all share are left to rank 0."""
        written = [tensors for name, tensors in self.own.items() if self.world.is_main or name in differ_by_rank]
        return {name: tensor for tensors in written for name, tensor in tensors.items()}

    def copy_to_host(self) -> None:
        """Replaces all that was collected with copies, which later changes to the objects do not reach."""
        for tensors in (self.shards, *self.own.values()):
            tensors.update({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()})

    def chunks(self, tilings: dict[str, Tiling]) -> dict[str, torch.Tensor]:
        """Returns what the manifest's tilings give this rank to write."""
        chunks, rank = {}, self.world.rank
        for name, tiling in tilings.items():
            if (chunk := tiling.chunk_of(rank)) is None:
                continue
            shard, box = self.shards.get(name), tiling.shard_of(rank)
            if shard is None or (shard.dtype, shard.numel()) != (tiling.dtype, box.numel):
                held = "none" if shard is None else f"{shard.numel()} of {dtype_text(shard.dtype)}"
                raise ShardwrightError(
                    f"rank {rank} should hold {box.numel} {dtype_text(tiling.dtype)} values of {name}, and has {held}.",
                    "Make every change to a model or to an optimizer's state on all ranks.",
                )
            chunks[name] = shard.reshape(box.sizes)[slices_within(box, chunk)]
        return chunks


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_subclass(torch.Tensor)


def _add(tensors: dict[str, torch.Tensor], prefix: str, tensor: torch.Tensor, where: str) -> str:
    """Adds the tensor under a name that is free, and returns that."""
    name = prefix + where
    while name in tensors:
        name += "+"
    tensors[name] = _plain(tensor)
    return name


def _is_frozen_parameter(info: TensorInfo) -> bool:
    return (records.is_prepared(info) or isinstance(info.tensor, nn.Parameter)) and not records.is_trainable(info)
