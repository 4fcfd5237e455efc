"""fairscale's ZeRO. Each parameter has one *owner*: the rank that steps it, and then sends it to the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from shardwright._compat.fairscale import Reducer, Sharder
from shardwright.distributed.sharding import Owned
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.ddp import Ddp
from shardwright.engines.partitioned import Partitioned
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan


def _choose_owners(engine: Engine) -> tuple[list[Sharder], dict[ParamInfo, Owned]]:
    """Returns one sharder for each dtype, and each parameter's spec."""
    mesh, sharders, specs = engine.mesh, [], {}
    for dtype in dict.fromkeys(info.dtype for info in engine.trained):
        # Largest first, which evens out the shares.
        infos = sorted((info for info in engine.trained if info.dtype == dtype), key=lambda info: -info.shape.numel())
        sharder = Sharder([info.tensor for info in infos], mesh.shard.group)
        sharders.append(sharder)
        for info in infos:
            owner = sharder.owner_of(info.tensor)
            specs[info] = Owned(shape=info.shape, shards=mesh.shard, replicas=mesh.replicate, owner=owner)
    return sharders, specs


@contextmanager
def _then_broadcast(sharders: list[Sharder]) -> Iterator[None]:
    yield
    for sharder in sharders:
        sharder.broadcast()


class ShardedState(Ddp):
    """Stage 1: DDP gives every rank the full gradients, and only owners keep optimizer state."""

    holds_storage = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        super().wrap(model, staged)
        self.sharders, specs = _choose_owners(self)
        self.note_views()
        for info, spec in specs.items():
            info.optim_spec = spec
            if spec.owner != spec.shards.rank:
                info.optim_shard = None

    def stepping(self) -> AbstractContextManager[None]:
        return _then_broadcast(self.sharders)


class ShardedGradients(Partitioned):
    """Stage 2: each gradient is reduced to its owner alone."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        as_they_come = not self.options.find_unused
        self.sharders, specs = _choose_owners(self)
        if self.sharders:  # a frozen model has no backward pass
            params = [info.tensor for info in self.trained]
            self.reducer = Reducer(params, self.sharders, self.mesh.shard.group, as_they_come)
        for info, spec in specs.items():
            self.set_optim_shard(info, spec, spec.select(info.tensor.detach()))
        self.note_views()
        self.watch_gradients(as_they_come)

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self.reducer.begin()

    def reduce(self, arrived: set[int]) -> None:
        if not self.as_they_come:
            self.fill_missing_gradients(self.trained)
        self.reducer.finish()
        for info in self.trained:
            if not self.as_they_come or info.index in arrived:
                self.add_reduced(info, info.tensor.grad)
                info.tensor.grad = None

    def stepping(self) -> AbstractContextManager[None]:
        return _then_broadcast(self.sharders)
