"""Conformance: the user's own optimizers, and several of them, on every engine."""

import copy

import pytest
import torch
from torch import nn

from harness import ALL, DISTRIBUTED, adamw, batches_for, on_ranks, refusal, sgd, train_alone
from zoo import real
from zoo.plain import Net, Wide

FLAT = ("zero1", "zero2", "zero3")


def grouped(model):
    groups = [{"params": model.head.parameters(), "lr": 0.3}, {"params": []}, {"params": model.blocks[1].parameters()}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.5)


@on_ranks(2, ALL)
def test_groups_hooks_and_a_deliberate_subset_survive(job):
    model, alone = job.build(Net), job.build_alone(Net)
    before, alone_opt, calls = grouped(model), grouped(alone), []
    before.register_step_post_hook(lambda *_: calls.append(1))
    model, opt = job.prepare(model, before)
    assert opt is before and isinstance(opt, torch.optim.SGD)
    assert [len(group["params"]) for group in opt.param_groups] == [2, 0, 6]
    for step in range(3):
        opt.param_groups[2]["lr"] = alone_opt.param_groups[2]["lr"] = 0.1 * step
        job.run(model, opt, [step])
        job.run_alone(alone, alone_opt, [step])
    assert len(calls) == 3
    job.assert_weights(model, alone)


@on_ranks(2, ALL, when=["before", "after"])
def test_an_optimizer_may_be_prepared_after_its_model(job, when):
    model = job.build(Net)
    opt = adamw(model) if when == "before" else None
    model = job.prepare(model, accumulate=2)
    opt = job.prepare(opt or adamw(model))
    assert job.prepare(model, opt, None) == (model, opt, None)
    job.run(model, opt, accumulate=2)
    job.assert_weights(model, train_alone(Net, job.size, adamw, accumulate=2))


@on_ranks(2, ALL)
def test_an_optimizer_that_was_left_out_steps_rightly_or_is_refused(job):
    model = job.build(Net)
    opt = sgd(model)
    model = job.prepare(model)
    if job.engine in ("single", "ddp"):
        job.run(model, opt)
        job.assert_weights(model, train_alone(Net, job.size))
    else:
        with refusal("was not prepared with its model"):
            job.run(model, opt)


@on_ranks(2, ALL)
def test_state_from_earlier_steps_is_kept_and_round_trips(job):
    model = job.build(Net)
    opt = adamw(model)
    job.run_alone(model, opt, [0])
    opt.zero_grad()
    model, opt = job.prepare(model, opt)
    job.run(model, opt, [1])
    saved, weights = copy.deepcopy(opt.state_dict()), job.weights(model)
    model, opt = job.start(Net, adamw)
    model.load_state_dict(weights)
    opt.load_state_dict(saved)
    job.run(model, opt, [2])
    job.assert_weights(model, train_alone(Net, job.size, adamw))


@on_ranks(2, ALL)
def test_a_tensor_outside_the_model_is_synchronized(job):
    def setup(model, start):
        scale = nn.Parameter(torch.tensor(start))
        return torch.optim.SGD([*model.parameters(), scale], 0.1), scale, lambda m, batch: m(**batch) * scale.exp()

    model, alone = job.build(Net), job.build_alone(Net)
    (opt, scale, loss), (alone_opt, alone_scale, alone_loss) = setup(model, 0.5 + job.rank), setup(alone, 0.5)
    model, opt = job.prepare(model, opt, accumulate=2, max_grad_norm=100)
    job.run(model, opt, accumulate=2, loss=loss)
    job.assert_weights(model, job.run_alone(alone, alone_opt, accumulate=2, loss=alone_loss))
    torch.testing.assert_close(scale.detach().cpu(), alone_scale.detach())


