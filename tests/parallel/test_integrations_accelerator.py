"""Scripts for accelerate give the numbers of one process while ranks share batches."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import shardwright as sw
from harness import assert_close, on_ranks, refusal
from zoo import real
from zoo.trainers import texts, warnings_of

accelerate = pytest.importorskip("accelerate")
ROWS = 4  # of all ranks together


def start(job, samples, rows):
    model = job.build_alone(real.llama)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(texts(samples), rows)


def shifted(batch):
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)


def alone(job, samples):
    model, opt, loader = start(job, samples, ROWS)
    sched, losses, norms = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, len(loader)), [], []
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        opt.step(), sched.step(), opt.zero_grad()
    return model.state_dict(), losses, norms


def run_script_for_context_parallelism(job, **sizes):
    """It shifts labels by hand, and counts tokens and averages the loss over accelerate's mesh."""
    config = accelerate.ParallelismConfig(**sizes)
    accelerator = sw.Accelerator(parallelism_config=config, device=job.device_type, step_scheduler_with_optimizer=False)
    assert accelerator.parallelism_config is config
    assert (accelerator.num_processes, accelerator.process_index) == (job.size, job.rank)
    assert accelerator.tensor_parallel_rank == job.rank % config.tp_size
    assert accelerator.context_parallel_rank == job.rank // config.tp_size % config.cp_size
    assert accelerator.data_parallel_shard_rank == sw.world().data_rank
    model, opt, loader = accelerator.prepare(*start(job, 12, ROWS // config.data_parallel_size))
    sched = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, len(loader)))
    ranks, losses, norms = accelerator.torch_device_mesh["dp_cp"], [], []
    for batch in loader:
        batch["shift_labels"] = shifted(batch)
        buffers = list(batch.values())
        with accelerator.maybe_context_parallel(buffers, [1] * len(buffers), no_restore_buffers=set(buffers)):
            tokens = (batch["shift_labels"] != -100).sum()
            dist.all_reduce(tokens, group=ranks.get_group())
            loss = model(**batch, num_items_in_batch=tokens).loss * ranks.size()
            accelerator.backward(loss)
        loss = loss.detach()
        dist.all_reduce(loss, group=ranks.get_group())
        losses.append(loss.item() / ranks.size())
        norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
        opt.step(), sched.step(), opt.zero_grad()
    weights, *numbers = alone(job, 12)
    assert_close(job.weights(model), weights)
    assert [losses, norms] == [pytest.approx(each, rel=1e-4) for each in numbers]
    assert accelerator.gather_for_metrics(torch.tensor([sw.world().data_rank])).tolist() == [*range(job.data_size)]
    assert accelerator.gather(torch.tensor([job.rank])).tolist() == [*range(job.size)]


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_script_with_maybe_context_parallel_stays_right(job):
    with warnings_of(job, "num_items_in_batch", "inside the block"):
        run_script_for_context_parallelism(job, cp_size=2)
    with refusal("is for 4 ranks", "has 2"):
        sw.Accelerator(parallelism_config=accelerate.ParallelismConfig(cp_size=2, dp_shard_size=2), cpu=True)
    with refusal("context_parallel", "engine='fsdp'"):
        sw.Accelerator(context_parallel=2, engine="ddp", cpu=True)


def count_before_the_block(accelerator, batches):
    tokens = accelerator.reduce(sum((batch["shift_labels"] != -100).sum() for batch in batches))
    return tokens // accelerator.parallelism_config.non_data_parallel_size


def count_in_blocks_of_their_own(accelerator, batches):
    tokens = 0
    for batch in batches:
        with accelerator.maybe_context_parallel([batch["shift_labels"]], [1]):
            tokens += int(torch.cat([batch["shift_labels"]]).ne(-100).sum())
    return accelerator.reduce(torch.tensor(tokens)).item()


