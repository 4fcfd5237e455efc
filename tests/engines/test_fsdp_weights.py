"""Under FSDP, what a script does with a weight or its gradient ends as it does in one process."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune as torch_prune

import shardwright as sw
from harness import on_ranks, refusal
from harness.stalled import until_rank_0_has_raised

DATA = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(1))
MASK = torch.rand(5, 8, generator=torch.Generator().manual_seed(2)) > 0.5
DEVICES = ["cpu", "sim"]


class Net(nn.Module):
    """It has uneven shards, a weight with fewer rows than ranks, a scalar, and weights in blocks and outside them."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(8, 5)
        self.gain, self.shift = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor([0.3]))

    def forward(self, x, features=False):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x * self.gain + self.shift if features else self.head(x * self.gain + self.shift)


def plain_loss(model, x):
    return (model(x) - 1).square().mean()


def nothing(model):
    return None


def build(make=Net, seed=0):
    torch.manual_seed(seed)
    model = make()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def assert_same(job, program, make=Net, tolerance=1e-5, **options):
    """`program(model, opt, batches)` is given whole batches in one process, and this rank's when prepared."""
    alone, opt = build(make)
    torch.manual_seed(7)
    program(alone, opt, DATA)
    model, opt = job.prepare(*build(make), **options)
    torch.manual_seed(7)
    program(model, opt, [batch.chunk(job.size)[job.rank].to(job.device) for batch in DATA])
    job.assert_weights(model, alone, tolerance)


def loop(loss=plain_loss, after_forward=nothing, after_backward=nothing, after_step=nothing):
    def program(model, opt, batches):
        for x in batches:
            value = loss(model, x)
            with torch.no_grad():
                after_forward(model)
            value.backward()
            with torch.no_grad():
                after_backward(model)
            opt.step()
            opt.zero_grad()
            with torch.no_grad():
                after_step(model)

    return program


def each(job, cases, check):
    for name, case in cases.items():
        try:
            check(case)
        except Exception as error:
            raise AssertionError(f"in the case {name!r}: {error}") from error


def on(tensor, weight):
    return tensor.to(weight.device)


def assign(param, value):
    param.data = value


def swap_and_back(model):
    for param in model.parameters():
        kept = param.data
        param.data = torch.zeros_like(param)
        param.data = kept * 0.9


def by_rows(model):
    for row in range(5):
        model.head.weight.data[row] *= 1 - row / 10


def through_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.blocks.parameters())
    nn.utils.vector_to_parameters(vector / 2, model.blocks.parameters())


def subtract(model):
    for param in model.parameters():
        param.data -= 0.1 * param.data.sign() * param.abs().mean()


EDITS = {
    "clamp": lambda m: [p.data.clamp_(-0.2, 0.2) for p in m.parameters()],
    "assign": lambda m: [assign(p, p.data.clamp(-0.2, 0.2)) for p in m.parameters()],
    "assign a plain tensor": lambda m: assign(m.head.weight, m.head.weight.data * on(MASK, m.head.weight)),
    "rows": lambda m: m.head.weight.__setitem__(slice(3, None), 0.1),
    "mask": lambda m: m.head.weight.data.__setitem__(on(MASK, m.head.weight), 0),
    "multiply by a mask": lambda m: m.head.weight.mul_(on(MASK, m.head.weight)),
    "broadcast": lambda m: m.blocks[0][0].weight.mul_(on(torch.linspace(0.5, 1, 8), m.head.weight)),
    "view of a view": lambda m: m.blocks[1][0].weight.data.view(-1)[10:50].view(4, 10).T[2].zero_(),
    "diagonal": lambda m: m.stem.weight.fill_diagonal_(0.5),
    "index": lambda m: m.stem.weight.index_fill_(0, on(torch.tensor([1, 6]), m.stem.weight), 0.2),
    "normalize": lambda m: m.head.weight.copy_(F.normalize(m.head.weight, dim=0)),
    "by its norm": lambda m: [p.div_(p.norm().clamp(min=1)) for p in m.parameters()],
    "from another weight": lambda m: m.head.weight.add_(m.stem.weight[:5] @ m.blocks[0][0].weight, alpha=0.1),
    "initializer": lambda m: nn.init.eye_(m.stem.weight),
    "out": lambda m: torch.mul(m.stem.weight, 0.9, out=m.stem.weight.data),
    "foreach": lambda m: torch._foreach_lerp_(list(m.stem.parameters()), list(m.blocks[0].parameters()), 0.3),
    "scalar": lambda m: assign(m.gain, m.gain.data.clamp(max=1.2)),
    "vector": through_a_vector,
    "swap": swap_and_back,
    "row by row": by_rows,
    "subtract": subtract,
}