class Normalized(torch.optim.Optimizer):
    """One that no list of names knows. Each tensor's step has the same length."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(group["lr"] * param.grad / param.grad.norm())


def unknown(model):
    return Normalized(model.parameters())


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def muon(model):
    return torch.optim.Muon([weight for weight in model.parameters() if weight.dim() == 2], lr=0.01)


def eight_bit(model):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), 1e-3, eps=1e-3)


@on_ranks(2, ALL, ["cpu"], optimizer=[unknown, adafactor, muon, real.galore, eight_bit])
def test_a_matrix_wise_or_8_bit_optimizer_gives_the_same_numbers_or_is_refused(job, optimizer):
    if job.engine in FLAT:
        model = job.build(Wide)
        with refusal("engine='fsdp'", "engine='fairscale'", "engine='ddp'"):
            job.prepare(model, optimizer(model))
        job.assert_untouched(model, Wide)
    else:
        job.assert_trains_as_alone(Wide, optimizer, {muon: 1e-3, eight_bit: 2e-4}.get(optimizer, 5e-5))


class Several:
    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()


@on_ranks(2, ALL)
def test_several_optimizers_share_one_model(job):
    whole = job.engine not in FLAT

    def both(model):
        others = torch.optim.AdamW([weight for weight in model.parameters() if weight.dim() != 2], 0.01, eps=1e-3)
        matrices = muon(model) if whole else torch.optim.SGD([w for w in model.parameters() if w.dim() == 2], 0.1)
        return matrices, others

    model = job.build(Net)
    model, *optimizers = job.prepare(model, *both(model), accumulate=2)
    job.run(model, Several(*optimizers), accumulate=2)
    expected = train_alone(Net, job.size, lambda model: Several(*both(model)), accumulate=2)
    job.assert_weights(model, expected, 1e-3 if whole else 1e-5)


@on_ranks(2, ALL)
def test_a_policy_trains_against_a_frozen_reference(job):
    def against(reference):
        return lambda model, batch: -nn.functional.logsigmoid(reference(**batch) - 2 * model(**batch))

    policy, reference = job.build(Net), job.build(Net).requires_grad_(False)
    policy, reference, opt = job.prepare(policy, reference, sgd(policy))
    job.run(policy, opt, loss=against(reference))
    job.assert_weights(policy, train_alone(Net, job.size, loss=against(job.build_alone(Net).requires_grad_(False))))


@on_ranks(2, ALL, critic_engine=["same", "ddp"])
def test_a_generator_and_its_critic_take_turns(job, critic_engine):
    def play(maker, critic, maker_opt, critic_opt, batches):
        critic_opt.zero_grad()
        for b in batches:
            ((critic(maker.encode(b["x"]).detach(), b["y"]) + critic(b["x"], -b["y"])) / len(batches)).backward()
        critic_opt.step()
        maker_opt.zero_grad()
        for b in batches:
            (critic(maker.encode(b["x"]), -b["y"]) / len(batches)).backward()
        maker_opt.step()

    maker, maker_opt = job.start(Net)
    critic, critic_opt = job.start(Net, **({} if critic_engine == "same" else {"engine": "ddp", "zero_stage": None}))
    alone = [job.build_alone(Net), job.build_alone(Net)]
    alone += [sgd(model) for model in alone]
    for step in range(3):
        play(maker, critic, maker_opt, critic_opt, [job.batch(maker, step)])
        play(*alone, batches_for(maker, step, job.size)[0])
    job.assert_weights(maker, alone[0])
    job.assert_weights(critic, alone[1])


@on_ranks(2, ["single", "ddp"], ["cpu"])
def test_a_line_search_sees_one_loss_on_all_ranks(job):
    def fit(model, opt, batches):
        def closure():
            opt.zero_grad()
            loss = sum(model(**batch) for batch in batches) / len(batches)
            loss.backward()
            return loss

        opt.step(closure)

    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    (model, opt), alone = job.start(Net, lbfgs), job.build_alone(Net)
    fit(model, opt, [job.batch(model)])
    fit(alone, lbfgs(alone), batches_for(alone, 0, job.size)[0])
    job.assert_weights(model, alone, 1e-4)


@on_ranks(2, DISTRIBUTED, one_rank=True)
def test_a_group_added_later_trains(job):
    def first(model):
        return torch.optim.SGD(model.head.parameters(), 0.1)

    (model, opt), alone = job.start(Net, first), job.build_alone(Net)
    alone_opt = first(alone)
    for each, optimizer in ((model, opt), (alone, alone_opt)):
        optimizer.add_param_group({"params": each.stem.parameters(), "lr": 0.2})
    job.run(model, opt)
    job.assert_weights(model, job.run_alone(alone, alone_opt))


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_a_tensor_outside_the_model_that_has_no_value_is_refused_before_anything_changes(job):
    model, temperature = job.build(Net), torch.ones(1, device="meta", requires_grad=True)
    with refusal("on the meta device", "parameter of the model"):
        job.prepare(model, torch.optim.SGD([*model.parameters(), temperature]))
    job.assert_untouched(model, Net)