def run_script_that_accumulates_a_summed_loss(job, count, own_loss=False, reads=False, **sizes):
    """Under accelerate a rank sums its own tokens, and FSDP averages over all ranks, which the script undoes."""
    config = accelerate.ParallelismConfig(**sizes)
    accelerator = sw.Accelerator(parallelism_config=config, device=job.device_type, step_scheduler_with_optimizer=False)
    model, opt, loader = accelerator.prepare(*start(job, 12, ROWS // config.data_parallel_size // 2))
    sched = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, len(loader) // 2))
    batches, losses, norms = [{**batch, "shift_labels": shifted(batch)} for batch in loader], [], []
    for window in zip(batches[::2], batches[1::2], strict=True):
        tokens, total = count(accelerator, window), 0
        for batch in window:
            with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
                batch = {name: tensor.to(tensor.device) for name, tensor in batch.items()}
                if own_loss:
                    logits = model(batch["input_ids"]).logits
                    loss = cross_entropy(logits.transpose(1, 2), batch["shift_labels"], reduction="sum")
                    loss = loss / tokens / config.cp_size
                elif reads:
                    assert batch["input_ids"].max() > 0
                    loss = model(**batch, num_items_in_batch=tokens * config.cp_size).loss
                else:
                    loss = model(**batch, num_items_in_batch=tokens).loss
                accelerator.backward(loss * accelerator.num_processes)
            assert {type(tensor) for tensor in batch.values()} == {torch.Tensor}
            total += loss.detach()
        losses.append(accelerator.reduce(total).item())
        norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
        opt.step(), sched.step(), opt.zero_grad()
    weights, *numbers = alone(job, 12)
    assert [losses, norms] == [pytest.approx(each, rel=1e-4) for each in numbers]
    assert_close(job.weights(model), weights)


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_summed_loss_is_right_wherever_its_tokens_were_counted(job):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*maybe_context_parallel")
        run_script_that_accumulates_a_summed_loss(job, count_before_the_block, cp_size=2)
    with warnings_of(job, "num_items_in_batch", "inside the block"):
        run_script_that_accumulates_a_summed_loss(job, count_in_blocks_of_their_own, cp_size=2)
    run_script_that_accumulates_a_summed_loss(job, count_before_the_block, reads=True, cp_size=2)
    with warnings_of(job, "its own loss", "divide it by cp_size"):
        run_script_that_accumulates_a_summed_loss(job, count_before_the_block, own_loss=True, cp_size=2)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], fresh=True)
def test_so_it_does_beside_data_and_tensor_parallelism(job):
    run_script_that_accumulates_a_summed_loss(job, count_before_the_block, cp_size=2, dp_shard_size=2)
    run_script_for_context_parallelism(job, cp_size=2, dp_shard_size=2)
    run_script_for_context_parallelism(job, cp_size=2, tp_size=2)
    run_script_for_context_parallelism(job, tp_size=2, dp_shard_size=2)


def run_script_for_data_parallelism(job, split_batches, **options):
    """It knows nothing of shared batches, and stops after a step to go on under the other kind."""
    weights, *_ = alone(job, 12)
    other = {"tensor_parallel" if "context_parallel" in options else "context_parallel": 2}
    for sizes, first, last in [(options, 0, 1), (other, 1, 3)]:
        loaders = accelerate.DataLoaderConfiguration(split_batches=split_batches)
        accelerator = sw.Accelerator(**sizes, device=job.device_type, dataloader_config=loaders)
        model, opt, loader = start(job, 12, ROWS if split_batches else ROWS // accelerator.num_processes)
        sched = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, len(loader))
        model, opt, loader, sched = accelerator.prepare(model, opt, loader, sched)
        if first:
            accelerator.load_state(job.folder / str(split_batches))
        for _, batch in zip(range(first, last), accelerator.skip_first_batches(loader, first), strict=False):
            tokens = accelerator.reduce((shifted(batch) != -100).sum())
            accelerator.backward(model(**batch, num_items_in_batch=tokens).loss * accelerator.num_processes)
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            opt.step(), sched.step(), opt.zero_grad()
        accelerator.save_state(job.folder / str(split_batches))
    assert_close(job.weights(model), weights)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], fresh=True)