@on_ranks(2, ["fsdp"], DEVICES)
def test_edits_after_a_step(job):
    each(job, EDITS, lambda edit: assert_same(job, loop(after_step=edit)))


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["sim"], options=[{}, {"shard_size": 2}, {"offload": "all"}, {"offload": "optimizer"}])
def test_edits_and_losses_on_other_meshes_and_offloaded(job, options):
    def all_edits(model):
        for edit in EDITS.values():
            edit(model)

    assert_same(job, loop(after_backward=all_edits), **options)
    for name in ("squares", "norms", "linear", "fused"):
        assert_same(job, loop(LOSSES[name]), **options)


@on_ranks(2, ["fsdp"], DEVICES)
def test_edits_while_the_root_is_gathered(job):
    def after_a_trial_forward(model, opt, batches):
        for x in batches:
            model(x)
            for param in model.parameters():
                param.data.mul_(0.9)
            loop()(model, opt, [x])

    assert_same(job, after_a_trial_forward)
    assert_same(job, loop(after_forward=EDITS["clamp"]))
    assert_same(job, loop(after_backward=EDITS["assign"]))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_random_edits_draw_what_one_process_draws(job):
    assert_same(job, loop(after_step=lambda m: nn.init.normal_(m.stem.weight, std=0.1)))
    assert_same(job, loop(after_step=lambda m: [p.add_(torch.randn_like(p), alpha=0.01) for p in m.parameters()]))


@on_ranks(2, ["fsdp"], DEVICES)
def test_views_and_copies_that_are_kept_across_steps(job):
    def program(model, opt, batches):
        rows, start = model.head.weight.data[1:4], model.head.weight.detach().clone()
        best = copy.deepcopy(model.stem.state_dict())
        for x in batches:
            loop()(model, opt, [x])
            rows.mul_(0.5)
            model.head.weight.data[0] = start[0]
        with torch.no_grad():
            model.stem.bias.copy_(best["bias"])

    assert_same(job, program)


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_momentum_teacher_moves_no_bytes(job):
    def run(prepare, batches):
        (model, opt), (teacher, _) = build(), build(seed=1)
        model, teacher, opt = prepare(model, teacher.requires_grad_(False), opt)
        for x in batches:
            (model(x) - teacher(x) - 1).square().mean().backward()
            follow(teacher, model)
            opt.step()
            opt.zero_grad()
        return teacher, model

    def follow(teacher, model):
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.data = slow.data * 0.5 + fast.data * 0.5

    teacher, model = run(job.prepare, [batch.chunk(2)[job.rank] for batch in DATA])
    job.assert_weights(teacher, run(lambda *objects: objects, DATA)[0])
    if job.device_type == "sim":
        with job.counting() as counts:
            follow(teacher, model)
        assert not any(counts.values()), counts


class FusedLoss(torch.autograd.Function):
    """Works out its gradients in the forward, chunk by chunk, as fused linear losses do."""

    @staticmethod
    def forward(ctx, features, weight):
        by_weight, by_features, total = torch.zeros_like(weight, device=features.device), [], 0
        for chunk in features.split(2):
            error = chunk @ weight.t() - 1
            total = total + error.square().sum() / len(features)
            by_weight += 2 * error.t() @ chunk / len(features)
            by_features.append(2 * error @ weight / len(features))
        ctx.save_for_backward(torch.cat(by_features), by_weight)
        return total / 5

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * each / 5 for each in ctx.saved_tensors)


def squares(model):
    return sum(p.square().sum() for p in model.parameters())


def orthogonality(weight):
    product = weight @ weight.T
    return (product - torch.eye(len(product), device=product.device)).square().mean()


def masked_in_backward(tensor):
    tensor.register_hook(lambda gradient: gradient * on(MASK, gradient))
    return tensor


