"""What an `Accelerator` shows a script while ranks share batches, under context or tensor parallelism.

Its *processes* are the ranks that `num_processes`, `process_index`, `gather`, `reduce` and a scheduler count.

| the sizes come from | a process is | since the script |
|---|---|---|
| accelerate's `ParallelismConfig` | each rank, as in accelerate | divides by those sizes itself |
| our options | each batch group | was written for data parallelism |

Loaders, `gather_for_metrics` and `split_between_processes` deal in samples, so they always go by batch groups.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import recursively_apply
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright._compat import accelerate_state
from shardwright._compat.patching import patched
from shardwright.distributed.batch_groups import adopt_layout, layout_of
from shardwright.distributed.layout import set_layout
from shardwright.distributed.mesh import Mesh, MeshDim
from shardwright.distributed.world import World
from shardwright.engines import ENGINES
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate import loaders, parallelism
from shardwright.integrations.accelerate.state import StateAmong
from shardwright.integrations.accelerate.summed_loss import SummedLoss
from shardwright.integrations.tp_plan import leave_splitting_to_prepare
from shardwright.options import Options
from shardwright.options.parallelism import require_sizes_match
from shardwright.options.reading import warn_once
from shardwright.planning.planner import make_plan


class _Scheduler(AcceleratedScheduler):
    """Steps once for each batch group, where accelerate's steps once for each rank."""

    groups: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        with patched(AcceleratorState(), num_processes=self.groups), patched(PartialState(), num_processes=self.groups):
            super().step(*args, **kwargs)


