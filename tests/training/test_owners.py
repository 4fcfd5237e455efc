"""Under FSDP, an optimizer that is not known to be elementwise steps whole tensors, each on one owner."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import adamw, batches_for, on_ranks, refusal, run_on_ranks, train_alone
from shardwright.nested import tensors_in
from shardwright.step import owners
from zoo import optimizers as zoo
from zoo import plain, real
from zoo.plain import Net, Wide


class Assorted(Net):
    """A scalar, a tied weight, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.gain, self.unused = nn.Parameter(torch.tensor(1.5)), nn.Linear(6, 6)
        self.blocks[1].up.weight = self.blocks[0].up.weight
        plain.frozen(self.blocks[0].down)

    def features(self, x):
        return self.encode(x) * self.gain


def normalized(model):
    return zoo.Normalized(model.parameters())


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def their_adafactor(model):
    kind = pytest.importorskip("transformers.optimization").Adafactor
    return kind(model.parameters(), lr=0.01, relative_step=False, beta1=0.5)


def muon(model):
    return torch.optim.Muon([weight for weight in model.parameters() if weight.dim() == 2], lr=0.01)


def eight_bit(model):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), 1e-3, eps=1e-3)


def state_bytes(opt):
    return sum(tensor.nbytes for tensor in tensors_in(list(opt.state.values()), objects=True))


OPTIONS = [{}, {"accumulate": 2, "max_grad_norm": 0.05}, {"offload": "optimizer"}, {"offload": "all"}]


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], optimizer=[normalized, adafactor], options=OPTIONS, one_rank=True)
def test_assorted_parameters_train_as_in_one_process(job, optimizer, options):
    _, opt = job.assert_trains_as_alone(Assorted, optimizer, **options)
    devices = {tensor.device.type for tensor in tensors_in(list(opt.state.values())) if tensor.dim()}
    assert devices == {"cpu" if "offload" in options else job.device_type}


TOLERANCES = {muon: 1e-3, eight_bit: 2e-4}  # they round to 16 and 8 bits, which magnifies the last bit of a gradient


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["cpu"], optimizer=[muon, adafactor, their_adafactor, eight_bit, real.galore, normalized])
def test_a_rank_keeps_half_of_the_state_and_it_resumes_from_and_on_another_engine(job, optimizer):
    alone = job.build_alone(Wide)
    alone_opt = optimizer(alone)
    job.run_alone(alone, alone_opt)
    for step, engine in enumerate(["fsdp", "ddp", "fsdp"]):
        model, opt = job.start(Wide, optimizer, engine=engine)
        if step:
            sw.load(job.folder / str(step - 1), model, opt)
        job.run(model, opt, [step])
        sw.save(job.folder / str(step), model, opt)
    job.assert_weights(model, alone, TOLERANCES.get(optimizer, 5e-5))
    shares = sw.gather([state_bytes(opt)])
    assert sum(shares) == state_bytes(alone_opt) and max(shares) < 0.62 * sum(shares)


def leg(job, step, **options):
    model, opt = job.start(Assorted, normalized, **options)
    alone = job.build_alone(Assorted)
    alone_opt = normalized(alone)
    if step:
        sw.load(job.folder / "saved", model, opt)
        sw.load(job.folder / "saved", alone, alone_opt)
    job.run(model, opt, [step, step + 1])
    job.assert_weights(model, job.run_alone(alone, alone_opt, [step, step + 1]))
    if not step:
        sw.save(job.folder / "saved", model, opt)
        expected = {key: state["columns"] for key, state in alone_opt.state_dict()["state"].items()}
        sw.load(job.folder / "saved", alone, alone_opt)
        torch.testing.assert_close({k: s["columns"] for k, s in alone_opt.state_dict()["state"].items()}, expected)


@pytest.mark.slow
def test_hybrid_shards_resume_on_another_rank_count(tmp_path):
    run_on_ranks(leg, 4, "fsdp", "cpu", tmp_path, step=0, shard_size=2)
    run_on_ranks(leg, 3, "fsdp", "cpu", tmp_path, step=2)


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(256, 256, bias=False) for _ in range(32)))  # 8 MiB

    def batch(self, generator):
        return {"input": torch.randn(1, 256, generator=generator)}


