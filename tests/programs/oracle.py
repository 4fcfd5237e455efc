"""What a program means, in plain PyTorch and one process. It imports nothing of shardwright's.

A *window* is the micro-batches of one step. The step takes the mean of their losses over all ranks, or the weighted
mean. Ranks share the parameters, and each has its own buffers, which become rank 0's after a step.
"""

import contextlib
import copy
from statistics import mean

import torch
from torch.utils.data import default_collate

from programs import model as plain


class Oracle:
    def __init__(self, program):
        self.program, self.habits, self.ranks = program, program.habits, program.ranks[0]
        self.model = plain.build(program, seed=0)
        self.anchor = plain.make_anchor(program)
        if "hook" in self.habits:
            plain.mask_gradient(self.model)
        self.start_optimizer()
        self.steps, self.saved_at = 0, None
        self.empty_window()
        self.edit_model()
        self.average = {name: param.detach().clone() for name, param in self.model.named_parameters()}

    def start_optimizer(self):
        self.optimizer, self.optimizer_steps = plain.make_optimizer(self.program, self.model), 0
        self.optimizer_has_stepped = False
        self.scheduler = plain.make_scheduler(self.program, self.optimizer)

    def run(self):
        program, samples = self.program, plain.samples(self.program)
        for epoch in range(program.epochs):
            self.stepped_in_epoch = self.end_unseen = False
            for index in range(program.batches):
                if not program.happens("skip", index):
                    self.train_on(samples[index * plain.GLOBAL_BATCH :][: plain.GLOBAL_BATCH], epoch, index)
                if index < program.batches - 1 and "prefetch" not in self.habits:
                    self.maybe_resume(epoch * program.batches + index + 1)
            if "epoch_scheduler" in self.habits:
                self.scheduler.step()
            if "plateau" in self.habits:
                self.scheduler.step(mean(plain.metric(program, epoch, rank) for rank in range(self.ranks)))
            self.maybe_resume((epoch + 1) * program.batches)
        return self

    def train_on(self, samples, epoch, index):
        size = len(samples) // self.ranks
        batches = [default_collate(samples[rank * size :][:size]) for rank in range(self.ranks)]
        if self.program.happens("spare_forward", index):
            for replica, batch in zip(self.replicas, batches, strict=True):
                replica(batch["x"], batch["rows"], epoch)
        parts = list(zip(*(plain.micro_batches(self.program, batch) for batch in batches), strict=True))
        for part, shares in enumerate(parts):
            # A loader that is used up before the first step() looks like an evaluation's, and closes no window.
            seen = (
                self.stepped_in_epoch and self.optimizer_has_stepped
            ) or index < self.program.batches - self.habits.get("prefetch", 0)
            self.end_unseen |= not seen
            last = index == self.program.batches - 1 and part == len(parts) - 1 and not self.end_unseen
            self.micro_step(shares, epoch, plain.mishaps(self.program, epoch, index, part), last)

    def micro_step(self, shares, epoch, mishaps, last):
        for failure in ("forward_fails", "backward_fails"):
            if failure in mishaps:
                self.add_gradients(shares, epoch, failure)
                if failure == "backward_fails":
                    self.empty_window()
                if f"{failure}_retry" not in self.habits:
                    return
        self.add_gradients(shares, epoch)
        self.overflowed |= "overflow" in mishaps
        if "nan" not in mishaps:
            self.stepped_in_epoch = self.optimizer_has_stepped = True
        if "nan" in mishaps:
            self.empty_window()
        elif self.length == self.habits.get("accumulate", 1) or last:
            if not self.overflowed:
                self.step(shares, epoch)
            self.empty_window()

    def add_gradients(self, shares, epoch, fails=None):
        for replica, batch in zip(self.replicas, shares, strict=True):
            with contextlib.suppress(torch.OutOfMemoryError):
                for loss in plain.summed_losses(self.program, replica, batch, epoch, fails):
                    loss.backward()
        if not fails:
            self.length += 1
            # Two plain backward passes add up, but each weighted one brings its weight.
            passes = 2 if {"weighted", "two_backwards"} <= self.habits.keys() else 1
            self.rows += passes * sum(float(batch["mask"].sum()) for batch in shares)

    def empty_window(self):
        self.model.zero_grad(set_to_none="keep_grads" not in self.habits)
        self.length, self.rows, self.overflowed = 0, 0.0, False

    def finish_gradients(self):
        for param in self.model.parameters():
            if param.grad is not None and self.rows:
                param.grad /= self.rows
        for name in self.habits.keys() & {"max_grad_norm", "sw_clip", "torch_clip"}:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.habits[name])

    def step(self, shares, epoch):
        calls = []

        def closure():
            if calls:  # the first call's gradients are there already
                self.empty_window()
                self.add_gradients(shares, epoch)
            calls.append(True)
            self.finish_gradients()

        self.optimizer.step(closure)
        self.steps, self.optimizer_steps = self.steps + 1, self.optimizer_steps + 1
        if "step_scheduler" in self.habits:
            self.scheduler.step()
        plain.edit_weights(self.program, self.model, self.anchor)
        if "edit_unsharded" in self.habits:
            plain.shrink_a_column(self.model)
        self.edit_model()
        if "ema" in self.habits:
            for name, param in self.model.named_parameters():
                self.average[name].lerp_(param.detach(), 1 - plain.EMA_DECAY)

    def edit_model(self):
        if self.habits.get("new_head") == self.steps:
            self.optimizer.zero_grad()
            self.model.head = plain.new_head(self.program, seed=0)
            if "add_param_group" in self.habits:
                self.optimizer.add_param_group({"params": list(self.model.head.parameters())})
            else:
                self.start_optimizer()
        plain.set_frozen(self.program, self.model, self.steps)
        self.follow_rank_0()

    def follow_rank_0(self):
        shared = {id(param): param for param in self.model.parameters()}
        self.replicas = [self.model, *(copy.deepcopy(self.model, dict(shared)) for _ in range(1, self.ranks))]

    def maybe_resume(self, batches_done):
        """The one save comes between windows. It holds no gradients, and rank 0's buffers."""
        due = self.program.save_after is not None and batches_done >= self.program.save_after
        # A pass that is left before any step() is a peek, and a resume would run its skipped batches again.
        if due and self.saved_at is None and self.length == 0 and self.stepped_in_epoch:
            self.saved_at, self.ranks = batches_done, self.program.ranks[1]
            self.model.zero_grad()
            self.follow_rank_0()

    def result(self):
        weights = self.model.state_dict()
        result = {"steps": self.steps, "rates": [group["lr"] for group in self.optimizer.param_groups]}
        result["weights"] = weights
        if "unprepared" not in self.habits:
            result["opt.steps"] = self.optimizer_steps
        if "ema" in self.habits:
            tied = {"head.weight": self.average["stem.weight"]} if "tied" in self.habits else {}
            result["averages"] = {**weights, **self.average, **tied}
        return result