class Sharing(accelerate.Accelerator):
    _mesh: Mesh
    _processes: MeshDim
    _parallelism: ParallelismConfig | None = None
    _shown_mesh: ParallelismConfig | None = None  # describes `torch_device_mesh`
    _summed_loss: SummedLoss | None = None

    def _arrange_ranks(self, options: Options, world: World, shows_sizes: bool) -> None:
        if options.context_parallel * options.tensor_parallel > 1:
            require_sizes_match(options, world.size)
            make_plan([], [], options, world, ENGINES, must_fit=False)  # refuses the engine or the number of ranks
        self._mesh = mesh = Mesh(world, context=options.context_parallel, tensor=options.tensor_parallel)
        self._processes = mesh.job if shows_sizes else mesh.data
        if mesh.batch.size > 1:
            adopt_layout(mesh)
            leave_splitting_to_prepare(mesh.tensor.size)

    def _show_sizes(self, options: Options, given: ParallelismConfig | None, shows_sizes: bool) -> None:
        if shows_sizes or self._shares_batches:
            self._shown_mesh = parallelism.describe(options, self._mesh, given)
        if shows_sizes:
            self._parallelism = self.state.parallelism_config = self._shown_mesh
        if self._parallelism and self._parallelism.cp_enabled:
            self._summed_loss = SummedLoss(self._parallelism.cp_size)
        if shows_sizes and self._shares_batches:  # its groups are started by all ranks, and one may ask for it alone
            self.state.device_mesh = self.torch_device_mesh

    def _keep_layout(self) -> None:
        """A model that stays whole, or an optimizer by itself, does not change which ranks share a batch."""
        if self._shares_batches:
            set_layout(layout_of(self._mesh))

    @property
    def _shares_batches(self) -> bool:
        return self._mesh.batch.size > 1

    @property
    def _counts_groups(self) -> bool:
        return self._processes.size < self._mesh.job.size

    @property
    def num_processes(self) -> int:
        """The number of ranks. With our `context_parallel` or `tensor_parallel`, those that share a batch are one."""
        return self._processes.size if self._shares_batches else self.state.num_processes

    @property
    def process_index(self) -> int:
        """This rank's number among `num_processes`."""
        return self._processes.rank if self._shares_batches else self.state.process_index

    @property
    def is_last_process(self) -> bool:
        """Whether this is the job's last rank."""
        return self.state.is_last_process

    @property
    def parallelism_config(self) -> ParallelismConfig | None:
        """The sizes that are in force, if they were given in accelerate's way."""
        return self._parallelism

    @property
    def torch_device_mesh(self) -> DeviceMesh | None:
        """The ranks under accelerate's names, such as `dp_cp` and `tp`."""
        return parallelism.device_mesh(self._shown_mesh, self._mesh) if self._shown_mesh else None

    @property
    def context_parallel_rank(self) -> int:
        """This rank's number among those that split a sequence."""
        return self._mesh.context.rank

    @property
    def tensor_parallel_rank(self) -> int:
        """This rank's number among those that split the layers."""
        return self._mesh.tensor.rank

    @contextmanager
    def maybe_context_parallel(
        self, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
    ) -> Iterator[None]:
        """Leaves the batch whole, since the prepared model splits the sequence by itself.

        Args:
            buffers: The tensors that accelerate would cut. Unless the block reads them, `num_items_in_batch` is a count
                from before it, and the model's loss is the mean of those that accelerate's ranks would get.
            buffer_seq_dims: Has no effect.
            no_restore_buffers: Has no effect.

        Returns:
            A context for a step.

        Example:
            with accelerator.maybe_context_parallel(buffers=[batch["input_ids"]], buffer_seq_dims=[1]):
                accelerator.backward(model(**batch).loss)
        """
        if self._summed_loss is None:
            yield
            return
        with self._summed_loss.block(accelerate_state.models_of(self), buffers or []):
            yield

    def _prepare_share(self, loader: Any, device_placement: Any, slice_fn: Any) -> Any:
        """Has accelerate prepare a loader as if each batch group were one process."""
        if not self._shares_batches:
            with patched(self, _shown_mesh=None):
                return super().prepare_data_loader(loader, device_placement, slice_fn)
        slice_fn = loaders.dispatch_to_groups(slice_fn, self._mesh)
        with patched(self, _shown_mesh=None, _processes=self._mesh.data):
            prepared = super().prepare_data_loader(loader, device_placement, slice_fn)
        if prepared is not loader:
            loaders.share_generator(prepared, self.rng_types)
            if self._parallelism and self._parallelism.sp_enabled:
                loaders.add_shift_labels(prepared)
        return prepared

    def _count_steps(self, scheduler: Any) -> None:
        if not self._shares_batches or self.split_batches or not self.step_scheduler_with_optimizer:
            return
        if self._counts_groups:
            scheduler.__class__, scheduler.groups = _Scheduler, self.num_processes
        else:
            warn_once(
                f"as in accelerate, a prepared scheduler moves num_processes={self.num_processes} times a step, though "
                f"a step takes {self._mesh.data.size} of the loader's batches. Give it num_processes times the steps "
                "that you train for, or pass step_scheduler_with_optimizer=False."
            )

    def gather(self, tensor: Any) -> Any:
        """Joins the tensors of all `num_processes` along their first dimension. Every rank calls it.

        Args:
            tensor: A tensor, or tuples, lists and dicts of them.

        Returns:
            The same structure.

        Example:
            losses = accelerator.gather(loss)
        """
        if not self._counts_groups:
            return super().gather(tensor)
        return recursively_apply(_gather_among, tensor, self._processes, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gathers each sample once: without those that fill up the last batch, and from one rank of a batch group.

        Args:
            input_data: Tensors as for `gather`, or a list of any objects.
            use_gather_object: Whether a list of tensors is gathered as objects too.

        Returns:
            The samples of all ranks.

        Example:
            predictions, labels = accelerator.gather_for_metrics((logits.argmax(-1), labels))
        """
        if not self._shares_batches:
            return super().gather_for_metrics(input_data, use_gather_object)
        if use_gather_object or not _has_only_tensors(input_data):
            return super().gather_for_metrics(input_data if self._mesh.batch.rank == 0 else [], True)
        with patched(self, _processes=self._mesh.data):
            return super().gather_for_metrics(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Reduces the tensors of all `num_processes`. Every rank calls it.

        Args:
            tensor: A tensor, or tuples, lists and dicts of them.
            reduction: "sum", "mean" or "max".
            scale: Has no effect, as in accelerate without XLA.

        Returns:
            The same structure.

        Example:
            tokens = accelerator.reduce(mask.sum())
        """
        if self._counts_groups and self._mesh.batch.rank > 0 and reduction not in ("mean", "max"):
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def check_trigger(self) -> bool:
        """Asks whether any rank has called `set_trigger`. Every rank calls it.

        Returns:
            The same answer on all ranks.

        Example:
            if accelerator.check_trigger():
                accelerator.save_state("state")
        """
        with patched(self, _processes=self._mesh.job):
            return super().check_trigger()

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        """Deals out the inputs. Ranks that share batches get the same ones, since they run the model together.

        Args:
            inputs: A list, a tuple, a tensor, a dataset, or a dict of those.
            apply_padding: Whether the last input is repeated until all shares are equally long.

        Returns:
            A context that gives this rank's share.

        Example:
            with accelerator.split_between_processes(prompts) as share:
                print(share)
        """
        if not self._shares_batches:
            return super().split_between_processes(inputs, apply_padding)
        return PartialState.split_between_processes(StateAmong(self._mesh.data), inputs, apply_padding)


def require_same_layout(model: nn.Module, mesh: Mesh) -> None:
    """The loaders would deal out batches for other groups than those in which the model runs."""
    engine = engine_of(model)
    if engine and (before := layout_of(engine.mesh)) != layout_of(mesh):
        raise ShardwrightError(
            f"this {type(engine.module).__name__} was prepared with {before}, and now there is {layout_of(mesh)}.",
            "Give the same sizes both times, or save the model and start from a new one.",
        )


def _gather_among(tensor: torch.Tensor, ranks: MeshDim) -> torch.Tensor:
    rows = torch.atleast_1d(tensor.detach()).contiguous()
    if ranks.size == 1:
        return rows.clone()
    gathered = rows.new_empty((ranks.size, *rows.shape))
    dist.all_gather(list(gathered), rows, group=ranks.group)
    return gathered.flatten(0, 1)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
