"""Chooses the engine, and refuses what an engine cannot do exactly."""

import importlib.util
from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text, size_text
from shardwright.options import Options
from shardwright.paths import shown
from shardwright.planning.dtypes import HALVES, is_quantized
from shardwright.planning.memory import Kind, census, memory_of
from shardwright.planning.plan import Memory, ModelPlan, Plan
from shardwright.planning.traits import Traits
from shardwright.runtime.world import World


class Chooser:
    """`engines` are in order of preference, and each one's default stage comes before its others."""

    def __init__(self, models: list[ModelPlan], options: Options, here: World, engines: Sequence[Traits]) -> None:
        self.models, self.options, self.here, self.engines = models, options, here, engines
        self.tensors = list({id(t.found.tensor): t for model in models for t in model.tensors}.values())
        self.kinds: Counter[Kind] = census(self.tensors)
        self.obstacles = {traits: self._obstacle(traits) for traits in engines}

    def plan(self) -> Plan:
        shard_size, here = self.options.shard_size, self.here
        if shard_size and here.size % shard_size:
            divisors = [n for n in range(1, here.size + 1) if here.size % n == 0]
            raise ShardwrightError(
                f"shard_size={shard_size} does not divide {here.size} ranks.", f"Choose from {listing(divisors)}."
            )
        traits, reason = self._automatic() if self.options.engine == "auto" else (self._named(), "it was asked for")
        others = {other.label: self.obstacles[other] or self.memory(other) for other in self.engines}
        memory = self.memory(traits)
        return Plan(self.options, traits, reason, here.size, here.device, here.memory, self.models, memory, others)

    def memory(self, traits: Traits, shards: int | None = None, offload: str | None = None) -> Memory:
        shards = shards or self.options.shard_size or self.here.size
        return memory_of(self.kinds, traits, shards, offload or self.options.offload)

    def _able(self) -> list[Traits]:
        return [traits for traits in self.engines if not self.obstacles[traits]]

    def _named(self) -> Traits:
        engine, stage = self.options.engine, self.options.zero_stage
        stages = [traits for traits in self.engines if traits.engine == engine]
        traits = next((traits for traits in stages if stage in (None, traits.stage)), None)
        if traits is None:
            fix = f"Choose from {listing(sorted(str(t.stage) for t in stages))}." if stages[0].stage else "Remove it."
            raise ShardwrightError(f"engine={engine!r} has no zero_stage={stage}.", fix)
        if obstacle := self.obstacles[traits]:
            able = [other.spelled for other in self._able()]
            raise ShardwrightError(
                f"{traits.spelled} cannot run this: {obstacle}.",
                f"These can: {listing(able)}." if able else "No other engine can either, with these options.",
            )
        return traits

    def _automatic(self) -> tuple[Traits, str]:
        able = [traits for traits in self._able() if self.options.zero_stage in (None, traits.stage)]
        if not able:
            why = (f"{traits.label}: {obstacle}." for traits, obstacle in self.obstacles.items() if obstacle)
            raise ShardwrightError("no engine can run this model with these options.", *why)
        able = [t for t in able if not t.package or importlib.util.find_spec(t.package)] or able
        first, capacity = able[0], self.here.memory
        if first.one_process:
            return first, "there is one rank"
        if first.operands != "all":
            plain = next(traits for traits in self.engines if traits.operands == "all" and not traits.one_process)
            return first, f"{plain.label} cannot run this ({self.obstacles[plain] or 'zero_stage was given'})"
        need = size_text(self.memory(first).total)
        if capacity is None:
            return first, "the device does not tell its memory"
        if self.memory(first).total <= capacity / 2:
            return first, f"{need} of state fits in half of the device's {size_text(capacity)}"
        reason = f"{need} of unsharded state is more than half of the device's {size_text(capacity)}"
        needy = next((t.needs for t in self.tensors if t.needs and not t.needs.elementwise), None)
        whole = [t for t in able if t.operands == "whole" and self.memory(t).total <= capacity]
        if needy and whole:
            return whole[0], f"{reason}, and {needy.name} needs whole tensors"
        sharded = [traits for traits in able if traits.operands != "all"]
        return (sharded[0], reason) if sharded else (first, "no engine that shards can run this")

    def _obstacle(self, traits: Traits) -> str | None:
        options = self.options
        if traits.one_process and self.here.size > 1:
            return f"it runs in one process, and there are {self.here.size} ranks"
        asked = {name: getattr(options, name) for name in ("comm_hook", "shard_size", "find_unused")}
        asked[f"offload={options.offload!r}"] = options.offload
        for name, value in asked.items():
            if value and name not in traits.honours:
                return f"it does not support {name}"
        if traits.operands != "all" and len(self.tensors) < sum(len(model.tensors) for model in self.models):
            return "two of the models share weights, which it would shard twice; put both in one nn.Module"
        if traits.operands != "all":
            for tensor in self.tensors:
                found, needs = tensor.found, tensor.needs
                where = shown(found.path)
                if traits.weights and is_quantized(found.tensor):
                    return f"{where} is quantized, and cannot be split from its scales"
                if needs and not needs.separable:
                    why = needs.failure or "its update of one tensor depends on the others"
                    return f"{needs.name} (for {where}) must see all weights: {why}"
                if needs and (why := needs.placement_obstacle(traits, options.offload)):
                    return f"{needs.name} (for {where}) {why}"
                if tensor.trains and traits.operands == "flat" and tensor.dtype not in (*HALVES, torch.float32):
                    return f"{where} is {dtype_text(tensor.dtype)}, and it reduces 16-bit and 32-bit gradients only"
                if needs and not needs.elementwise and (traits.operands == "flat" or options.offload == "optimizer"):
                    return f"{needs.name} (for {where}) gives other numbers on flat shards than on whole tensors"
        if not traits.sparse:
            for tensor in self.tensors:
                home = tensor.found.homes[0][0] if tensor.found.homes else None
                if tensor.trains and isinstance(home, (nn.Embedding, nn.EmbeddingBag)) and home.sparse:
                    return f"{shown(tensor.found.path)} has sparse gradients"
        return None

    def require_fit(self, plan: Plan) -> None:
        if plan.fits or plan.capacity is None or any(model.keeps_device_map for model in self.models):
            return
        capacity, fixes = plan.capacity, []
        for traits in self.engines:
            if traits.weights and not self._obstacle(traits):
                counts = (n for n in (*range(1, 65), *range(72, 16385, 8)) if n >= plan.ranks)
                if ranks := next((n for n in counts if self.memory(traits, n).total <= capacity), None):
                    fixes.append(f"{traits.spelled} on {ranks} rank{'s' * (ranks > 1)}")
                for offload in ("optimizer", "all"):
                    if self.memory(traits, None, offload).total <= capacity and plan.device.type != "cpu":
                        fixes.append(f"{traits.spelled} with offload={offload!r}")
                        break
                break
        memory = plan.memory
        raise ShardwrightError(
            f"the model does not fit: {plan.traits.label} on {plan.ranks} × {plan.device.type} needs "
            f"{size_text(memory.total)} a rank before activations, and the device has {size_text(capacity)}.",
            f"Weights take {size_text(memory.weights)}, gradients {size_text(memory.gradients)} "
            f"and optimizer state {size_text(memory.optimizer)}.",
            f"It would fit with {', or with '.join(fixes)}." if fixes else "Train fewer weights, or use bf16-true.",
        )
