"""Chooses the engine, and refuses what an engine cannot do exactly."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace

from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World
from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text, size_text
from shardwright.options import Options
from shardwright.paths import display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.memory import memory_of
from shardwright.planning.owners import OwnedMemory
from shardwright.planning.plan import Memory, ModelPlan, Plan
from shardwright.planning.shards import count_classes, sharding_obstacle
from shardwright.planning.suitability import optimizer_obstacle
from shardwright.planning.tensor_info import TensorInfo


class Chooser:
    """Weighs each engine for these models. `engines` are in order of preference, and each one's default stage first."""

    def __init__(
        self, models: list[ModelPlan], options: Options, world: World, engines: Sequence[Capabilities]
    ) -> None:
        self.models, self.options, self.world, self.engines = models, options, world, engines
        self.tensors = list({id(t.tensor): t for model in models for t in model.tensors}.values())
        self.classes, self.owned = count_classes(self.tensors), OwnedMemory(self.tensors)
        self.obstacles = {capabilities: self._obstacle(capabilities) for capabilities in engines}
        if options.engine != "auto" and options.context_parallel * options.tensor_parallel > 1:
            self._named()  # more ranks would not help an engine that lacks the option
        _require_whole_groups(options, world.size)

    def plan(self) -> Plan:
        capabilities, reason = (
            self._automatic() if self.options.engine == "auto" else (self._named(), "it was asked for")
        )
        return self.plan_for(capabilities, reason)

    def plan_for(self, capabilities: Capabilities, reason: str) -> Plan:
        others = {other.label: self.obstacles[other] or self.memory(other) for other in self.engines}
        return Plan(
            options=self.options,
            capabilities=capabilities,
            reason=reason,
            mesh=self.mesh(capabilities),
            models=self.models,
            memory=self.memory(capabilities),
            alternatives=others,
        )

    def mesh(self, capabilities: Capabilities, ranks: int | None = None) -> Mesh:
        """Returns the engine's mesh in this job, or in one whose `ranks` all share one copy."""
        world = self.world if ranks is None else replace(self.world, rank=0, size=ranks)
        if not capabilities.shards_optimizer:
            return Mesh(world)
        context, tensor = self.options.context_parallel, self.options.tensor_parallel
        shard_size = None if ranks else self.options.shard_size
        return Mesh(world, shard_size or world.size // tensor, context, tensor)

    def memory(self, capabilities: Capabilities, ranks: int | None = None, offload: str | None = None) -> Memory:
        mesh, offload = self.mesh(capabilities, ranks), offload or self.options.offload
        memory = memory_of(self.classes, capabilities, mesh, offload)
        if not capabilities.uses_dtensors:
            return memory
        owned, shards = self.owned, mesh.model.size
        uneven, whole, buffers = owned.uneven_state(shards), owned.whole_tensors(shards), owned.buffers(shards)
        if offload:
            return replace(memory, host=memory.host + uneven + whole, step=buffers)
        return replace(memory, optimizer=memory.optimizer + uneven, step=whole + buffers)

    def able(self) -> list[Capabilities]:
        return [capabilities for capabilities in self.engines if not self.obstacles[capabilities]]

    def _named(self) -> Capabilities:
        engine, stage = self.options.engine, self.options.zero_stage
        stages = [capabilities for capabilities in self.engines if capabilities.engine == engine]
        capabilities = next((capabilities for capabilities in stages if stage in (None, capabilities.stage)), None)
        if capabilities is None:
            fix = f"Choose from {listing(sorted(str(t.stage) for t in stages))}." if stages[0].stage else "Remove it."
            raise ShardwrightError(f"engine={engine!r} has no zero_stage={stage}.", fix)
        if obstacle := self.obstacles[capabilities]:
            able = [other.spelled for other in self.able()]
            raise ShardwrightError(
                f"{capabilities.spelled} cannot run this: {obstacle}.",
                f"These can: {listing(able)}." if able else "No other engine can either, with these options.",
            )
        return capabilities

    def candidates(self) -> list[Capabilities]:
        """Returns the engine that "auto" prefers, and then the one that it takes if memory is short."""
        able = [capabilities for capabilities in self.able() if self.options.zero_stage in (None, capabilities.stage)]
        if not able:
            why = (
                f"{capabilities.label}: {obstacle}." for capabilities, obstacle in self.obstacles.items() if obstacle
            )
            raise ShardwrightError("no engine can run this model with these options.", *why)
        able = [t for t in able if not t.package or importlib.util.find_spec(t.package)] or able
        first, capacity = able[0], self.world.memory
        if first.one_process or first.shards_optimizer or capacity is None:
            return [first]
        sharded = [capabilities for capabilities in able if capabilities.shards_optimizer]
        whole = [t for t in sharded if not t.optim_sharding.cuts_tensors and self.memory(t).total <= capacity]
        return [first, *(whole if whole and self._needs_whole_tensors() else sharded)[:1]]

    def _needs_whole_tensors(self) -> str | None:
        """Returns the name of an optimizer that does."""
        return next(
            (t.requirements.name for t in self.tensors if t.requirements and not t.requirements.elementwise), None
        )

    def fully_sharding(self) -> Capabilities | None:
        """Returns the first engine that shards the weights and can run this."""
        return next((capabilities for capabilities in self.able() if capabilities.shards_params), None)

    def can_offload(self, capabilities: Capabilities, offload: str) -> bool:
        return not any(_tensor_obstacle(info, capabilities, offload) for info in self.tensors)

    def _automatic(self) -> tuple[Capabilities, str]:
        (first, *sharded), capacity = self.candidates(), self.world.memory
        if first.one_process:
            return first, "there is one rank"
        if first.shards_optimizer:
            plain = next(
                capabilities
                for capabilities in self.engines
                if not capabilities.shards_optimizer and not capabilities.one_process
            )
            return first, f"{plain.label} cannot run this ({self.obstacles[plain] or 'zero_stage was given'})"
        need = size_text(self.memory(first).total)
        if capacity is None:
            return first, "the device does not tell its memory"
        if self.memory(first).total <= capacity / 2:
            return first, f"{need} of state fits in half of the device's {size_text(capacity)}"
        if not sharded:
            return first, "no engine that shards can run this"
        reason = f"{need} of unsharded state is more than half of the device's {size_text(capacity)}"
        if (needy := self._needs_whole_tensors()) and not sharded[0].optim_sharding.cuts_tensors:
            reason += f", and {needy} needs whole tensors"
        return sharded[0], reason

    def _obstacle(self, capabilities: Capabilities) -> str | None:
        options = self.options
        if capabilities.one_process and self.world.size > 1:
            return f"it runs in one process, and there are {self.world.size} ranks"
        asked = {name: getattr(options, name) for name in ("comm_hook", "shard_size", "find_unused")}
        asked[f"offload={options.offload!r}"] = options.offload
        asked["reshard"] = options.reshard != "auto"
        asked |= {name: getattr(options, name) > 1 for name in ("context_parallel", "tensor_parallel")}
        for name, value in asked.items():
            if value and name not in capabilities.supported_options:
                return f"it does not support {name}"
        if capabilities.shards_optimizer and len(self.tensors) < sum(len(model.tensors) for model in self.models):
            return "two of the models share weights, which it would shard twice; put both in one nn.Module"
        if capabilities.shards_optimizer and (overlaps := [each for model in self.models for each in model.overlaps]):
            return f"{overlaps[0]}, and it would part them; register one Parameter in both places, or clone one"
        for info in self.tensors:
            if why := _tensor_obstacle(info, capabilities, options.offload):
                return why
        return None

    def require_fit(self, plan: Plan) -> None:
        if plan.fits or plan.capacity is None or any(model.keeps_device_map for model in self.models):
            return
        capacity, fixes = plan.capacity, []
        for capabilities in self.engines:
            if capabilities.shards_params and not self._obstacle(capabilities):
                counts = (*range(1, 65), *range(72, 16385, 8))
                counts = tuple(n for n in counts if n >= plan.ranks and n % plan.mesh.batch.size == 0)
                if ranks := next((n for n in counts if self.memory(capabilities, n).needed <= capacity), None):
                    fixes.append(f"{capabilities.spelled} on {ranks} rank{'s' if ranks > 1 else ''}")
                for offload in ("optimizer", "all"):
                    if self.memory(capabilities, None, offload).needed <= capacity and plan.device.type != "cpu":
                        fixes.append(f"{capabilities.spelled} with offload={offload!r}")
                        break
                break
        memory = plan.memory
        raise ShardwrightError(
            f"the model does not fit: {plan.capabilities.label} on {plan.ranks} × {plan.device.type} needs "
            f"{size_text(memory.needed)} a rank before activations, and the device has {size_text(capacity)}.",
            f"Weights take {size_text(memory.weights)}, gradients {size_text(memory.gradients)} "
            f"and optimizer state {size_text(memory.optimizer)}.",
            f"The optimizer's step takes {size_text(memory.step)} for whole tensors." if memory.step else "",
            f"It would fit with {', or with '.join(fixes)}." if fixes else "Train fewer weights, or use bf16-true.",
        )


def _require_whole_groups(options: Options, ranks: int) -> None:
    context, tensor, shard_size = options.context_parallel, options.tensor_parallel, options.shard_size
    if ranks % (context * tensor):
        sizes = {"context_parallel": context, "tensor_parallel": tensor}
        asked = " × ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        raise ShardwrightError(
            f"{asked} does not divide {ranks} rank{'s' if ranks > 1 else ''}.",
            f"Start a multiple of {context * tensor} ranks, as with `shardwright launch --nproc {context * tensor}`.",
        )
    sharing = ranks // tensor
    if shard_size and sharing % shard_size:
        divisors = [n for n in range(1, sharing + 1) if sharing % n == 0]
        among = f"the {sharing} ranks that hold the same part of a layer" if tensor > 1 else f"{ranks} ranks"
        raise ShardwrightError(f"shard_size={shard_size} does not divide {among}.", f"Choose from {listing(divisors)}.")


def _tensor_obstacle(info: TensorInfo, capabilities: Capabilities, offload: str | None) -> str | None:
    if capabilities.shards_params and info.kind == "parameter" and (why := sharding_obstacle(info, capabilities)):
        return why
    if info.requirements and (why := optimizer_obstacle(info.requirements, info.path, capabilities, offload)):
        return why
    if not info.trains:
        return None
    if capabilities.gradient_dtypes and info.dtype not in capabilities.gradient_dtypes:
        return f"{display_path(info.path)} is {dtype_text(info.dtype)}, and it reduces 16-bit and 32-bit gradients only"
    if not capabilities.sparse_gradients and info.has_sparse_gradient:
        return f"{display_path(info.path)} has sparse gradients"
    return None
