"""A stock `Accelerator` keeps what `save_state` stores where we look for it."""

import pytest
import torch

from harness import on_ranks
from shardwright._compat import accelerate_checkpoints
from shardwright._compat.accelerate_checkpoints import good_steps_in, registry_of

accelerate = pytest.importorskip("accelerate")


@on_ranks(1, ["single"], ["cpu"], fresh=True)  # an accelerator starts state that the whole process shares
def test_the_registry_has_what_was_prepared_and_registered(job):
    accelerate_checkpoints.check()
    accelerator, model, custom = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1), torch.nn.Identity()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    schedule, loader = torch.optim.lr_scheduler.StepLR(opt, 1), torch.utils.data.DataLoader(range(2))
    prepared = accelerator.prepare(model, opt, schedule, loader)
    accelerator.register_for_checkpointing(custom)
    accelerator.register_save_state_pre_hook(print)
    accelerator.register_load_state_pre_hook(repr)
    accelerator.register_load_state_pre_hook(str).remove()
    found = registry_of(accelerator)
    assert [found.models, found.optimizers, found.schedulers, found.loaders] == [[thing] for thing in prepared]
    assert (found.custom_objects, found.save_hooks, found.load_hooks) == ([custom], [print], [repr])


def test_a_scalers_state_counts_its_steps_without_overflow():
    scaler, param = torch.amp.GradScaler("cpu"), torch.nn.Parameter(torch.ones(1))
    opt = torch.optim.SGD([param], 0.1)
    for _ in range(2):
        scaler.scale(param.sum()).backward()
        scaler.step(opt)
        scaler.update()
    assert good_steps_in(scaler.state_dict()) == 2
