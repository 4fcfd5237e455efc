"""The user's script, as each rank runs it."""

import collections
import contextlib
import math

import torch
from torch.utils.data import DataLoader

import shardwright as sw
from harness.mixes import resharding
from programs import model as plain
from programs.habits import HABITS


def prefetched(loader, ahead):
    queue = collections.deque()
    for batch in loader:
        queue.append(batch)
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue


class Script:
    def __init__(self, job, program, seed):
        self.job, self.program, self.habits, self.head_seed = job, program, program.habits, seed
        self.steps = 0
        options = {name: value for name, value in self.habits.items() if HABITS[name].option}
        self.anchor = plain.make_anchor(program)
        if self.anchor is not None:
            self.anchor = job.prepare(self.anchor, **{name: options[name] for name in options.keys() & {"offload"}})
        model = plain.build(program, seed)
        if self.habits.get("hook") == "before":
            plain.mask_gradient(model)
        loader = DataLoader(plain.samples(program), batch_size=plain.GLOBAL_BATCH // job.size)
        with resharding(self.habits.get("reshard_mix")):
            if "unprepared" in self.habits:
                self.model, self.loader = job.prepare(model, loader, **options)
                self.start_optimizer()
            else:
                opt = plain.make_optimizer(program, model)
                objects = model, opt, loader, plain.make_scheduler(program, opt)
                self.model, self.opt, self.loader, self.scheduler = job.prepare(*objects, **options)
        if self.habits.get("hook") == "after":
            plain.mask_gradient(self.model)
        self.ema = sw.EMA(self.model, plain.EMA_DECAY) if "ema" in self.habits else None
        self.scaler = torch.amp.GradScaler(job.device_type) if "grad_scaler" in self.habits else None
        self.edit_model()

    def start_optimizer(self):
        self.opt = plain.make_optimizer(self.program, self.model)
        self.scheduler = plain.make_scheduler(self.program, self.opt)
        if "unprepared" not in self.habits:
            self.opt, self.scheduler = sw.prepare(self.opt, self.scheduler)

    @property
    def will_step(self):
        return "unprepared" in self.habits or self.opt.will_step

    def train(self, stop_at=None):
        """Trains to the end, or until `stop_at` batches are done."""
        program, habits = self.program, self.habits
        for epoch in range(self.loader.epoch, program.epochs):
            for batch in prefetched(self.loader, habits["prefetch"]) if "prefetch" in habits else self.loader:
                index = int(batch["rows"][0]) // plain.GLOBAL_BATCH
                if not program.happens("skip", index):
                    self.train_on(batch, epoch, index)
                if index < program.batches - 1 and epoch * program.batches + index + 1 == stop_at:
                    return
            if "epoch_scheduler" in habits:
                self.scheduler.step()
            if "plateau" in habits:
                self.scheduler.step(plain.metric(program, epoch, self.job.rank))
            if (epoch + 1) * program.batches == stop_at:
                return

    def train_on(self, batch, epoch, index):
        if self.program.happens("spare_forward", index):
            self.model(batch["x"], batch["rows"], epoch)
        for part, micro in enumerate(plain.micro_batches(self.program, batch)):
            self.micro_step(micro, epoch, plain.mishaps(self.program, epoch, index, part))
            if "evaluate" in self.habits:
                self.evaluate([micro], self.habits["evaluate"])
        if self.program.happens("evaluate_loader", index):
            self.evaluate(self.loader, "eval mode")

    def micro_step(self, batch, epoch, mishaps):
        def closure():
            self.add_gradients(batch, epoch, mishaps)
            self.clip()

        for failure in ("forward_fails", "backward_fails"):
            if failure in mishaps:
                with contextlib.suppress(torch.OutOfMemoryError):
                    self.add_gradients(batch, epoch, fails=failure)
                self.zero_grad()
                if f"{failure}_retry" not in self.habits:
                    return
        if "nan" in mishaps:
            self.add_gradients(batch, epoch, mishaps)
            self.zero_grad()
            return
        if self.habits.keys() & {"closure", "closure_twice"}:
            self.opt.step(closure)
        elif self.scaler:
            closure()
            self.scaler.step(self.opt)
            self.scaler.update()
        else:
            closure()
            self.opt.step()
        self.after_step()

    @property
    def zero_grad_at(self):
        return self.habits.get("zero_grad_at", "first" if "closure_twice" in self.habits else "last")

    def zero_grad(self):
        owner = self.model if "zero_grad_on_model" in self.habits else self.opt
        owner.zero_grad(set_to_none="keep_grads" not in self.habits)

    def add_gradients(self, batch, epoch, mishaps=(), fails=None):
        if self.zero_grad_at == "first":
            self.zero_grad()
        with self.model.no_sync() if "no_sync" in self.habits and not self.will_step else contextlib.nullcontext():
            for number, total in enumerate(plain.summed_losses(self.program, self.model, batch, epoch, fails)):
                if self.zero_grad_at == "before backward" and number == 0:
                    self.zero_grad()
                rows = batch["mask"].sum()
                loss = total / rows
                if "nan" in mishaps:
                    loss = loss * math.nan
                if "overflow" in mishaps and self.job.rank == self.job.size - 1:
                    loss = loss * math.inf
                self.backward(self.scaler.scale(loss) if self.scaler else loss, rows)

    def backward(self, loss, rows):
        if "weighted" in self.habits:
            sw.backward(loss, weight=rows)
        elif "precision" in self.habits:
            sw.backward(loss)
        else:
            loss.backward()

    def clip(self):
        if self.scaler and self.habits.keys() & {"sw_clip", "torch_clip"} and self.will_step:
            self.scaler.unscale_(self.opt)
        if "sw_clip" in self.habits:
            sw.clip_grad_norm_(self.model, self.habits["sw_clip"])
        if "torch_clip" in self.habits and self.will_step:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.habits["torch_clip"])

    def after_step(self):
        stepped = "unprepared" in self.habits or self.opt.stepped
        if "step_scheduler" in self.habits:
            self.scheduler.step()
        if self.zero_grad_at == "last":
            self.zero_grad()
        if stepped:
            self.steps += 1
            plain.edit_weights(self.program, sw.unwrap(self.model), self.anchor)
            if "edit_unsharded" in self.habits:
                with sw.unsharded(self.model):
                    if self.job.rank == 0:
                        plain.shrink_a_column(self.model)
            self.edit_model()
        if self.ema:
            self.ema.update()

    def edit_model(self):
        model = sw.unwrap(self.model)
        if self.habits.get("new_head") == self.steps:
            self.opt.zero_grad()
            model.head = plain.new_head(self.program, self.head_seed).to(self.job.device)
            if "add_param_group" in self.habits:
                self.opt.add_param_group({"params": list(model.head.parameters())})
            else:
                self.start_optimizer()
        plain.set_frozen(self.program, model, self.steps)

    def evaluate(self, batches, mode):
        # In training mode a forward would move spectral norm's vectors.
        self.model.train(mode != "eval mode" and "spectral_norm" not in self.habits)
        with torch.inference_mode() if mode == "inference_mode" else torch.no_grad():
            for batch in batches:
                self.model(batch["x"], batch["rows"])
        self.model.train()

    @property
    def saved_objects(self):
        return [thing for thing in (self.model, self.opt, self.loader, self.scheduler, self.ema, self.scaler) if thing]

    def save(self, path):
        future = sw.save(path, *self.saved_objects, background="background" in self.habits)
        if future:
            self.train()  # what trains meanwhile must not reach the checkpoint
            future.result()

    def resume(self, path, steps):
        while self.steps < steps:
            self.steps += 1
            self.edit_model()
        sw.load(path, *self.saved_objects)
        self.head_seed = self.job.rank  # a head that comes later is not in the checkpoint

    def weights(self):
        return {key: value.tolist() for key, value in self.job.weights(self.model).items()}

    def result(self):
        result = {"steps": self.steps, "rates": [group["lr"] for group in self.opt.param_groups]}
        result["weights"] = self.weights()
        if "unprepared" not in self.habits:
            result["opt.steps"] = self.opt.steps
        if self.ema:
            with self.ema.applied():
                result["averages"] = self.weights()
        return result
