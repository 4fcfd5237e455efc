"""One model's gradients: which have arrived, whether they are reduced, and what they are scaled by.

Parameters are named by their index in the engine. A parameter's *grad scale* is its stored gradient over the sum of its
micro-batches' true gradients: fp16's loss scale during a backward pass, and 1 / micro-batches once a step is due.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol, cast

import torch

from shardwright._compat.autograd import accumulator_of, pass_id
from shardwright._compat.tensors import multiply_each_, uncoalesced_entries
from shardwright.distributed.batch_groups import fsdp_only
from shardwright.distributed.gather_grad import pass_crosses_ranks
from shardwright.distributed.progress import BACKWARD, tracker
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.boundary import same_loss_of
from shardwright.errors import ShardwrightError, listing
from shardwright.nested import tensors_in
from shardwright.paths import display_path
from shardwright.step import backward
from shardwright.step.backward import BackwardPass, LossScaling
from shardwright.step.hooked_pass import HookedPass
from shardwright.step.hooks import HookRegistry
from shardwright.step.iterations import resumed_records
from shardwright.step.scaler import Scaler

# In the metadata of the autograd nodes of a prepared model's parameters and outputs: a weak reference to its state.
STATE = "shardwright gradient state"


class Listener(Protocol):
    """An optimizer's accumulation window."""

    scaler: Scaler | None
    size: int
    micro_step: int
    is_due: Callable[[], bool] | None

    def is_superseded(self) -> bool: ...

    @property
    def will_step(self) -> bool: ...

    def params_of(self, engine: Engine) -> list[ParamInfo]: ...

    def forward_began(self, inputs: object) -> None: ...

    def backward_began(self, began: BackwardPass) -> None: ...

    def backward_ended(self, finished: BackwardPass) -> None: ...

    def backward_failed(self, failed: BackwardPass) -> None: ...

    def notice_idling(self) -> None: ...

    def reducing_early(self) -> AbstractContextManager[None]: ...

    def allows_zero_grad(self) -> bool: ...

    def forget_if_superseded(self) -> None: ...