class Subclass(torch.optim.AdamW):
    """It leaves the stepping alone."""

    def __init__(self, model):
        super().__init__(model.parameters())


def overwrites_gradients(model):
    opt = zoo.Averaging(model.parameters())
    opt.train()
    return opt


def switched(model):
    return zoo.Switched(model.parameters())


@pytest.mark.sampled(2)
@on_ranks(2, ["fsdp"], optimizer=[Subclass, adafactor, zoo.Orthogonal, switched, overwrites_gradients])
def test_the_traffic_and_the_memory_of_a_step(job, optimizer):
    model = job.build(Deep)
    opt, size = optimizer(model), sum(param.nbytes for param in model.parameters())
    planned = sw.explain(model, opt, **job.options).to_dict()["memory"]["step"]
    model, opt = job.prepare(model, opt)
    for step in range(3):
        opt.zero_grad()
        model(**job.batch(model, step)).sum().backward()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        with job.counting() as counts:
            opt.step()
    exchanges, buckets = {Subclass: 0, overwrites_gradients: 4}.get(optimizer, 3), 4
    assert (counts["collectives"], counts["collective_bytes"]) == (exchanges * buckets, exchanges * size // 2)
    assert torch.accelerator.memory_allocated() == before
    assert planned == {Subclass: 0, adafactor: size // 2, zoo.Orthogonal: size // 2}.get(optimizer, size + size // 4)
    if exchanges:
        assert 0.7 * planned < torch.accelerator.max_memory_allocated() - before <= planned + size // 16


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["cpu"], optimizer=[adafactor, normalized])
def test_a_busy_loop_in_small_buckets(job, optimizer):
    """A closure, hooks that edit the model, a scheduler, edits between steps, a late group and a tensor of no model."""

    def train(prepare, model, batches_of):
        scale, calls = nn.Parameter(torch.ones(2)), []
        opt = optimizer(nn.ParameterList([*model.blocks.parameters(), scale]))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        opt.register_step_pre_hook(lambda *_: calls.append(len(opt.param_groups[0]["params"])))
        opt.register_step_post_hook(lambda *_: model.blocks[0].up.weight.detach().clamp_(-0.3, 0.3))
        prepare(model, opt, scheduler)
        for step in range(3):

            def closure(step=step):
                model.zero_grad()
                opt.zero_grad()
                loss = torch.stack([model(**batch) for batch in batches_of(step)]).mean() * scale.mean()
                loss.backward()
                return loss

            assert opt.step(closure) > 0
            if step == 0:
                scheduler.step()
                opt.add_param_group({"params": model.stem.parameters()})
            with torch.no_grad():
                model.blocks[1].down.weight.mul_(0.5)
        assert calls == [13] * 3
        return scale.detach()

    model, alone = job.build(Net), job.build_alone(Net)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwright.planning.owners._SMALLEST_BUCKET", 300)
        scale = train(job.prepare, model, lambda step: [job.batch(model, step)])
    torch.testing.assert_close(scale, train(lambda *_: None, alone, lambda step: batches_for(alone, step, 2)[0]))
    job.assert_weights(model, alone)


def by_place(model):
    return zoo.ByPlace(model.parameters())


def hasty(model):
    return zoo.Hasty([{"params": [param]} for param in model.parameters()])


def warms_up(model):
    return zoo.WarmsUp(model.parameters())


def clips_globally(model):
    return zoo.ClipsGlobally(model.parameters(), lr=1e-4)


@pytest.mark.sampled(3)
@on_ranks(
    2,
    ["fsdp"],
    ["cpu"],
    optimizer=[zoo.Orthogonal, zoo.CountsInFirst, by_place, zoo.ByIdentity, hasty, warms_up, clips_globally],
)
def test_hand_written_habits(job, optimizer):
    def loss(model, batch):
        return model(**batch) * (1000 if optimizer is clips_globally else 1)

    model, opt = job.start(Net, optimizer)
    for step in range(6):
        loss(model, job.batch(model, step)).backward()
        opt.step()
        if optimizer is not hasty:
            opt.zero_grad()
    job.assert_weights(model, train_alone(Net, job.size, optimizer, steps=6, loss=loss))


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_fp16_skips_an_overflow_and_the_average_follows(job):
    runs = []
    for engine in ("fsdp", "ddp"):
        model, opt = job.start(Net, normalized, precision="fp16", engine=engine)
        ema = sw.EMA(model, 0.5)
        for step in range(4):
            sw.backward(model(**job.batch(model, step)) * (1e30 if step == 1 else 0.1))
            opt.step()
            opt.zero_grad()
            ema.update()
        assert opt.steps == opt.param_groups[0]["calls"] == 3
        with ema.applied():
            runs.append(sw.world().control.broadcast(sw.state_dict(model)))
    torch.testing.assert_close(*runs, atol=1e-3, rtol=0)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], offload=[None, "optimizer"])
