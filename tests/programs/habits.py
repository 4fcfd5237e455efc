"""The habits that programs are composed of.

To add one, give it a row here and its lines in script.py or model.py. oracle.py needs lines only if the habit changes
the numbers. An option of `prepare` that changes none needs only the row.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from harness import ALL

ZERO = ("zero1", "zero2", "zero3")
NO_WHOLE_GRADIENTS = (*ZERO, "fairscale2")
BATCHES = (0, 1, 2, -1)  # where in each epoch something happens


@dataclass(frozen=True)
class Habit:
    words: str  # with {} for the value
    values: tuple = (True,)
    option: bool = False  # the name and the value go to prepare()
    group: str = ""  # a program has at most one habit of a group
    needs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()  # habits or groups
    engines: Collection[str] = ALL
    chance: float = 0.12
    may_refuse: Callable[[dict, str], bool] = lambda habits, engine: False


def on(*engines):
    return lambda habits, engine: engine in engines


def beside(*names):
    return lambda habits, engine: any(name in habits for name in names)


def scaler_may_be_refused(habits, engine):
    return engine in NO_WHOLE_GRADIENTS or "accumulate" in habits or {"fused", "max_grad_norm"} <= habits.keys()


def unprepared_may_be_refused(habits, engine):
    # Only a prepared optimizer can divide by the weights.
    return engine not in ("single", "ddp") or "weighted" in habits or any(HABITS[name].option for name in habits)


def fused_may_be_refused(habits, engine):
    return engine == "fsdp" and "adamw" not in habits  # torch has no fused SGD for DTensors


def reentrant_may_be_refused(habits, engine):
    return engine in NO_WHOLE_GRADIENTS and "two_forwards" in habits


HABITS = {
    # Options
    "accumulate": Habit("accumulate={}", (2, 3, 4), option=True, chance=0.6),
    "max_grad_norm": Habit("max_grad_norm={}", (0.2,), option=True, group="clipping"),
    "precision": Habit("precision={!r}", ("fp16",), option=True, group="scaling"),
    "activation_checkpointing": Habit("activation_checkpointing=True", option=True, group="recomputing", chance=0.2),
    "find_unused": Habit("find_unused=True", option=True, chance=0.05, may_refuse=on("zero3")),
    "offload": Habit(
        "offload={!r}",
        ("optimizer", "all"),
        option=True,
        needs=("sim",),
        engines=("fsdp", *ZERO),
        may_refuse=lambda habits, engine: habits["offload"] == "all" and engine in ("zero1", "zero2"),
    ),
    "reshard": Habit("reshard={!r}", ("backward", "step", "step"), option=True, engines=("fsdp",), chance=0.6),
    "reshard_mix": Habit(
        "plans reshard for its groups as {} in turn",
        tuple(itertools.permutations(("forward", "backward", "step"))),
        needs=("reshard",),
        engines=("fsdp",),
        chance=0.2,
    ),
    "sim": Habit("runs on simulated devices", excludes=("fused", "grad_scaler")),
    # Optimizers and schedulers. Without these it is SGD with momentum, at a constant rate.
    "adamw": Habit("uses AdamW", chance=0.3),
    "matrix_wise": Habit(
        "has an optimizer that needs whole tensors",
        excludes=("adamw", "fused", "closure_twice"),
        may_refuse=lambda habits, engine: engine in ZERO or "offload" in habits,
    ),
    "fused": Habit(
        "uses a fused optimizer",
        excludes=("freeze", "branch"),  # torch's fused SGD fails on a weight whose first gradient comes late
        chance=0.06,
        may_refuse=fused_may_be_refused,
    ),
    "unprepared": Habit(
        "never prepares its optimizer", excludes=("plateau",), chance=0.06, may_refuse=unprepared_may_be_refused
    ),
    "step_scheduler": Habit("steps a scheduler after every opt.step()", group="scheduler", chance=0.25),
    "epoch_scheduler": Habit("steps a scheduler after every epoch", group="scheduler"),
    "plateau": Habit("gives a plateau scheduler each rank's own metric", group="scheduler"),
    "closure": Habit(
        "steps with a closure", group="closures", chance=0.06, may_refuse=beside("accumulate", "precision")
    ),
    "closure_twice": Habit(
        "has an optimizer that calls its closure twice",
        group="closures",
        chance=0.06,
        may_refuse=beside("accumulate", "precision"),
    ),
    "ema": Habit("keeps an EMA", excludes=("new_head",)),
    # Gradients. Without these, opt.zero_grad() stands last.
    "zero_grad_at": Habit("calls zero_grad {}", ("first", "before backward"), chance=0.4),
    "zero_grad_on_model": Habit("calls zero_grad on the model", chance=0.25),
    "keep_grads": Habit("passes set_to_none=False", chance=0.2),
    "sw_clip": Habit("calls sw.clip_grad_norm_ at {}", (0.2,), group="clipping"),
    "torch_clip": Habit(
        "calls torch's clip_grad_norm_ at {} before real steps",
        (0.2,),
        group="clipping",
        may_refuse=on(*NO_WHOLE_GRADIENTS),
    ),
    "grad_scaler": Habit(
        "has its own GradScaler", group="scaling", excludes=("closures",), may_refuse=scaler_may_be_refused
    ),
    "weighted": Habit("weights each loss by its rows", chance=0.15),
    "empty": Habit(
        "has no rows on the last rank in batch {}, so a NaN mean", BATCHES, needs=("weighted",), chance=0.08
    ),
    "two_backwards": Habit("runs two backward passes for each opt.step()"),
    "two_forwards": Habit("runs two forward passes for each backward"),
    "no_sync": Habit("uses no_sync unless the step is real", needs=("accumulate",), chance=0.08),
    "hook": Habit("masks a gradient in a hook, set {} prepare()", ("before", "after")),
    "penalty": Habit("adds an L2 penalty to the loss", may_refuse=on("zero3")),
    "head_in_loop": Habit("applies the head's weight in the loop", chance=0.08, may_refuse=on("zero3")),
    # The loop
    "split": Habit("splits each batch into {} micro-batches", (2,)),
    "prefetch": Habit("prefetches the loader {} ahead", (1, 2)),
    "skip": Habit("skips batch {} before the forward", BATCHES),
    "nan": Habit("calls zero_grad and no step after a NaN in batch {}", BATCHES, excludes=("closures",)),
    "forward_fails": Habit("runs out of memory in the forward of batch {}", BATCHES, excludes=("closures",)),
    "backward_fails": Habit("runs out of memory in the backward of batch {}", BATCHES, excludes=("closures",)),
    "forward_fails_retry": Habit("tries the failed forward again", needs=("forward_fails",), chance=0.06),
    "backward_fails_retry": Habit("tries the failed backward again", needs=("backward_fails",), chance=0.06),
    "overflow": Habit(
        "overflows on the last rank in batch {}",
        BATCHES,
        needs=("precision",),
        excludes=("closures", "buffer", "empty"),
        chance=0.04,
    ),
    "evaluate": Habit("evaluates after every opt.step() under {}", ("no_grad", "inference_mode", "eval mode")),
    "evaluate_loader": Habit("evaluates on the training loader after batch {}", BATCHES),
    "spare_forward": Habit("runs a forward with no backward before batch {}", BATCHES),
    # The model
    "reentrant": Habit("checkpoints its blocks, reentrant", group="recomputing", may_refuse=reentrant_may_be_refused),
    "nonreentrant": Habit("checkpoints its blocks, not reentrant", group="recomputing"),
    "spectral_norm": Habit("has spectral norm"),
    "edit_in_forward": Habit("clamps a weight in its forward", chance=0.08, may_refuse=on("zero3")),
    "tied": Habit("ties two weights"),
    "unused": Habit("has an unused parameter"),
    "branch": Habit("has a layer that only some batches use", needs=("find_unused",), chance=0.08),
    "buffer": Habit("updates a buffer {}", ("in place", "through .data", "by assignment", "from None"), chance=0.2),
    "late_buffer": Habit("leaves the buffer alone in the first epoch", needs=("buffer",), chance=0.05),
    # Edits after prepare()
    "freeze": Habit("freezes a block after step {}, for two steps", (0, 1, 2)),
    "edit": Habit("edits a weight {} after each step", ("in place", "by row", "by mask"), may_refuse=on("zero3")),
    "edit_data": Habit("assigns to .data after each step", chance=0.08, may_refuse=on("zero3")),
    "edit_unsharded": Habit("edits a weight on rank 0 inside sw.unsharded after each step", chance=0.08),
    "anchor": Habit("moves towards another prepared model after each step", chance=0.08, may_refuse=on("zero3")),
    "new_head": Habit("replaces the head after step {}", (0, 1, 2), may_refuse=on("zero3")),
    "add_param_group": Habit("adds the head to the old optimizer", needs=("new_head",), chance=0.06),
    # The checkpoint
    "background": Habit("saves in the background", chance=0.2),
}