class GradientState:
    """Hears of each backward pass through hooks, and tells the engine when to reduce."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.nodes: dict[int, torch.autograd.graph.Node] = {}
        self.all_windows: list[Listener] = []  # held strongly, since ranks do not collect garbage at the same time
        self.has_scaler = False  # one of the windows has
        self.in_no_sync = False
        self.hooks = HookRegistry(engine, self)  # the script's
        self.takes_turns = engine.capabilities.gathers_by_block and engine.options.find_unused
        # One process on a CPU has nothing to place or synchronize, until it has hooks.
        self.follows_forwards = not engine.capabilities.one_process or engine.mesh.device.type != "cpu"

        # The current or latest backward pass.
        self.passes = 0
        self.running = False
        self.sync = False  # it reduces, since a step is due
        self.arrived: set[int] = set()
        self.hooked: HookedPass | None = None

        # Since the last step.
        self.used: set[int] = set()  # got a gradient on this rank
        self.filled: set[int] = set()  # may hold zeros that the engine put in, where plain PyTorch has None
        self.weighted: set[int] = set()  # got a gradient from a loss with a weight
        self.unreduced = False  # the engine has put off reducing

        # Until they are cleared.
        self.carried_over: set[int] = set()  # were used for an earlier step
        self.partial: set[int] = set()  # hold part of a pass that raised
        self.grad_scales: dict[int, float] = {}  # where it is not 1

    @property
    def windows(self) -> list[Listener]:
        """The windows whose optimizers are in use."""
        return [window for window in self.all_windows if not window.is_superseded()]

    def without_window(self) -> list[ParamInfo]:
        """The weights that get gradients, and are in no prepared optimizer."""
        held = {info for window in self.windows for info in window.params_of(self.engine)}
        return [info for info in self.engine.trained if info not in held]

    def add_window(self, window: Listener) -> None:
        if window not in self.all_windows:
            self.all_windows = [*self.windows, window]
        self.has_scaler = any(each.scaler for each in self.all_windows)

    # Hooks

    def watch(self) -> None:
        """Hooks every weight that may get a gradient. One process goes without until a feature needs it."""
        for info, leaf in self.engine.leaves():
            if info.index not in self.nodes and (info.trains or leaf.requires_grad):
                self.attach(info, leaf)

    def attach(self, info: ParamInfo, leaf: torch.Tensor) -> torch.autograd.graph.Node:
        """Hooks the node that adds to the leaf's `.grad`, and returns it."""
        reference, index = weakref.ref(self), info.index

        def arrive(gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor | None] | None:
            state = reference()
            if state is None:
                return None
            gradient = state.arrive(index, gradients[0])
            return None if gradient is gradients[0] else (gradient,)

        self.follows_forwards = True
        node = self.nodes[index] = accumulator_of(leaf)
        node.metadata[STATE] = reference  # type: ignore[index]
        node.register_prehook(arrive)
        self.hooks.add_leaf(info, leaf, node)
        return node

    def reattach(self, info: ParamInfo) -> None:
        """Hooks a weight whose shape or dtype has changed, for which autograd makes a new node."""
        if self.nodes.pop(info.index, None) is not None:
            self.hooks.drop_leaves(info)
            self.attach(info, info.tensor)

    def require_hooks(self, indexes: Iterable[int]) -> None:
        """Raises if a parameter seems to have no gradient only because a cast or a move has taken our hook off."""
        leaves = dict(self.engine.leaves())
        for info in (self.engine.params[index] for index in indexes):
            known = self.nodes.get(info.index)
            if known is None or info.spec.is_sharded or info not in leaves or accumulator_of(leaves[info]) is known:
                continue
            raise ShardwrightError(
                f"{display_path(info.path)} was moved or cast after prepare(), "
                "so its gradients are no longer synchronized.",
                "Remove the .to() or .half(), and pass device= or precision= to prepare().",
            )

    # The forward pass

    def before_forward(self, inputs: object) -> None:
        """Recovers from a failed pass, follows changes to the model, and shows the inputs to the windows."""
        if backward.running is not None:
            backward.recover()
            if backward.running is not None:  # a recomputation
                return
        engine = self.engine
        for record in resumed_records:
            record.note_forward(engine, training=torch.is_grad_enabled() and engine.module.training)
        if not self.follows_forwards or torch.compiler.is_compiling():
            return
        if not torch.is_grad_enabled():
            engine.changes.require_in_place()
            return
        engine.changes.follow()
        for window in self.windows:
            window.forward_began(inputs)

    def after_forward(self, output: object) -> None:
        """Hooks the outputs, which the outer backward pass reaches before any inner one."""
        if not (self.nodes and torch.is_grad_enabled()):
            return
        reference, passes = weakref.ref(self), set[int]()

        def reach(_gradients: object) -> None:
            passes.add(pass_id())
            if (state := reference()) is not None:
                state.reach(again=len(passes) > 1)

        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(reach)
                if self.has_scaler:
                    tensor.grad_fn.metadata[STATE] = reference  # type: ignore[index]

    # The backward pass

    def reach(self, again: bool) -> None:
        """A backward pass has come to the model, `again` if an earlier one went through the same graph."""
        capabilities = self.engine.capabilities
        if capabilities.shards_params and (torch.is_grad_enabled() or (again and not capabilities.repeats_backward)):
            which = "one with create_graph=True" if torch.is_grad_enabled() else "a second through the same graph"
            fsdp = "" if torch.is_grad_enabled() else "engine='fsdp', "
            raise ShardwrightError(
                f"{capabilities.spelled} frees the weights during a backward pass, so it cannot run {which}.",
                f"These can: engine='ddp', {fsdp}engine='fairscale', engine='deepspeed' with zero_stage=2.",
                fsdp_only(self.engine.mesh),
            )
        self.join()

    def join(self) -> BackwardPass:
        if backward.has_failed():
            if not self.engine.capabilities.one_process:
                raise ShardwrightError(
                    "a backward pass raised, and another was started through the same forward pass.",
                    "Call opt.zero_grad(), and run the forward again too.",
                )
            backward.recover()
        return backward.join(self)

    def ensure_begun(self) -> BackwardPass:
        """Returns the running pass, and begins it for this model if no gradient has arrived yet."""
        current = backward.running
        if current is None or not self.running or backward.has_failed():
            current = self.join()
            self.begin(current)
        return current

    @staticmethod
    def own_share(gradient: torch.Tensor) -> torch.Tensor:
        """Returns what this rank adds to the ranks' mean: zeros if its loss has no weight."""
        scaling = backward.scaling()
        if scaling is None or scaling.weightless is False or pass_crosses_ranks():
            return gradient
        return _zeroed(gradient, scaling.weightless)

    def arrive(self, index: int, gradient: torch.Tensor | None, is_mean: bool = False) -> torch.Tensor | None:
        """Notes a gradient on its way to `.grad`, and returns what is to be added there. It may be the ranks' mean."""
        current = backward.running
        if current is None or not self.running or backward.has_failed():
            current = self.ensure_begun()
        repeated = index in self.arrived
        self.arrived.add(index)
        if gradient is not None:
            self.used.add(index)
            if gradient.is_sparse and not self.engine.takes_sparse(self.engine.params[index]):
                raise ShardwrightError(
                    f"{display_path(self.engine.params[index].path)} got a sparse gradient, "
                    "but was prepared for dense ones.",
                    "Leave out sparse=True, or make it the weight of an nn.Embedding(sparse=True) under engine='ddp'.",
                    fsdp_only(self.engine.mesh),
                )
            if current.scaling is not None and not is_mean:
                gradient = self.own_share(gradient)
            if self.hooked is not None:
                gradient = self.hooked.withhold(self.engine.params[index], gradient)
        return self.engine.on_gradient(self.engine.params[index], gradient, repeated)

    def begin(self, current: BackwardPass) -> None:
        """Decides at a pass's first gradient whether it reduces, and brings earlier gradients back to its scale."""
        for window in self.all_windows:
            window.backward_began(current)
        engine, windows = self.engine, self.windows
        self.passes, self.running, self.arrived = self.passes + 1, True, set()
        if same_loss := same_loss_of(engine):
            scaling = current.scaling or LossScaling()
            same_loss.note_reached(scaling.scale, scaling.loss_weight)
        self.sync = not self.in_no_sync and (not windows or any(window.will_step for window in windows))
        communicates = self.sync or engine.capabilities.shards_gradients
        tracker.enter(BACKWARD, communicates)
        self.carried_over, self.partial = self.still_held(self.carried_over), self.still_held(self.partial)
        for member in current.members:
            if member.takes_turns:  # no rank may reduce before all have rescaled, or compare hooks while it is needed
                member.align()
                break
        engine.begin_backward(self.sync)
        self.rescale(engine.params, current.scaling.scale if current.scaling else 1.0)
        if self.hooks.has_peers and not current.roll_called:
            current.roll_called = True
            self.hooks.call_roll(communicates)
        self.hooked = None
        if self.hooks.are_in_use():
            self.begin_hooks(current.scaling or LossScaling())

    def align(self) -> None:
        self.engine.align()

    def begin_hooks(self, scaling: LossScaling) -> None:
        engine = self.engine
        is_scaled = backward.is_scaled() or any(_micro_batches(window) > 1 for window in self.windows)
        if shared := self.hooks.choose_shared(is_scaled):
            leaves_unreduced = engine.defers_reduction and (self.unreduced or not self.sync)
            leaves_unreduced = leaves_unreduced and not engine.stop_deferring()
            self.hooked = HookedPass(engine, shared, scaling, self.micro_batches_of, leaves_unreduced)

    def micro_batches_of(self, info: ParamInfo) -> int:
        """Returns the number of micro-batches over which the parameter's next step averages."""
        windows = self.windows
        if len(windows) > 1:
            windows = [window for window in windows if info in window.params_of(self.engine)] or windows
        return max(map(_micro_batches, windows), default=1)

    def still_held(self, indexes: set[int]) -> set[int]:
        """Returns the parameters whose `.grad` the script has not set to None by hand."""
        return {index for index in indexes if self.engine.params[index].tensor.grad is not None}

    def reduce(self) -> None:
        if self.running:
            self.filled.update(self.nodes)
            self.unreduced = not self.sync and self.engine.defers_reduction
            self.engine.end_backward(self.sync, self.arrived)

    def reduced(self) -> None:
        if self.running:
            self.engine.after_backward()
            if self.hooked is not None:
                self.hooked.run_gradient_hooks(self.arrived & self.used)
                if not self.sync:
                    self.hooked.run_post_hooks_inside_window(self.rescale)

    def ended(self, finished: BackwardPass) -> None:
        if not self.running:  # as after `autograd.grad`, which adds to no `.grad`
            return
        try:
            if finished.scaling and finished.scaling.loss_weight is not None:
                self.weighted |= self.arrived
            if finished.scaling and finished.scaling.scale != 1:
                self.rescale(self.without_window(), 1.0)
            for window in self.all_windows:
                window.backward_ended(finished)
        finally:
            self.running = False

    def left(self) -> None:
        hooked, self.hooked = self.hooked, None
        if hooked is not None and self.sync:
            hooked.run_post_hooks_before_step()

    def spoil(self, failed: BackwardPass) -> None:
        self.note_failure(failed)
        self.restore_after_hooks()

    def restore_after_hooks(self) -> None:
        hooked, self.hooked = self.hooked, None
        if hooked is not None:
            hooked.restore()

    def abandon(self, failed: BackwardPass) -> None:
        self.note_failure(failed)
        if sent := self.engine.count_sent(self.arrived):
            self.require_failure_on_all_ranks(sent)
        self.engine.abandon_backward(self.arrived)
        self.restore_after_hooks()

    def note_failure(self, failed: BackwardPass) -> None:
        if not self.running:
            self.arrived = set()
        self.running = False
        for window in self.windows:
            window.backward_failed(failed)
        if not self.engine.capabilities.one_process:  # where a partial gradient is what plain PyTorch has too
            self.partial |= self.arrived

    def require_failure_on_all_ranks(self, sent: int) -> None:
        hint = (
            f"A backward pass raised on rank {self.engine.mesh.job.rank} after it had begun to communicate. It can be "
            "skipped or tried again only if it raises on all ranks at the same point; otherwise use smaller "
            "micro-batches, and resume from a checkpoint."
        )
        control = self.engine.mesh.control
        low, high = control.barrier("the recovery from a failed backward pass", sent, hint=hint)
        if low != high:
            raise ShardwrightError("a backward pass raised at different points on different ranks.", hint)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.in_no_sync = self.in_no_sync, True
        try:
            yield
        finally:
            self.in_no_sync = before

    # The step

    def rescale(self, infos: Iterable[ParamInfo], grad_scale: float) -> None:
        """Gives the gradients this grad scale. Besides the mean over ranks, nothing else divides them."""
        if grad_scale == 1 and not self.grad_scales:
            return
        by_factor: dict[float, list[ParamInfo]] = {}
        for info in infos:
            if info in self.engine.handed_over:
                continue
            if (before := self.grad_scales.pop(info.index, 1.0)) != grad_scale:
                by_factor.setdefault(grad_scale / before, []).append(info)
            if grad_scale != 1:
                self.grad_scales[info.index] = grad_scale
        for factor, members in by_factor.items():
            if gradients := self.engine.gradients(members):
                multiply_each_(gradients, factor)

    def reduce_early(self) -> None:
        """Reduces what the engine has put off, since the script uses a gradient inside a window."""
        with ExitStack() as stack:
            for window in self.all_windows:
                stack.enter_context(window.reducing_early())
            self.engine.reduce_deferred()

    def finish(self, infos: list[ParamInfo]) -> None:
        """Makes these gradients the mean over ranks. It may be called again."""
        engine = self.engine
        if self.partial:
            self.partial = self.still_held(self.partial)
            if tainted := [display_path(info.path) for info in infos if info.index in self.partial]:
                raise ShardwrightError(
                    f"a backward pass raised after it had added to the gradients of {listing(tainted, 3)}.",
                    "Call model.zero_grad() before you skip the batch or try it again.",
                )
        if self.unreduced:
            self.unreduced = False
            engine.reduce_deferred()
        after_backward = any(info.index in self.filled for info in infos)
        if not (after_backward or engine.capabilities.one_process):
            self.require_hooks(info.index for info in infos)
        engine.reduce_assigned(infos, after_backward)

    def drop_unused(self, indexes: set[int], used: set[int]) -> None:
        """Takes back the zeros of those `indexes` that no rank `used`, so that the optimizer skips them."""
        if unused := (self.filled & indexes) - used - self.carried_over:
            self.require_hooks(unused)
            self.engine.clear_gradients([self.engine.params[index] for index in unused])
        self.carried_over |= used

    def stepped(self, indexes: set[int]) -> None:
        """Forgets what a real step has used up."""
        for index in self.grad_scales.keys() & (indexes - self.filled):  # assigned by hand, as the next will be
            del self.grad_scales[index]
        self.used -= indexes
        self.filled -= indexes
        self.weighted -= indexes

    def cleared(self, indexes: set[int], set_to_none: bool) -> None:
        """Forgets gradients that were zeroed or dropped."""
        for window in self.all_windows:
            window.forget_if_superseded()
        self.engine.forget_deferred(indexes)
        for index in self.grad_scales.keys() & indexes:
            del self.grad_scales[index]
        self.used -= indexes
        self.weighted -= indexes
        self.partial -= indexes
        if set_to_none:
            self.filled -= indexes
            self.carried_over -= indexes
            self.unreduced = self.unreduced and bool(self.filled)

    def zero_grad(self, set_to_none: bool) -> bool:
        """`model.zero_grad()`. Returns whether it has spared gradients that an accumulation window is waiting for."""
        backward.recover()
        infos = [*self.engine.params, *self.engine.borrowed]
        owners = list(dict.fromkeys(info.engine for info in infos))
        windows = dict.fromkeys(window for owner in owners for window in state_of(owner).windows)
        for window in windows:
            window.notice_idling()
        waiting = [window for window in windows if not (window.is_superseded() or window.allows_zero_grad())]
        for owner in owners:
            spared = {info for window in waiting for info in window.params_of(owner)}
            chosen = [info for info in infos if info.engine is owner and info not in spared]
            owner.clear_gradients(chosen, set_to_none)
            state_of(owner).cleared({info.index for info in chosen}, set_to_none)
        return bool(waiting)


def state_of(engine: Engine) -> GradientState:
    return cast(GradientState, engine.gradient_state)


def _micro_batches(window: Listener) -> int:
    if window.is_due:  # `Accelerator` has divided the loss
        return 1
    return window.micro_step + 1 if window.will_step else window.size


def _zeroed(gradient: torch.Tensor, where: bool | torch.Tensor) -> torch.Tensor:
    """Zeros in place of the gradient of a loss of weight 0. Multiplying by that weight would keep a NaN."""
    if gradient.is_sparse:
        indices, values = uncoalesced_entries(gradient)
        return torch.sparse_coo_tensor(indices, _zeroed(values, where), gradient.shape, check_invariants=False)
    if isinstance(where, torch.Tensor):
        return gradient.masked_fill(where.to(gradient.device), 0)
    return torch.zeros_like(gradient)
