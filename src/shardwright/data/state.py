"""Everything that a prepared loader keeps beside the attributes of the user's own."""

from collections.abc import Generator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from shardwright.data import hf_streams
from shardwright.data.epochs import EpochTracker
from shardwright.data.iteration import Iteration
from shardwright.data.padding import is_sized
from shardwright.data.randomness import capture_samplers, restore_samplers
from shardwright.data.sources import source_for
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import from_first_in_group, layout_of
from shardwright.distributed.control import digest
from shardwright.distributed.layout import job_layout
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.nested import to_device
from shardwright.step.iterations import timestamp

_SHUFFLE = "stream's seed (as a digest)"


class LoaderState:
    """Holds a loader's source of batches, its random streams and its epochs.

    Each epoch's order is drawn from random streams of the loader's own, which start as rank 0's were. So ranks agree
    without an exchange, and the order depends neither on dropout nor on the rank count. `earlier` are the loaders
    before this one in the same `prepare` call, from which it must shuffle differently.
    """

    def __init__(
        self, loader: DataLoader[Any], mesh: Mesh, *, shard: bool, trains: bool, earlier: Sequence["LoaderState"]
    ) -> None:
        self.loader, self.mesh, self.source = loader, mesh, source_for(loader, mesh, shard)
        random, samplers = rng.capture(), capture_samplers(loader)
        if self.source.shared_order:
            random, samplers = mesh.control.broadcast((random, samplers))
            restore_samplers(loader, samplers)
        elif mesh.batch.size > 1:
            random, samplers = from_first_in_group((random, samplers), mesh, "prepare()")
            restore_samplers(loader, samplers)
        self.prepared_at = timestamp()
        self.rng_digest: int = digest(random["torch"].tolist())
        self.may_shuffle: bool = not isinstance(loader.sampler, SequentialSampler) or loader.batch_size is None
        number = sum(other.rng_digest == self.rng_digest and other.may_shuffle for other in earlier)
        streams = rng.Streams(self.seed_number(number))
        if self.source.shared_order and number == 0:
            streams.state = random
        self.epochs = EpochTracker(loader, streams, trains)
        self.last_to_yield: Iteration | None = None
        self.has_warned = False

    def warn_of_another_layout(self) -> None:
        """Warns once if a later `prepare` has changed the layout. The loader may rightly serve an earlier model."""
        mesh, now = self.mesh, job_layout(self.mesh.job.size)
        if now.group_size != mesh.batch.size and mesh.is_main and not self.has_warned:
            self.has_warned = True
            warn(
                f"this loader was prepared with {layout_of(mesh)}, and makes {mesh.data.size} different batches a "
                f"step. The job now has {now}, and takes {mesh.job.size // now.group_size}. Prepare the original "
                "DataLoader with the model that it feeds, or after it."
            )

    def seed_number(self, number: int) -> int:
        """Returns the seed of the n-th loader that starts from one random state."""
        return digest((self.rng_digest, number, 0 if self.source.shared_order else self.mesh.data.rank))

    def shuffle_unlike(self, others: Sequence[Iteration]) -> None:
        """Takes another seed if the next epoch would draw what one of the iterations of other loaders has drawn."""
        if not self.may_shuffle or not any(map(self.epochs.would_draw_like, others)):
            return
        taken, number = {other.streams.value for other in others}, 1
        while self.seed_number(number) in taken:
            number += 1
        self.epochs.streams = rng.Streams(self.seed_number(number))

    def batches(self, prepared: DataLoader[Any], iteration: Iteration) -> Generator[Any, None, None]:
        """Yields the iteration's batches on the device, and closes it as the generator ends."""
        batches = self.source.batches(iteration)
        private = prepared.pin_memory and self.source.collates_in_workers()  # such a batch is pinned into new memory
        try:
            for batch, local in batches:
                self.epochs.advance(iteration, local)
                self.last_to_yield, iteration.batch = iteration, batch
                on_device = to_device(batch, self.mesh.device, private)
                iteration.record.advance(on_device, local.last, iteration.yielded_at)
                yield on_device
            iteration.ended = iteration.exhausted = True
            # The rest of a resumed epoch is used up also if the script skipped every batch of it.
            iteration.used_up = not iteration.yielded or (iteration.grad and not iteration.record.was_evaluation())
        finally:
            batches.close()
            self.epochs.note_micro_steps()
            self.epochs.close(iteration)

    def current_iterations(self) -> list[Iteration]:
        """Returns those whose batch the script may be working on. After an inner iteration, that is the outer one."""
        last = self.last_to_yield
        if last is None:
            raise ShardwrightError("gather(loader=) was called before the loader gave a batch.", "Call it in the loop.")
        outer = [other for other in self.epochs.open if other.yielded and (other.in_for_loop or other.trained)]
        if not last.closed or not last.is_evaluation or not outer:
            return [last]
        return [outer[-1]] if last.exhausted or last.in_for_loop else [last, outer[-1]]

    def state_dict(self) -> dict[str, Any]:
        self.epochs.note_micro_steps()
        return {**self.epochs.state_dict(), "layout": self.layout()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["begun"]:
            self.require_same_layout(state)
        self.epochs.load_state_dict(state)

    def layout(self) -> dict[str, Any]:
        """Returns what a position inside an epoch depends on. Checkpoints hold the keys, and errors show them."""
        loader, source = self.loader, self.source
        dataset: Any = loader.dataset
        layout: dict[str, Any] = {
            "unit of position": "samples" if source.counts_samples else "batches",
            "dataset length": len(dataset) if is_sized(dataset) else None,
        }
        if not source.shared_order:
            layout["number of ranks that shard their own data"] = self.mesh.data.size
        streamed = isinstance(dataset, IterableDataset)
        if streamed:
            layout["num_workers"] = max(loader.num_workers, 1)
        if not source.shared_order or not source.counts_samples or (streamed and loader.num_workers > 1):
            layout["batch_size"] = loader.batch_size
        if (shuffle := hf_streams.shuffle_digest(dataset)) is not None:
            layout[_SHUFFLE] = shuffle
        return layout

    def require_same_layout(self, state: dict[str, Any]) -> None:
        then, now = state["layout"], self.layout()
        if "trained" not in state:  # an older checkpoint, which does not record it
            now.pop(_SHUFFLE, None)
        for name in {**then, **now}:
            if then.get(name) != now.get(name):
                raise ShardwrightError(
                    f"the loader's position cannot carry over: its {name} was {then.get(name)} and is {now.get(name)}.",
                    "Resume with the loader as it was, or leave it out of load() to start an epoch afresh.",
                )
