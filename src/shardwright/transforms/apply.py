"""The part of the pipeline that changes the user's model. Whatever can fail has been done before."""

from torch.optim import Optimizer

from shardwright._compat.gradient_hooks import reconnect
from shardwright.loading.place import Staged, place
from shardwright.planning.plan import Plan
from shardwright.transforms.batch_norm import synchronize_batch_norm
from shardwright.transforms.chunked_loss import chunk_loss
from shardwright.transforms.compiling import compile_blocks
from shardwright.transforms.dtypes import separate_dtypes
from shardwright.transforms.four_bit import keep_bias_dtypes
from shardwright.transforms.hidden import register_hidden
from shardwright.transforms.optimizer_state import adjust_optimizers
from shardwright.transforms.recompute import checkpoint_blocks
from shardwright.transforms.wrappers import remove_device_dispatch


def apply_plan(plan: Plan, staged: list[Staged], optimizers: list[Optimizer]) -> None:
    """Runs the transforms in order. None of them changes a key of the state dict."""
    options, mesh = plan.options, plan.mesh
    adjust_optimizers(optimizers, plan.models)  # first, while the parameters still have their old dtypes
    for model, values in zip(plan.models, staged, strict=True):
        register_hidden(model)
        remove_device_dispatch(model)
        place(model, values)
        for info in model.tensors:
            reconnect(info.tensor)
        if not plan.capabilities.one_process:
            keep_bias_dtypes(model)
        separate_dtypes(model, mesh.device)
        if options.sync_batchnorm and mesh.loss.size > 1:
            synchronize_batch_norm(model, mesh.device)
        if options.chunked_loss:
            chunk_loss(model)
        if model.recomputed or options.activation_checkpointing is True:
            checkpoint_blocks(model)
        if options.compile:  # after checkpointing, so that the compiler sees what is recomputed
            compile_blocks(model)
        if mesh.context.size > 1:  # last, so that what is kept for recomputation is this rank's tokens
            from shardwright.transforms.context_parallel import Ranks, split_sequence

            split_sequence(model, Ranks(mesh.context))