def test_state_from_before_prepare_and_state_dicts(job, offload):
    alone = job.build_alone(Assorted)
    alone_opt = normalized(alone)
    job.run_alone(alone, alone_opt, [0])
    alone_opt.zero_grad()
    whole, weights = copy.deepcopy((alone_opt.state_dict(), alone.state_dict()))
    model, opt = job.prepare(*copy.deepcopy((alone, alone_opt)), offload=offload)
    part = copy.deepcopy(opt.state_dict())
    job.run_alone(alone, alone_opt, [1, 2])
    for saved in (None, part, whole):
        if saved:
            model = job.prepare(job.build(Assorted), offload=offload)
            opt = job.prepare(normalized(model))
            model.load_state_dict(weights)
            opt.load_state_dict(saved)
        job.run(model, opt, [1, 2])
        job.assert_weights(model, alone)
    with refusal("is the part of rank 0", "sw.save()"):
        opt.load_state_dict({**part, "shardwright_layout": "rank 0 of 2 under fsdp, with owners 0"})


class Momentum(zoo.PerTensor):
    def direction(self, param, group, place):
        return self.state[param].setdefault("momentum", torch.zeros_like(param)).mul_(0.5).add_(param.grad)


def momentum(model):
    return Momentum(model.parameters())


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], offload=[None, "optimizer"])
def test_state_that_was_made_on_shards_goes_to_the_owners(job, offload):
    """Earlier versions stepped every optimizer on shards, and their checkpoints and state dicts hold such state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners.Owners, "refresh", lambda *_: None)
        model, opt = job.start(Assorted, momentum, offload=offload)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    part = opt.state_dict()
    for from_state_dict in (False, True):
        model, opt = job.start(Assorted, momentum, offload=offload)
        sw.load(job.folder, model, *([] if from_state_dict else [opt]))
        if from_state_dict:
            opt.load_state_dict(part)
        job.run(model, opt, [1, 2])
        job.assert_weights(model, train_alone(Assorted, job.size, momentum))


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_two_optimizers_take_turns_on_the_same_weights(job):
    def start():
        model, first = job.start(Net, adamw)
        return model, first, job.prepare(normalized(model))

    model, *optimizers = start()
    alone = job.build_alone(Net)
    theirs = adamw(alone), normalized(alone)
    for step in range(4):
        if step == 2:
            sw.save(job.folder, model, *optimizers)
            model, *optimizers = start()
            sw.load(job.folder, model, *optimizers)
        job.run(model, optimizers[step % 2], [step])
        job.run_alone(alone, theirs[step % 2], [step])
    job.assert_weights(model, alone)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_bitsandbytes_settings_for_one_parameter_are_kept(job):
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()
    model = job.build(Wide)
    try:
        manager.register_module_override(model.stem, "weight", {"optim_bits": 32})
        manager.override_config(model.blocks[0].up.weight, "optim_bits", 32)
        model, opt = job.prepare(model, eight_bit(model))
        job.run(model, opt, [0])
    finally:
        manager.initialize()
    mine = [name for name, param in model.named_parameters() if "absmax1" in opt.state.get(param, ())]
    assert sorted(sw.gather(mine)) == ["blocks.0.down.weight", "blocks.1.down.weight", "blocks.1.up.weight"]


def averaging(model):
    return zoo.Averaging(model.parameters())


def assert_schedule_free(job, optimizer, **options):
    alone = job.build_alone(Assorted)
    alone_opt = optimizer(alone)
    for steps in ([0, 1, 2], [3, 4]):
        model, opt = job.start(Assorted, optimizer, **options)
        if steps[0]:
            sw.load(job.folder / "saved", model, opt)
        for each in (opt, alone_opt):
            each.train()
        job.run(model, opt, steps)
        job.run_alone(alone, alone_opt, steps)
        for each in (opt, alone_opt):
            each.eval()
        job.assert_weights(model, alone)
        sw.save(job.folder / "saved", model, opt)
    return model, opt, alone, alone_opt


@on_ranks(2, ["ddp", "fsdp", "zero2", "zero3", "fairscale2"])
def test_a_schedule_free_optimizer_evaluates_and_resumes_in_that_mode(job):
    assert_schedule_free(job, averaging)


@pytest.mark.slow
@on_ranks(2, ["fsdp", "zero2"])
def test_so_it_does_with_offload(job):
    assert_schedule_free(job, averaging, offload="optimizer")


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_other_methods_get_whole_tensors_if_they_look_at_them(job):
    model, opt, alone, alone_opt = assert_schedule_free(job, averaging)
    if job.rank == 0:
        assert opt.rate() == 0.05
    assert list(map(id, opt.parameters())) == list(map(id, model.parameters()))
    opt.train()
    with opt.evaluating():
        job.assert_weights(model, alone)
    alone_opt.train()
    job.assert_weights(model, alone)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp", "zero2", "fairscale2"], ["cpu"])
def test_one_that_comes_to_need_other_tensors_is_refused(job):
    model = job.build(Net)
    for kind in (zoo.CoupledLater, zoo.FindsItsRate):
        with refusal(kind.__name__, "These can: engine='ddp'"):
            job.prepare(model, kind(model.parameters()))
    if job.engine != "fsdp":
        for kind in (zoo.ClipsGlobally, zoo.ByPlace):
            with refusal("must see all weights"):
                job.prepare(model, kind(model.parameters()))
    job.assert_untouched(model, Net)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_what_owners_cannot_follow_in_a_call_is_refused(job):
    model, opt = job.start(Net, lambda model: zoo.Ascends(model.parameters()))
    model(**job.batch(model)).backward()
    with refusal("Ascends.ascend() must see all weights", "engine='ddp'"):
        opt.ascend(0.05)
    opt.zero_grad()
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size, switched))

    class Reaches(zoo.Switched):
        def step(self):
            if self.param_groups[0]["params"][0].shape == (6, 6) and self.param_groups[0]["calls"] == self.at:
                self.edit(model.stem.weight)
            super().step()

    edits = [
        (0, lambda weight: weight.data.to_local().mul_(2)),
        (2, lambda weight: weight.data.mul_(2)),
        (2, lambda weight: weight.detach().mul_(2)),
        (2, lambda weight: nn.utils.clip_grad_norm_([weight], 1e-4)),
    ]
    for at, edit in edits:
        opt = Reaches(model.parameters())
        opt.at, opt.edit = at, edit
        with refusal("edited model.stem.weight through the model", "step hook"):
            job.run(model, job.prepare(opt))
        opt.zero_grad()


class KeepsHistory(zoo.PerTensor):
    """Has no counter that a trial could set forward."""

    def __init__(self, params):
        super().__init__(params)
        self.history = []

    def step(self):
        self.history.append(None)
        super().step()

    def direction(self, param, group, place):
        return zoo.unit(param.grad) if len(self.history) > 24 else param.grad


@on_ranks(2, ["zero2"], ["cpu"])
def test_flat_shards_refuse_one_that_turns_to_whole_tensors(job):
    for kind in (zoo.WarmsUp, zoo.WarmsUpSlowly):
        with refusal("after a warm-up", "engine='fsdp'"):
            job.start(Net, lambda model, kind=kind: kind(model.parameters()))
    model, opt = job.assert_trains_as_alone(Net, switched)
    opt.param_groups[0]["normalize"] = True
    with refusal("with its present settings", "flat shards"):
        job.run(model, opt, [3])
    model, opt = job.start(Net, lambda model: zoo.Switched(model.stem.parameters()))
    with refusal("flat shards"):
        opt.add_param_group({"params": model.head.parameters(), "normalize": True})
    assert len(opt.param_groups) == 1
    next(iter(job.prepare(torch.utils.data.DataLoader(range(4)))))  # from now on, the process notes every step
    model, opt = job.start(Net, lambda model: KeepsHistory(model.parameters()))
    with refusal("with its present settings", "flat shards"):
        job.run(model, opt, range(20))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_count_of_calls_outside_the_optimizer_sees_one_a_step(job):
    calls = []

    class Counted(zoo.Orthogonal):
        def step(self):
            calls.append(None)
            super().step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwright.planning.owners._SMALLEST_BUCKET", 300)
        model, opt = job.start(Net, Counted)
    calls.clear()
    job.run(model, opt)
    assert len(calls) == 3
    job.assert_weights(model, train_alone(Net, job.size, zoo.Orthogonal))


@on_ranks(2, ["fairscale2", "zero2", "zero3"], ["cpu"], offload=[None, "optimizer"])
def test_other_engines_shards_are_known_as_their_parameters_too(job, offload):
    if offload and job.engine == "fairscale2":
        pytest.skip("it has no offload")
    job.assert_trains_as_alone(Net, zoo.ElementsByIdentity, offload=offload)


@pytest.mark.slow
@on_ranks(2, ["fairscale2"], ["cpu"])
def test_bitsandbytes_settings_that_go_by_place_follow_their_parameter(job):
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()
    model = job.build(Wide)
    try:
        manager.override_config(model.blocks[0].up.weight, "optim_bits", 32)
        manager.register_parameters(model.parameters())
        manager.register_module_override(model.stem, "weight", {"optim_bits": 32})
        model, opt = job.prepare(model, eight_bit(model))
        job.run(model, opt, [0])
    finally:
        manager.initialize()
    mine = [name for name, param in model.named_parameters() if "absmax1" in opt.state.get(param, ())]
    assert sorted(sw.gather(mine)) == ["blocks.0.down.weight", "blocks.1.down.weight", "blocks.1.up.weight"]


@on_ranks(2, ["fairscale2"], ["cpu"])
def test_a_faint_dependence_on_other_tensors_is_found(job):
    with refusal("FaintlyCoupled", "depends on the others"):
        job.start(Net, lambda model: zoo.FaintlyCoupled(model.parameters()))


@on_ranks(2, ["ddp", "fsdp", "fairscale1"], ["cpu"])
def test_one_that_shares_out_its_tensors_runs_under_ddp_alone(job):
    if job.engine == "ddp":
        job.assert_trains_as_alone(Net, zoo.SharesOut)
    else:
        with refusal("SharesOut", "engine='ddp'"):
            job.start(Net, zoo.SharesOut)


@on_ranks(2, ["fsdp", "fairscale2"], ["cpu"])
def test_adafactors_schedule_gives_every_rank_the_owners_rate(job):
    optimization = pytest.importorskip("transformers.optimization")

    def rates(model, prepare, backward):
        opt = optimization.Adafactor(model.parameters(), lr=None, warmup_init=True)
        model, opt, schedule = prepare(model, opt, optimization.AdafactorSchedule(opt))
        for step in range(2):
            backward(model, step)
            opt.step()
            schedule.step()
            opt.zero_grad()
            yield float(schedule.get_last_lr()[0])

    def on_all_batches(model, step):
        sum(model(**batch) / job.size for batch in batches_for(model, step, job.size, 1)[0]).backward()

    expected = list(rates(job.build_alone(Net), lambda *objects: objects, on_all_batches))
    ours = rates(job.build(Net), job.prepare, lambda model, step: model(**job.batch(model, step)).backward())
    assert list(ours) == pytest.approx(expected, rel=1e-4) and expected[0] > 0
