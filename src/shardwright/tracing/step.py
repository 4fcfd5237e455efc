"""Traces one forward and backward pass of a model as `prepare` will leave it."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardwright._compat.compiler import compiler_is_imported
from shardwright._compat.dispatch import is_memory_access, run_backward
from shardwright.distributed import rng
from shardwright.distributed.device import CPU
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World
from shardwright.errors import ShardwrightError, listing
from shardwright.nested import map_tensors, tensors_in
from shardwright.options import Options
from shardwright.paths import ancestors, display_path
from shardwright.planning.dtypes import HALVES
from shardwright.planning.example import as_call
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Timeline
from shardwright.tracing.borrowing import Substitution, borrowed, ghosts_for
from shardwright.tracing.ghosts import Ghost, Untraceable, ghost_of
from shardwright.tracing.ledger import Ledger
from shardwright.tracing.operators import Operators, Site, site_among
from shardwright.tracing.stand_ins import KnownValues, LikeAGpu, Skipped, SynchronizedAlone, replace_quantized_layers
from shardwright.transforms.batch_norm import has_sync_kernels, stock_batch_norms
from shardwright.transforms.chunked_loss import chunk_loss
from shardwright.transforms.dtypes import separate_dtypes
from shardwright.transforms.recompute import checkpoint_blocks
from shardwright.transforms.wrappers import remove_device_dispatch


class Tracer:
    """Traces one model, as often as asked. `like_a_gpu` has the CPU stand for a GPU that is not here."""

    def __init__(self, model: ModelPlan, options: Options, world: World, like_a_gpu: bool) -> None:
        self.model, self.options, self.like_a_gpu = model, options, like_a_gpu
        self.mesh = Mesh(world, tensor=options.tensor_parallel)
        self.device = CPU if like_a_gpu else world.device
        self.synchronizes = options.sync_batchnorm and world.size > 1
        self.calls: dict[Any, Any] = {}
        self.skipped: dict[type, str] = {}  # why each class of module cannot be traced
        self.gives_values = False  # which slows every call
        self.contrary: set[Site] = set()
        self.pairs: set[type] = set()  # those that return a tuple, as attention does

    def trace(
        self, example: Any, recomputed: tuple[str, ...], chunked_loss: bool, context: int, layouts: dict[str, Any]
    ) -> Timeline:
        """Tries again with a stand-in for each module that needs real tensors. `context` ranks split the sequence."""
        model = replace(self.model, recomputed=recomputed, keeps_device_map=False, layouts=layouts)
        stop: tuple[str, Exception] | None = None  # where and why the latest stand-in became necessary
        while True:
            run = _Run(self, model, chunked_loss, context)
            try:
                return run.timeline(example)
            except ShardwrightError:
                raise
            except Exception as raised:
                if is_memory_access(raised) and not self.gives_values:
                    self.gives_values = True
                    continue
                error = Untraceable("torch reads a tensor's memory there") if is_memory_access(raised) else raised
                guess = run.operators.latest_guess
                if guess and guess not in self.contrary and error is raised and not isinstance(error, Untraceable):
                    self.contrary.add(guess)  # as where the model asserts that a value is finite
                    continue
                here = run.ledger.running[-1] if run.ledger.running else ""
                if isinstance(error, Untraceable) or not stop:
                    stop = here, error
                if not (isinstance(stop[1], Untraceable) and self._skip(stop[0], str(stop[1]))):
                    raise _refusal(*stop) from stop[1]

    def _skip(self, fqn: str, why: str) -> bool:
        """Takes the next stand-in, since the last did not suit its caller: a tensor, a pair, and those of the block."""
        by_fqn = self.model.survey.by_fqn
        block = next((above for above in ancestors(fqn) if above in self.model.blocks), "")
        for kind in (type(by_fqn[each]) for each in (fqn, block) if each):
            if kind not in self.skipped:
                self.skipped[kind] = why
                return True
            if kind not in self.pairs:
                self.pairs.add(kind)
                return True
        return False


def _refusal(fqn: str, error: Exception) -> ShardwrightError:
    if isinstance(error, Untraceable):
        return ShardwrightError(
            f"example= cannot be traced: {display_path(fqn)} needs real tensors, since {error}.",
            "Leave example= out, and choose engine, reshard and activation_checkpointing yourself.",
        )
    site = site_among(list(traceback.walk_tb(error.__traceback__))[::-1])
    return ShardwrightError(
        f"a step on example= failed: {display_path(fqn)} raised {type(error).__name__}: {error}",
        f"That was in {site[0]}, line {site[1]}." if site else "",
        "Give one micro-batch as the model takes it: a dict of keywords, a tuple of arguments, or one tensor.",
        "If it does take this one, it needs real tensors there, so leave example= out.",
    )


class _Run:
    """One trace."""

    def __init__(self, tracer: Tracer, model: ModelPlan, chunked_loss: bool, context: int) -> None:
        self.tracer, self.model, self.device, self.chunked_loss = tracer, model, tracer.device, chunked_loss
        self.context, self.ledger = context, Ledger()
        self.operators = Operators(self.ledger, self.device, tracer.calls, tracer.contrary)
        self.ghosts = ghosts_for(model, self.device, tracer.mesh.tensor.size)
        self.accumulators: list[torch.autograd.graph.Node] = []  # which keep their hooks only while they are held
        self.estimates: list[str] = []
        self.autocast = model.compute.autocast

    def timeline(self, example: Any) -> Timeline:
        args, kwargs = as_call(map_tensors(example, self._admit, objects=True))
        with self._haunted():
            with torch.autocast(self.device.type, self.model.compute.dtype if self.autocast else None, self.autocast):
                output = self.model.survey.root(*args, **kwargs)
            if self.model.compute.upcast:
                output = map_tensors(output, lambda t: t.float() if t.dtype in HALVES else t)
            self.ledger.mark(Event.LOSS)
            outputs = _bytes_of(output)
            loss = self._loss_of(output)
            del output
            if loss is not None:
                self.ledger.mark(Event.BACKWARD)
                self.operators.in_backward = True
                run_backward(loss)
            self.ledger.mark(Event.END)
            return Timeline(spans=self.ledger.spans(), outputs=outputs, estimates=self._estimates())

    def _admit(self, tensor: torch.Tensor) -> torch.Tensor:
        """Does to an input what a prepared model's boundary does."""
        compute = self.model.compute
        dtype = compute.dtype if tensor.dtype in compute.inputs else tensor.dtype
        if dtype is torch.float32 and compute.dtype in HALVES:
            stored = {info.dtype for info in self.model.tensors if info.kind == "parameter"}
            self.autocast = self.autocast or dtype not in stored
        return ghost_of(tensor, dtype, self.device, self.ledger).requires_grad_(tensor.requires_grad)

    @contextmanager
    def _haunted(self) -> Iterator[None]:
        """Inside it the model holds ghosts, and has the transforms that change what a step allocates."""
        model = self.model
        by_id = {id(info.tensor): ghost for info, ghost in self.ghosts.items()}
        by_id |= {copy: by_id[id(weight)] for copy, weight in model.survey.untied.items()}
        with ExitStack() as stack:
            stack.callback(rng.restore, rng.capture(self.device), self.device)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if compiler_is_imported():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(borrowed(model, by_id, self.device))
            self._transform()
            if model.styles or model.layouts:
                self._split(stack)
            if self.tracer.like_a_gpu:
                stack.enter_context(LikeAGpu())
            if self.tracer.gives_values:
                stack.enter_context(KnownValues())
            if any(info.hidden or info.aliased for info in model.tensors):
                stack.enter_context(Substitution(by_id))
            stack.enter_context(self.operators)
            self._watch()
            yield

    def _transform(self) -> None:
        model = self.model
        remove_device_dispatch(model)
        replace_quantized_layers(model)
        for module in model.survey.modules.values():
            if type(module) in self.tracer.skipped:
                Skipped(module, as_pair=type(module) in self.tracer.pairs)
            elif isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = lambda: None  # which compares their addresses
        separate_dtypes(model, self.device)
        if self.tracer.synchronizes and not (self.tracer.like_a_gpu or has_sync_kernels(self.device)):
            for norm in stock_batch_norms(model):
                SynchronizedAlone(norm, "forward")
        if self.chunked_loss:
            chunk_loss(model)
        if model.recomputed:
            checkpoint_blocks(model)
        if any(info.trains for info in model.tensors) and not model.survey.root.training:
            for (
                module
            ) in model.survey.modules.values():  # `train()` may do more, as swap a transformers model's kernels
                module.training = True

    def _split(self, stack: ExitStack) -> None:
        from shardwright.tracing.splits import AbsentRanks, imitate_split_layers
        from shardwright.transforms.context_parallel import split_sequence

        if self.model.layouts:
            split_sequence(self.model, AbsentRanks(self.context))
        stack.enter_context(imitate_split_layers(self.model, self.tracer.mesh))

    def _watch(self) -> None:
        watched = {owner for info in self.ghosts if info.kind == "parameter" for owner, _ in info.owners}
        watched.update(self.model.block_modules)
        for fqn, module in self.model.survey.by_fqn.items():
            if fqn:
                module.register_forward_pre_hook(partial(self._enter, fqn, module in watched), with_kwargs=True)
                module.register_forward_hook(partial(self._leave, fqn, module in watched))
        for info, ghost in self.ghosts.items():
            if ghost.requires_grad:
                self.accumulators.append(torch.autograd.graph.get_gradient_edge(ghost).node)
                self.accumulators[-1].register_prehook(partial(self._take_gradient, info))

    def _enter(self, fqn: str, marks: bool, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self.ledger.running.append(fqn)
        if marks:
            self.ledger.mark(Event.ENTER, fqn)
            self._mark_in_backward(tensors_in((args, kwargs))[:1], Event.LEAVE_BACKWARD, fqn)

    def _leave(self, fqn: str, marks: bool, _module: nn.Module, _args: Any, output: Any) -> None:
        running = self.ledger.running
        while running and running.pop() != fqn:  # a recomputation stops early, by an exception
            pass
        if marks:
            self.ledger.mark(Event.LEAVE, fqn)
            self._mark_in_backward(tensors_in(output), Event.ENTER_BACKWARD, fqn)

    def _mark_in_backward(self, tensors: list[torch.Tensor], event: Event, fqn: str) -> None:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.ledger.mark(event, fqn))

    def _take_gradient(self, info: TensorInfo, gradients: tuple[Any, ...]) -> tuple[None]:
        """What becomes of a weight's gradient depends on the engine, so it leaves the ledger."""
        (gradient,) = gradients
        if isinstance(gradient, Ghost):
            entry = gradient.allocation.entry
            if entry and entry.nbytes == self.ghosts[info].form.nbytes:
                entry.is_cast = self.ghosts[info].allocation.is_narrowable
                gradient.allocation.release()
            self.ledger.mark(Event.GRADIENT, weight=info)
        return (None,)

    def _loss_of(self, output: Any) -> torch.Tensor | None:
        results = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not results or results[0].numel() == 1:
            return results[0] if results else None
        self.estimates.append("the model returns no loss, so the loop's is counted as a cross-entropy of its output")
        scores = results[0].reshape(-1, results[0].shape[-1])
        loss = F.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64))
        return sum((each.sum() for each in results[1:]), loss)

    def _estimates(self) -> tuple[str, ...]:
        estimates = [
            f"{kind.__name__} needs real tensors, since {why}; it is counted as keeping its input and nothing else"
            for kind, why in self.tracer.skipped.items()
        ]
        if readers := list(self.ledger.made_up):
            named = listing(readers) if len(readers) < 3 else f"{readers[0]} and {len(readers) - 1} more modules"
            estimates.append(f"what runs in {named} depends on the weights' values; routing is counted as even")
        if self.tracer.options.compile:
            estimates.append("activations are those of eager code, and compiled blocks usually keep fewer")
        return (*estimates, *self.estimates)


def _bytes_of(output: Any) -> int:
    ghosts = (tensor for tensor in tensors_in(output, objects=True) if isinstance(tensor, Ghost) and tensor.dim())
    return sum(entry.nbytes for entry in {ghost.allocation.entry for ghost in ghosts} if entry)