LOSSES = {
    "squares": lambda m, x: plain_loss(m, x) + 0.05 * squares(m),
    "before the forward": lambda m, x: 0.05 * squares(m) + plain_loss(m, x),
    "norms": lambda m, x: plain_loss(m, x) + 0.05 * sum(p.norm() + torch.norm(p, 1) for p in m.parameters()),
    "mean and max": lambda m, x: plain_loss(m, x) + m.head.weight.abs().mean() + m.stem.weight.max(),
    "a factor of each rank's own": lambda m, x: plain_loss(m, x) + x.square().mean() * 0.05 * squares(m),
    "matrix": lambda m, x: plain_loss(m, x) + orthogonality(m.blocks[0][0].weight) + orthogonality(m.head.weight * 2),
    "concatenated": lambda m, x: plain_loss(m, x) + torch.cat([p.view(-1) for p in m.parameters()]).norm(),
    "linear": lambda m, x: (F.linear(m(x, features=True), m.head.weight, m.head.bias) * m.gain - 1).square().mean(),
    "fused": lambda m, x: FusedLoss.apply(m(x, features=True), m.head.weight) + 0.05 * squares(m),
    "fused on a cast": lambda m, x: FusedLoss.apply(m(x, features=True).double(), m.head.weight.double()).float(),
    "hooked": lambda m, x: plain_loss(m, x) + masked_in_backward(m.head.weight * 2).square().sum(),
    "no forward": lambda m, x: squares(m),
}


@on_ranks(2, ["fsdp"], DEVICES)
def test_weights_in_the_loops_loss(job):
    each(job, LOSSES, lambda loss: assert_same(job, loop(loss)))


@on_ranks(2, ["fsdp"], ["sim"])
def test_a_penalty_is_accumulated_weighted_and_scaled_with_the_loss(job):
    def loss(model, x):
        return (LOSSES["linear"](model, x) + 0.05 * squares(model)) / 10  # small, or fp16 would skip steps

    def program(model, opt, batches):
        if not hasattr(opt, "will_step"):
            return loop(loss)(model, opt, batches)
        for x in batches:
            for part in x.split([2, 4]):
                sw.backward(loss(model, part), weight=len(part))
                opt.step()
                opt.zero_grad()

    assert_same(job, program, accumulate=2)
    assert_same(job, program, accumulate=2, precision="fp16", tolerance=2e-4)


def assign_gradient(param, value):
    param.grad = value


GRADIENT_EDITS = {
    "mask": lambda m: m.head.weight.grad.mul_(on(MASK, m.head.weight)),
    "rows": lambda m: m.head.weight.grad.data.__setitem__(slice(0, 4), 0),
    "assign": lambda m: assign_gradient(m.head.weight, m.head.weight.grad * on(MASK, m.head.weight)),
    "centre": lambda m: m.stem.weight.grad.sub_(m.stem.weight.grad.mean(1, keepdim=True)),
    "drop a scalar's": lambda m: assign_gradient(m.gain, None),
    "decay": lambda m: [p.grad.add_(p, alpha=0.1) for p in m.parameters()],
    "clip by norm": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    "clip by the largest": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1, "inf", foreach=False),
    "clip by value": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.02),
}


@on_ranks(2, ["fsdp"], DEVICES)
def test_edits_to_gradients(job):
    each(job, GRADIENT_EDITS, lambda edit: assert_same(job, loop(after_backward=edit)))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_gradients_that_a_script_averages_again(job):
    def average(model):
        for param in model.parameters():
            if dist.is_initialized() and isinstance(param, dist.tensor.DTensor):
                dist.all_reduce(param.grad)
                param.grad /= job.size

    assert_same(job, loop(after_backward=average))


@on_ranks(2, ["fsdp"], DEVICES)
def test_torchs_clipping_and_scaler_beside_a_module_that_was_added_later(job):
    def program(model, _, batches):
        torch.manual_seed(3)
        model.head = nn.Linear(8, 5).to(batches[0].device)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        if isinstance(model.stem.weight, dist.tensor.DTensor):
            opt = job.prepare(opt)
        scaler = torch.amp.GradScaler(batches[0].device.type)
        for step, x in enumerate(batches):
            scaler.scale(plain_loss(model, x)).backward()
            if step == 1:
                model.stem.weight.grad[0, 0] = torch.inf  # in one rank's shard
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()

    assert_same(job, program)


