"""Scripts that sample or export on the main rank alone, while the others begin the next epoch."""

import pickle

import torch

import shardwright as sw
from harness import SHARDED_WEIGHTS, on_ranks, refusal, sgd
from zoo.plain import Net


def start(job, **loading):
    accelerator, model = sw.Accelerator(**job.options), job.build(Net)
    loader = torch.utils.data.DataLoader(torch.arange(8), 2, **loading)
    return accelerator, *accelerator.prepare(model, sgd(model), loader)


def sample(job, model):
    with torch.no_grad():
        model(**job.batch(model))


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], fresh=True)
def test_with_sharded_weights_a_forward_pass_is_refused_on_all_ranks(job):
    accelerator, model, _, loader = start(job, shuffle=True)
    for each in (loader, accelerator.skip_first_batches(loader, 1)):
        if accelerator.is_main_process:
            with refusal("rank 1 is at the start of an epoch"):
                sample(job, model)
        else:
            with refusal("rank 0 is at a forward pass", "is_main_process", "DDP or ZeRO 1 or 2"):
                next(iter(each))
    assert len(list(loader)) == 2


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_so_is_a_copy_of_the_weights_as_an_ema_makes_before_it_swaps(job):
    accelerator, model, _, loader = start(job, shuffle=True)
    with refusal("rank 0 is at a read of model.stem.weight", "rank 1 is at the start of an epoch"):
        model.stem.weight.detach().cpu().clone() if accelerator.is_main_process else next(iter(loader))


@on_ranks(2, ["ddp", "zero1", "zero2"], ["cpu"], fresh=True)
def test_the_engines_that_the_refusal_names_allow_it(job):
    accelerator, model, opt, loader = start(job, shuffle=True)
    for epoch in range(2):
        for _ in accelerator.skip_first_batches(loader, 1):
            job.run(model, opt, [epoch], backward=accelerator.backward)
        if accelerator.is_main_process:
            sample(job, accelerator.unwrap_model(model))
    alone = job.build_alone(Net)
    job.assert_weights(model, job.run_alone(alone, sgd(alone), [0, 1]))


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_one_rank_may_still_read_an_unshuffled_loader_and_pickle_a_shuffled_one(job):
    accelerator, _, _, loader = start(job)
    shuffled = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(8), 2, shuffle=True))
    if accelerator.is_main_process:
        assert torch.cat(list(loader)).tolist() == [0, 1, 4, 5]
        assert pickle.loads(pickle.dumps(shuffled)).rng_types == ["generator"]
    accelerator.wait_for_everyone()
