"""Canaries for `_compat/accelerate_state.py`, on accelerate's own `Accelerator`."""

import accelerate
import pytest
import torch
from accelerate import DistributedType
from accelerate.state import GradientState, PartialState

from shardwright._compat import accelerate_state


@pytest.fixture(autouse=True)
def no_earlier_accelerator():
    with accelerate_state.states_set_aside():
        yield
    GradientState._reset_state()


def test_an_accelerator_takes_the_ranks_that_we_wrote_and_we_write_all_that_it_would():
    stock = set(vars(PartialState(cpu=True)))
    accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    assert accelerate_state.mixed_precision() == "bf16"
    PartialState._reset_state()
    accelerate_state.restart(
        backend="gloo",
        device=torch.device("cpu"),
        distributed_type=DistributedType.MULTI_CPU,
        local_process_index=1,
        num_processes=4,
        process_index=3,
    )
    assert set(vars(PartialState())) == stock and accelerate_state.mixed_precision() is None
    accelerator = accelerate.Accelerator()
    assert list(accelerator.prepare(torch.utils.data.DataLoader(range(8), collate_fn=sum))) == [3, 7]
    assert (accelerator.local_process_index, accelerator.mixed_precision) == (1, "no")
    accelerate_state.set_mixed_precision("fp16")
    accelerate_state.set_shared("distributed_type", DistributedType.FSDP)
    assert accelerator.mixed_precision == "fp16"
    assert accelerator.distributed_type is PartialState().distributed_type is DistributedType.FSDP


def test_it_lists_what_it_has_prepared_and_heeds_our_marks():
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    opt = torch.optim.SGD(model.parameters(), 1.0)
    plain = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    model, opt, scheduler = accelerator.prepare(model, opt, plain)
    assert (accelerate_state.models_of(accelerator), accelerate_state.optimizers_of(accelerator)) == ([model], [opt])

    opt.step()
    for skipped, rate in ((True, 1.0), (False, 0.5)):
        accelerate_state.set_step_was_skipped(opt, skipped)
        scheduler.step()
        assert (accelerator.optimizer_step_was_skipped, scheduler.get_last_lr()) == (skipped, [rate])

    loader = torch.utils.data.DataLoader(range(2))
    accelerate_state.mark_prepared(loader)
    assert accelerator.prepare_data_loader(loader) is loader


def test_the_check_leaves_a_running_accelerator_as_it_was():
    accelerator = accelerate.Accelerator(cpu=True)
    before = dict(vars(accelerator.state)), dict(vars(PartialState()))
    accelerate_state.check()
    assert (vars(accelerator.state), vars(PartialState())) == before