@on_ranks(2, ["fsdp"], DEVICES)
def test_backward_into_some_weights(job):
    def program(model, opt, batches):
        chosen = [model.head.weight, model.blocks[1][0].bias, model.gain]
        for x in batches:
            LOSSES["squares"](model, x).backward(inputs=chosen)
            opt.step()
            opt.zero_grad()

    assert_same(job, program)


@on_ranks(2, ["fsdp"], DEVICES)
def test_reads_give_the_full_tensors_values(job):
    alone, _ = build()
    model = job.prepare(build()[0])
    for mode in (torch.enable_grad, torch.inference_mode):
        for mine, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            with mode():
                assert torch.equal(mine.cpu(), theirs) and mine.tolist() == theirs.tolist()
                assert (mine.detach().cpu().numpy() == theirs.detach().numpy()).all()
                assert f"{mine.norm():.4f} {mine.mean().item():.4f}" == f"{theirs.norm():.4f} {theirs.mean():.4f}"
                assert (mine == 0).sum() == 0 and not mine.isnan().any() and mine.min().item() == theirs.min()
                assert type(mine.new_zeros(3)) is torch.Tensor
                assert (mine.square().sum() * 2).full_tensor().item() == pytest.approx(theirs.square().sum().item() * 2)
                assert torch.equal(mine.full_tensor().cpu(), theirs)
    assert model.gain is dict(model.named_parameters())["gain"]
    assert sw.mean(model.gain.detach()).item() == 1.5 and sw.gather(model.gain.detach()).tolist() == [1.5, 1.5]

    stored = io.BytesIO()
    torch.save({key: value.cpu() for key, value in model.state_dict().items()}, stored)
    stored.seek(0)
    torch.testing.assert_close(torch.load(stored), alone.state_dict())


class Capped(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.4)
        return super().forward(x)


class EditsItself(Net):
    """It edits a weight in its block, one of the root, a scalar, a block's from outside, and a teacher's."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(Capped(8, 8), nn.Tanh()) for _ in range(2))
        self.teacher = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)).requires_grad_(False)

    def forward(self, x):
        self.gain.data = self.gain.data.clamp(max=1.3)
        self.head.weight.data *= on(MASK, x)
        with torch.no_grad():
            self.blocks[1][0].bias.mul_(0.5)
            for slow, fast in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
                slow.data = slow.data * 0.5 + fast.data * 0.5
        return super().forward(x + self.teacher[1](self.teacher[0](x)))


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_model_that_edits_its_weights_in_forward(job):
    assert_same(job, loop(), EditsItself)
    assert_same(job, loop(lambda m, x: plain_loss(m, x) + plain_loss(m, x * 2)), lambda: nn.Sequential(Capped(8, 5)))


class EditsTheNextBlock(Net):
    """Nothing reads a weight between the edit and the block's own forward."""

    def forward(self, x):
        self.blocks[0][0].weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_block_runs_on_what_its_parent_has_just_written(job):
    assert_same(job, loop(), EditsTheNextBlock)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_initializers_take_rows_and_slices_with_gradients_on(job):
    def program(model, opt, batches):
        nn.init.zeros_(model.head.weight[3])
        nn.init.normal_(model.stem.weight[3:])
        nn.init.xavier_uniform_(model.blocks[0][0].weight[2:6])
        nn.init.orthogonal_(model.blocks[1][0].weight.data[:4])
        loop()(model, opt, batches)

    assert_same(job, program)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_large_weight_can_be_freed_after_its_edit_was_compared(job):
    assert_same(job, loop(), lambda: nn.Sequential(Capped(8, 1024)))


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_part_takes_a_cast_that_changes_nothing_and_refuses_any_other(job):
    def cast(model):
        model.head.to(torch.float32)
        model.blocks[0].to(sw.device_of(model))

    assert_same(job, loop(after_forward=cast, after_step=cast))
    with refusal("cannot be moved or cast", "dtypes="):
        job.prepare(Net()).head.half()


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_script_that_prunes_resets_the_optimizers_state_too(job):
    def prune(model, opt):
        state = opt.state[model.head.weight]["momentum_buffer"]
        state.mul_(on(MASK, state))
        opt.state[model.stem.weight]["momentum_buffer"][3:5] = 0
        opt.state[model.head.bias]["momentum_buffer"] = torch.arange(5.0, device=state.device) / 10
        for group in opt.param_groups:
            group["lr"] = 0.1 / (1 + state.norm().item())

    def program(model, opt, batches):
        for x in batches:
            plain_loss(model, x).backward()
            opt.step()
            opt.zero_grad()
            prune(model, opt)
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
            prune(model, opt)

    assert_same(job, program)


