"""Conformance: a model's methods are treated by what they do, and not by what they are called."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from harness import ALL, SHARDED_WEIGHTS, assert_close, on_ranks, refusal, sgd, train_alone
from zoo import real
from zoo.plain import Net

NAMES = ("score", "add_noise", "init_hidden", "reset_and_score", "_encode", "save_and_score")


class Scorer(Net):
    def __init__(self):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(3, self.width))

    def score(self, x):
        x = x @ self.prototypes.T @ self.prototypes / 8
        self.computed_in = x.dtype
        return self.encode(x) @ self.blocks[0].up.weight.T

    add_noise = init_hidden = reset_and_score = _encode = save_and_score = score

    def project(self, x):
        return x @ self.prototypes.T

    def save_samples(self, images, path):
        torch.save(images.cpu(), path)

    write_samples = save_samples

    def save_checkpoint(self, checkpoint, images=None):
        self.given = checkpoint, images

    def load_weights(self, state):
        self.load_state_dict(state)

    restore = load_weights

    def set_prototypes(self, values, edit):
        edit(self, values)

    overwrite = set_prototypes


def through(name, model, batch):
    return getattr(model, name)(batch["x"]).float().square().mean() / 4


@on_ranks(2, ALL)
def test_a_model_trains_through_a_method_of_any_name(job):
    for names in (NAMES, ("project", "project")):
        (model, opt), alone = job.start(Scorer), job.build_alone(Scorer)
        alone_opt = sgd(alone)
        for step, name in enumerate(names):
            job.run(model, opt, [step], loss=partial(through, name))
            job.run_alone(alone, alone_opt, [step], loss=partial(through, name))
        job.assert_weights(model, alone)


@on_ranks(2, ALL)
def test_a_method_of_any_name_runs_under_autocast(job):
    (model, _), alone = job.start(Scorer, precision="bf16"), job.build_alone(Scorer)
    x = job.batch(model)["x"]
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = alone.score(x).float()
    for name in NAMES:
        with torch.inference_mode():
            output = getattr(model.eval(), name)(x)
        assert (sw.unwrap(model).computed_in, output.device) == (torch.bfloat16, job.device)
        torch.testing.assert_close(output.cpu(), expected, atol=0.05, rtol=0)


class TrainsItself(Scorer):
    def _train_on(self, x, y, opt):
        self(x, y).backward()
        opt.step()
        opt.zero_grad()


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_a_method_may_take_the_whole_step(job):
    model, opt = job.start(TrainsItself)
    for step in range(3):
        model._train_on(**job.batch(model, step), opt=opt)
    job.assert_weights(model, train_alone(TrainsItself, job.size))


@on_ranks(2, SHARDED_WEIGHTS)
def test_the_loop_may_checkpoint_a_method(job):
    def loss(model, batch):
        x = batch["x"].to(sw.device_of(model))
        return checkpoint(model.score, x, use_reentrant=False).square().mean() / 4

    job.assert_trains_as_alone(Scorer, loss=loss)


class Recomputes(Scorer):
    def features(self, x):
        return checkpoint(self._mix, self.stem(x), use_reentrant=self.reentrant)

    def _mix(self, x):
        return self.blocks[1](self.blocks[0](x)) @ self.prototypes.T @ self.prototypes / 8


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS], reentrant=[False, True])
def test_the_forward_may_checkpoint_a_private_method(job, reentrant):
    def make():
        model = Recomputes()
        model.reentrant = reentrant
        return model

    job.assert_trains_as_alone(make)


@on_ranks(2, ALL)
def test_one_rank_may_call_a_method_that_uses_no_parameter(job):
    model, opt = job.start(Scorer)

    def loss(model, batch):
        value = through("score", model, batch)
        if job.rank == 0:  # between the forward and its backward, while the root is gathered
            model.save_samples(batch["x"], job.folder / "first")
            with torch.no_grad():
                model.eval().write_samples(batch["x"], job.folder / "second")
            model.train()
            assert torch.equal(torch.load(job.folder / "second"), batch["x"])
        return value

    job.run(model, opt, loss=loss)
    job.assert_weights(model, train_alone(Scorer, job.size, loss=partial(through, "score")))


@on_ranks(2, SHARDED_WEIGHTS, fresh=True)
def test_one_that_uses_them_says_that_every_rank_must(job):
    model, _ = job.start(Scorer)
    sw.world(timeout=1)
    if job.rank == 0:
        with refusal("rank 1 did not arrive", "every rank must run the model"):
            model.eval().project(job.batch(model)["x"])


@on_ranks(2, ALL)
def test_a_state_dict_is_neither_moved_nor_cast(job):
    model, _ = job.start(Scorer, precision="bf16-true")
    state = job.build_alone(Scorer).state_dict()
    if job.rank == 0:
        for given in (state, {"model": state, "loss": torch.ones(1)}, job.build_alone(Net).head.state_dict()):
            model.eval().save_checkpoint(given)
            assert sw.unwrap(model).given[0] is given
        model.save_checkpoint(checkpoint=state, images={"weight": torch.ones(1, 6), "x": torch.ones(1)})
        given, images = sw.unwrap(model).given
        assert given is state and images["weight"].device == job.device


@on_ranks(2, ALL)
def test_a_method_of_any_name_loads_a_state_dict(job):
    model, _ = job.start(Scorer)
    for factor, name in enumerate(("load_weights", "restore"), 2):
        state = {key: value * factor for key, value in job.build_alone(Scorer).state_dict().items()}
        getattr(model, name)(state)
        job.assert_weights(model, state, 0)


def by_copy(model, values):
    with torch.no_grad():
        model.prototypes.copy_(values)


def through_data(model, values):
    model.prototypes.data.copy_(values)
    model.prototypes.data.mul_(2)
    held = [block.up.weight.data for block in model.blocks]
    for weight in held:
        weight[:3] += values


def by_assignment(model, values):
    model.prototypes.data = values.clone()
    model.blocks[1].norm.bias.data = values[0].clone()


def between_uses(model, values):
    model.encode(values)
    model.blocks[0].down.bias.data.fill_(0.5)
    model.prototypes.data.copy_(model.encode(values))


@on_ranks(2, ["ddp", "fsdp"], one_rank=True)
def test_a_method_may_edit_parameters(job):
    (model, opt), alone = job.start(Scorer), job.build_alone(Scorer)
    alone_opt, values = sgd(alone), torch.linspace(-1, 1, 18).view(3, 6)
    for step, edit in enumerate((by_copy, through_data, by_assignment, between_uses)):
        for mode, name in ((torch.enable_grad, "set_prototypes"), (torch.inference_mode, "overwrite")):
            if edit is by_assignment and mode is torch.inference_mode:
                continue  # plain PyTorch could not train such a parameter
            with mode():
                getattr(model, name)(values, edit)
                getattr(alone, name)(values, edit)
            job.assert_weights(model, alone)
        job.run(model, opt, [step], loss=partial(through, "score"))
        job.run_alone(alone, alone_opt, [step], loss=partial(through, "score"))
    job.assert_weights(model, alone)


def of_a_linear_layer(model, values):
    model.stem.bias.data.copy_(values[0])


@on_ranks(2, SHARDED_WEIGHTS)
def test_an_edit_that_would_be_lost_is_refused_and_load_state_dict_makes_it(job):
    model, _ = job.start(Scorer, precision="bf16")
    values = torch.linspace(-1, 1, 18).view(3, 6)
    for name in ("set_prototypes", "overwrite"):
        with refusal(f"model.{name}() edits model.stem.bias", "load_state_dict({'stem.bias': value}, strict=False)"):
            getattr(model, name)(values, of_a_linear_layer)
    model.set_prototypes(values, lambda own, values: own.load_state_dict({"stem.bias": values[0]}, strict=False))
    job.assert_weights(model, {**job.build_alone(Scorer).state_dict(), "stem.bias": values[0]}, 0)


@on_ranks(2, ["zero3"])
def test_zero3_refuses_every_edit_in_a_method_and_after_one(job):
    def halve_all(model, _):
        for param in model.parameters():
            param.data.mul_(0.5)

    model, _ = job.start(Scorer)
    for edit in (by_copy, by_assignment, halve_all):
        with refusal("model.set_prototypes() edits model.prototypes", "load_state_dict"):
            model.set_prototypes(torch.ones(3, 6), edit)
    with refusal("a parameter is empty"):
        halve_all(model, None)


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_the_methods_by_which_transformers_stores_a_model_are_left_alone(job):
    model, _ = job.start(real.llama, precision="bf16")
    state = sw.state_dict(model)
    if job.rank == 0:
        model.eval().save_pretrained(job.folder, state_dict=dict(state))
        assert_close(type(job.build_alone(real.llama)).from_pretrained(job.folder).state_dict(), state, 0)
    added = vars(sw.unwrap(model)).keys() - vars(job.build_alone(real.llama)).keys()
    assert "generate" in added and not added & {"load_adapter", "resize_token_embeddings", "_init_weights"}
    assert len(added) < 30, added


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 2))

    def forward(self, x):
        return self.table[: len(x)]


class ReturnsViews(Positions):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleList([Positions(), Positions()])

    def forward(self, x):
        return super().forward(x), self.inner[0](x), self.inner[1](x)

    def lookup(self, x):
        return (self.table.detach(),)

    def covariance(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return x.T @ x


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], name=["__call__", "lookup"])
def test_an_evaluation_may_return_a_view_of_a_parameter(job, name):
    model, alone, x = job.prepare(job.build(ReturnsViews)), job.build_alone(ReturnsViews), torch.ones(2)
    with torch.no_grad():
        outputs = getattr(model, name)(x)
        assert all(output.untyped_storage().nbytes() for output in outputs)
        torch.testing.assert_close(outputs, getattr(alone, name)(x))


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_a_method_may_turn_autocast_off(job):
    x = torch.linspace(0, 1, 6).view(3, 2)
    assert torch.equal(job.prepare(ReturnsViews(), precision="bf16").covariance(x), x.T @ x)


@on_ranks(2, ["zero3"], ["cpu"], initializer=["normal_", "uniform_", "ones_"])
def test_zero3_refuses_torchs_initializers_in_the_loop(job, initializer):
    model = job.prepare(job.build(Net))
    with refusal("a parameter is empty"):
        getattr(nn.init, initializer)(model.head.weight)


@on_ranks(2, ["zero3"], ["cpu"], fresh=True)
def test_zero3_sees_a_rank_end_a_method_early(job):
    class Early(Net):
        def run(self, x):
            x = self.stem(x)
            return x if job.rank else self.head(x)

    model = job.prepare(job.build(Early))
    with refusal("the end of the forward pass", "model.head"):
        model.run(job.batch(model)["x"])
