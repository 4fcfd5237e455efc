"""ZeRO 3: each rank keeps a flat shard of every parameter, and DeepSpeed gathers them module by module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shardwright._compat.autograd import in_backward
from shardwright._compat.deepspeed import starting
from shardwright._compat.module_calls import CALL
from shardwright._compat.modules import parameter_table
from shardwright._compat.patching import environment
from shardwright._compat.zero3 import Converter, Gatherer, shard_of
from shardwright._compat.zero3_backward import begin_backward_of, is_leaf, keep_through_recomputation
from shardwright.engines.base import ParamInfo
from shardwright.engines.collective_order import CollectiveOrder, pass_kind
from shardwright.engines.deepspeed.common import Zero, config_for
from shardwright.engines.deepspeed.gathered import GatheredCopies
from shardwright.engines.deepspeed.methods import MethodCall
from shardwright.engines.deepspeed.released import copy_returned_weights
from shardwright.engines.methods import lost_edit
from shardwright.engines.side_entries import SideEntries
from shardwright.loading.place import Staged, set_data
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan


class Zero3(Zero):
    """Parameters are empty between uses, so all ranks must run the same modules in the same order."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        config, device = config_for(self, self.params), self.mesh.device
        with starting(device):
            converter = Converter(config)
            for info in self.params:
                self.drop_values(info)
                converter.convert(info.tensor, staged.pop(info))
            self.gatherer = Gatherer(self.module, [info.tensor for info in self.trained], config, device)
        self.apply_timeout(self.gatherer.group)
        self.copies = GatheredCopies(self, self.gatherer, self.order_gathers)
        converter.watch_releases(self.copies.before_release, self.copies.after_release)
        for info in self.params:
            if info.aliased or not info.shape:  # no hook sees a parameter that is read through a list
                self.gatherer.make_persistent(info.tensor)
        for info in self.trained:
            self.set_optim_shard(info, info.spec, self.local_shard(info))
        self.watch_gradients(as_they_come=True)
        self.publish_shards()
        keep_through_recomputation(self.gatherer)
        self.module.register_forward_hook(copy_returned_weights, prepend=True)
        weighted = [module for module in self.module.modules() if any(True for _ in module.parameters())]
        for module in weighted:
            if is_leaf(module) and any(param.requires_grad for param in module.parameters()):
                module.register_forward_pre_hook(_with_input_gradient)
        self.side_entries = SideEntries(self, weighted, partial(begin_backward_of, self.gatherer))
        self.forward_order = CollectiveOrder(self.mesh.control)
        if self.mesh.shard.size > 1:
            for number, (path, module) in enumerate(model.survey.modules.items()):
                if parameter_table(module) and path:
                    module.register_forward_pre_hook(partial(self.check_order, number, path), prepend=True)

    def drop_values(self, info: ParamInfo) -> None:
        """Leaves the parameter its full shape and no memory."""
        set_data(info.tensor, torch.empty((), dtype=info.dtype, device=self.mesh.device).expand(info.shape))
        info.tensor.grad = None
        if info.trains:  # now, since autograd notes the shape that the gradient must have
            self.gradient_state.attach(info, info.tensor)

    # The forward pass

    @torch.compiler.disable
    def check_order(self, number: int, path: str, *_: Any) -> None:
        """Stops ranks that are about to gather different modules."""
        if not in_backward():
            self.forward_order.visit(number, lambda: f"the forward of {display_path(path)}")

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in (CALL, "generate"):
            output = self.run_forward(name, partial(method, *args, **kwargs))
        else:
            output = self.run_forward(name, partial(self.gatherer.call_as_forward, method, args, kwargs))
        if name != "generate":
            self.check_end_of_forward()
        return output

    def call_method(
        self, name: str, method: Callable[..., Any], args: Any, kwargs: Any, before_gathering: Callable[[], None]
    ) -> Any:
        if in_backward():  # a recomputation, for which the backward pass gathers
            return self.run_forward(name, partial(method, *args, **kwargs))
        call = MethodCall(self, args, kwargs, before_gathering)
        self.copies.before_use = call.note_use
        try:
            output = self.run_forward(name, partial(call.run, method))
        finally:
            self.copies.before_use = None
        if call.has_used_model:
            self.check_end_of_forward()
        return output

    def begin_gathering(self) -> None:
        if self.copies.before_use is not None:
            self.copies.before_use()

    def run_forward(self, name: str, forward: Callable[[], Any]) -> Any:
        """Runs it between DeepSpeed's own preparation for a forward pass and its cleaning up."""
        if torch.is_inference_mode_enabled():  # DeepSpeed keeps some gathered parameters, which must serve training too
            with torch.inference_mode(False), torch.no_grad():
                return self.run_forward(name, forward)
        self.forward_order.restart(pass_kind(name, self.module))
        self.copies.begin_call()
        token = self.gatherer.begin_forward()
        try:
            with environment(LOCAL_RANK=str(self.mesh.device.index or 0)):  # DeepSpeed takes it for the device's index
                output = forward()
        finally:
            self.gatherer.end_forward(token)
            edited = self.copies.end_call()
        if edited:
            self.abandon_forward()  # which drops the edited copies
            reason = f"{self.capabilities.spelled} gives a running model a copy"
            raise lost_edit("forward" if name == CALL else name, edited[0], reason)
        return output

    @torch.compiler.disable
    def check_end_of_forward(self) -> None:
        if self.mesh.shard.size > 1 and torch.is_grad_enabled():
            self.forward_order.visit(-1, lambda: "the end of the forward pass")

    def abandon_forward(self) -> None:
        self.gatherer.recover(self.contents.modules.values())
        self.release_parameters()
        self.publish_shards()

    # The backward pass

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self.gatherer.begin_backward(accumulating=(info.tensor for info in self.reduced))

    def reduce(self, arrived: set[int]) -> None:
        self.gatherer.end_backward()
        for index in arrived:
            info = self.params[index]
            self.reduced.add(info)
            if (optim_shard := info.optim_shard) is not None:
                gradient = self.gatherer.gradient_shard(info.tensor)[: optim_shard.numel()]
                optim_shard.grad_dtype = None  # with parameters of several dtypes, gradients are summed in fp32
                optim_shard.grad = gradient.view(optim_shard.shape)

    def count_sent(self, arrived: set[int]) -> int:
        return 1 + len(arrived)  # it gathers before any gradient comes

    def abandon_backward(self, arrived: set[int]) -> None:
        super().abandon_backward(arrived)
        self.abandon_forward()

    # Writing to shards

    def local_shard(self, info: ParamInfo) -> torch.Tensor:
        self.copies.settle(info)
        return shard_of(info.tensor)[: info.spec.numel()]

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.release_parameters()
        yield
        self.publish_shards()

    editing = stepping

    def release_parameters(self) -> None:
        """Drops every gathered value, which a write to the shards would make stale."""
        self.gatherer.release_all()
        self.wait_for_uploads()

    def publish_shards(self) -> None:
        """Makes the next forward pass compute with what the shards hold now."""
        self.gatherer.gather_persistent()
        self.order_gathers()

    def order_gathers(self) -> None:
        """Makes the stream that gathers wait for the one on which the shards were just written."""
        if self.mesh.device.type != "cpu":
            self.gatherer.gather_stream.wait_stream(torch.accelerator.current_stream(self.mesh.device))


@torch.compiler.disable
def _with_input_gradient(_module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """DeepSpeed reduces a leaf's gradients once its inputs have theirs. If none needs one, it would do so at once."""
    inputs = [value for value in args if isinstance(value, torch.Tensor) and value.is_floating_point()]
    if not (inputs and torch.is_grad_enabled()) or any(value.requires_grad for value in inputs):
        return None
    return tuple(value.detach().requires_grad_() if value is inputs[0] else value for value in args)