@on_ranks(2, ["fsdp"], ["cpu"], change=["rename", "replace"], training=[True, False])
def test_a_forward_does_not_undo_the_renaming_or_replacing_of_a_weight(job, change, training):
    model = Net()
    torch_prune.l1_unstructured(model.head, "weight", 0.5)
    model = job.prepare(model)
    if change == "rename":
        torch_prune.remove(model.head, "weight")
    else:
        model.stem.bias = nn.Parameter(torch.ones(8))
    with refusal("was replaced or removed after prepare()"), torch.set_grad_enabled(training):
        model(DATA[0])


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], timeout=200)
def test_a_compiled_model_that_edits_its_weights_in_forward(job):
    assert_same(job, loop(), EditsItself, compile=True)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_edit_in_forward_that_differs_between_ranks_is_refused(job):
    model = job.prepare(nn.Sequential(nn.Embedding(6, 4, max_norm=0.5), nn.Linear(4, 2)))
    with refusal("model.forward() edits model.0.weight differently on different ranks"):
        model(torch.tensor([job.rank]))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_what_shards_cannot_do_is_refused_by_name(job):
    model, _ = job.prepare(*build())
    with refusal("autograd.grad()", "model.head.weight", "sw.unsharded"):
        torch.autograd.grad(plain_loss(model, DATA[0]), model.head.weight)
    with refusal("model.head.weight is sharded", "(5, 8) float32 with (7, 8) float32", "before prepare()"):
        model.head.weight.data = torch.zeros(7, 8)
    with refusal("mul_ edits model.head.weight", "torch.no_grad()"):
        model.head.weight.mul_(2)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True, timeout=30, use=["edit", "read"])
def test_one_rank_alone_is_told_that_the_weight_is_sharded(job, use):
    model, _ = job.prepare(*build())
    if job.rank == 1:
        return until_rank_0_has_raised(job, lambda: model(DATA[0]))
    with refusal("rank 1 did not arrive", "model.head.weight", "sw.unsharded"):
        if use == "read":
            model.head.weight.norm()
        model.head.weight.data.zero_()
        model(DATA[0])
    (job.folder / "raised").touch()


@on_ranks(2, ["fsdp"], DEVICES, factor=[1.0, float("nan")])
def test_a_penalty_on_the_weights_counts_for_nothing_on_a_rank_whose_loss_has_no_weight(job, factor):
    """Each rank's shard gets the gradient of the other ranks' penalties, and none gets that of this one."""

    def loss(model, x):
        doubled = 2 * model.head.weight
        return plain_loss(model, x) + model.stem.weight.square().sum() + (doubled @ doubled.T).mean()

    alone, opt = build()
    loss(alone, DATA[0]).backward()
    opt.step()
    model, opt = job.prepare(*build())
    sw.backward(loss(model, DATA[0].to(job.device)) * (factor if job.rank else 1), weight=0 if job.rank else 3)
    opt.step()
    job.assert_weights(model, alone)


@on_ranks(2, ["fsdp"], ["sim"], timeout=30)
def test_an_offloaded_weight_in_the_loss_does_not_begin_the_pass_at_different_blocks_on_different_ranks(job):
    """Its gradient comes on another thread, which on rank 0 gets far ahead of the device's, and on rank 1 does not."""

    def loss(model, x):
        features = model(x, features=True) - 0.5 * model(x.flip(1), features=True)
        weight = model.head.weight
        if hasattr(model, "no_sync") and job.rank == 0:
            features.register_hook(lambda _: time.sleep(0.1))
        elif hasattr(model, "no_sync"):
            weight = weight * 1
            weight.register_hook(lambda _: time.sleep(0.1))
        return F.linear(features, weight * 1).square().mean()

    assert_same(job, loop(loss), offload="all")
