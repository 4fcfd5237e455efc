"""torch's schedulers, step hooks and GradScaler go by the marks that a prepared optimizer sets."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwright._compat import optimizers


def test_a_marked_step_is_wrapped_neither_in_hooks_nor_by_a_scheduler():
    class Deferring(torch.optim.SGD):
        def step(self):
            return "deferred"

        optimizers.mark_as_wrapped(step)

    optimizer, calls = Deferring([torch.zeros(1)]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(None))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step() == "deferred" and not calls and "step" not in vars(optimizer)


def test_hooks_that_are_moved_outside_run_once_around_several_steps():
    optimizer, calls = torch.optim.SGD([torch.zeros(1)]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    handle = register_optimizer_step_post_hook(lambda *_: calls.append("after"))
    try:
        optimizers.with_hooks_outside(optimizer, lambda: calls.extend([optimizer.step(), optimizer.step()]))()
        optimizer.step()
    finally:
        handle.remove()
    assert calls == ["before", None, None, "after", "before", "after"]


def test_a_grad_scaler_shows_itself_and_leaves_the_gradients_scaled():
    param, seen = torch.ones(1, requires_grad=True), []
    optimizer, scaler = torch.optim.SGD([param], fused=True), torch.amp.GradScaler("cpu", init_scale=8.0)
    del vars(optimizer)["_step_supports_amp_scaling"]
    optimizers.take_over_unscaling(optimizer)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((optimizers.is_stepped_by_scaler(optimizer), param.grad.item()))
    )
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert seen == [(True, 8)] and not optimizers.is_stepped_by_scaler(optimizer)