def test_a_script_for_data_parallelism_takes_our_options_and_resumes_on_another_mesh(job):
    run_script_for_data_parallelism(job, False, context_parallel=2)
    run_script_for_data_parallelism(job, True, tensor_parallel=2)


class Stream(IterableDataset):
    def __iter__(self):
        for number in range(11):
            torch.rand(1)
            yield number


@on_ranks(4, ["fsdp"], ["cpu"], fresh=True)
def test_each_sample_is_dealt_out_and_gathered_once(job):
    for size in (2, 4):
        accelerator = sw.Accelerator(context_parallel=size, cpu=True)
        groups, mine = job.size // size, job.rank // size
        assert (accelerator.num_processes, accelerator.process_index) == (groups, mine)
        assert (accelerator.is_main_process, accelerator.is_last_process) == (job.rank == 0, job.rank == 3)
        assert accelerator.gather(torch.tensor(mine)).tolist() == [*range(groups)]
        assert accelerator.reduce(torch.tensor(1)) == groups
        with accelerator.split_between_processes([0, 1, 2]) as share:
            assert accelerator.gather_for_metrics(share) == [0, 1, 2]
        if job.rank == 1:
            accelerator.set_trigger()
        assert accelerator.check_trigger()

        shuffled = DataLoader(range(11), 2, shuffle=True, generator=torch.Generator().manual_seed(job.rank))
        for loader in accelerator.prepare(DataLoader(range(11), 2), shuffled, DataLoader(Stream(), 2)):
            seen = [(accelerator.gather_for_metrics(b).tolist(), b.tolist(), torch.rand(1).item()) for b in loader]
            assert sorted(number for numbers, *_ in seen for number in numbers) == [*range(11)]
            assert sw.world().control.gather("the test", seen)[mine * size] == seen
        rest = [batch.tolist() for batch in accelerator.skip_first_batches(loader, 1)]
        assert rest == [batch for _, batch, _ in seen[1:]]


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_loss_that_is_averaged_by_hand_over_sp_size(job):
    from torch.distributed.nn.functional import all_gather

    accelerator = sw.Accelerator(parallelism_config=accelerate.ParallelismConfig(sp_size=2), cpu=True)
    model, opt, loader = accelerator.prepare(*start(job, 4, ROWS))
    with warnings_of(job, "moves num_processes=2 times a step"):
        accelerator.prepare(torch.optim.lr_scheduler.StepLR(opt, 1))
    teacher = accelerator.prepare_model(job.build_alone(real.llama), evaluation_mode=True)
    group, [batch] = accelerator.torch_device_mesh["sp"].get_group(), loader
    loss = model(**batch).loss
    assert loss.item() == pytest.approx(teacher(**batch).loss.item(), rel=1e-5) and sw.world().data_size == 1
    losses, counts = all_gather(loss, group), all_gather((batch["shift_labels"] != -100).sum(), group)
    accelerator.backward(sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts))
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    opt.step()
    assert_close(job.weights(model), alone(job, 4)[0])


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_from_pretrained_leaves_its_tp_plan_to_prepare(job):
    from transformers import AutoModelForCausalLM

    with sw.world("cpu").main_first():
        if job.rank == 0:
            job.build_alone(lambda: real.llama(vocab_size=52)).save_pretrained(job.folder)
    with refusal("already split", "without tp_plan", "tensor_parallel=2"):
        sw.Accelerator(cpu=True).prepare(AutoModelForCausalLM.from_pretrained(job.folder, tp_plan="auto"))
    accelerator = sw.Accelerator(parallelism_config=accelerate.ParallelismConfig(tp_size=2), cpu=True)
    split = {"tp_plan": "auto", "tp_size": 2, "device_mesh": accelerator.torch_device_mesh}
    model = accelerator.prepare(AutoModelForCausalLM.from_pretrained(job.folder, **split))
    whole, [batch] = AutoModelForCausalLM.from_pretrained(job.folder), DataLoader(texts(2), 2)
    torch.testing.assert_close(model(**batch).logits, whole(**batch).logits)
