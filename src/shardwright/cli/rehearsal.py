"""One run of `shardwright check`: the first steps of the user's script, with dropout off and its saves moved."""

import contextlib
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

import shardwright
from shardwright._compat.train_mode import turn_off_dropout, uses_batch_statistics
from shardwright.cli import drop_in, unread
from shardwright.cli.outputs import Outputs
from shardwright.cli.patches import around
from shardwright.cli.sharing import Devices
from shardwright.cli.standin import StandIn
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.layout import Layout
from shardwright.distributed.world import current_world, world_rank
from shardwright.engines import SINGLE
from shardwright.engines.base import all_engines
from shardwright.engines.full_tensors import gather_to_main
from shardwright.errors import ShardwrightError
from shardwright.imports import after_import
from shardwright.options import Options
from shardwright.paths import display_path
from shardwright.step.stepper import Stepper
from shardwright.step.window import Window

_LIBRARIES = ("shardwright.", "accelerate.", "transformers.")
_NOISE = 1e-4  # of the typical gradient; below it Adam's update follows rounding errors
_TOLERANCE = {True: 0.005, False: 0.1}  # of the largest update, in fp32 and in 16 bits


class Rehearsal:
    """Runs the script under the settings in `folder`, and leaves the verdict there.

    The run in one process is the *oracle*: it saves the parameters after each step, and later runs compare with them.
    Those go on until another step would begin, so that what the script does after the last one is seen to return.
    A difference ends them early, unless the oracle has doubts: it then proves nothing, while a later refusal would.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, json.loads((folder / "job.json").read_text())
        self.is_oracle = self.job["engine"] is None
        self.outputs = Outputs(folder / "saved")
        self.reads_size = False  # the script has asked its Accelerator for the number of ranks
        self.stand_in = StandIn(self.job["ranks"])  # only the oracle installs it
        self.layout = Layout()  # what the script has asked for, which the oracle leaves out
        self.steps = 0  # real ones, of all optimizers
        self.difference = ""  # the first, in a run that has gone on past it
        self.devices: dict[str, Any] | None = None  # the accelerators, if the script steps on one
        self.start: dict[Any, torch.Tensor] = {}
        self.noisy: dict[Any, torch.Tensor] = {}
        self.random: set[int] = set()
        self.remarks: dict[str, set[str]] = {"doubts": set(), "notes": set(), "hints": set()}

    def run(self) -> None:
        if shared := self.job.get("shared"):
            Devices(**shared).share(world_rank())
        self.patch()
        shardwright.seed(0)
        sys.argv = self.job["argv"]
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except ShardwrightError as error:
            self.end("refused", " ".join(str(error).split()))
        except SystemExit as error:
            if error.code:
                raise
        except OSError as error:
            if not (self.has_compared_all and self.outputs.folder.exists()):
                raise
            self.remarks["notes"].add(f"after the last step the script stopped, since its saves are moved: {error}")
        if self.is_oracle:
            self.end("equal")
        if not self.has_compared_all:
            ended = f"the script ended after {self.steps} steps, and took more in one process"
            self.end("differs", self.difference or ended)
        self.record("equal")  # and exits as the script would, so that a rank which waits for this one is told

    def patch(self) -> None:
        turn_off_dropout()
        around(importlib.import_module("shardwright.pipeline"), "resolve", self.with_engine)
        around(Stepper, "step", self.step)
        around(DataLoader, "__iter__", self.note_loader)
        around(shardwright.Accelerator, "prepare_data_loader", _in_one_order)
        _around_trainers_start(self.outputs.start_trainer)
        if self.is_oracle:
            self.stand_in.install()
            _around_trainers_start(self.stand_in.start_trainer)
            self.outputs.turn_off()
            around(Window, "allows_zero_grad", self.note_discard)
            around(Stepper, "expose_optim_shards", self.note_gradients)
            kind: Any = shardwright.Accelerator
            size = kind.num_processes.fget
            kind.num_processes = property(lambda accelerator: self.note_size(size(accelerator)))
        else:
            self.outputs.redirect()
        if self.job["drop_in"]:
            drop_in.install()
        else:
            unread.refuse_stock_accelerator("no engine can be checked")

    @property
    def has_compared_all(self) -> bool:
        return self.steps == self.job["steps"]

    def record(self, verdict: str, detail: str = "") -> None:
        result = {
            "verdict": verdict,
            "detail": detail,
            "steps": self.steps,
            "devices": self.devices,
            "reads_size": self.reads_size,
            "layout": asdict(self.layout),
            **{k: sorted(v) for k, v in self.remarks.items()},
        }
        if verdict == "equal" and self.difference:  # it stays in that file, which counts only if no rank fails later
            result |= {"verdict": "differs", "detail": self.difference}
        if world_rank() == 0 or verdict == "refused":
            draft = self.folder / f"draft-{world_rank()}"
            draft.write_text(json.dumps(result))
            with contextlib.suppress(FileExistsError):  # the first rank to end knows the cause
                os.link(draft, self.folder / ("equal.json" if verdict == "equal" else "fault.json"))
            draft.unlink()

    def end(self, verdict: str, detail: str = "") -> NoReturn:
        self.record(verdict, detail)
        os._exit(int(verdict == "refused"))  # not even the script's `finally` may save anything

    def with_engine(self, resolve: Any, arguments: Any, defaults: Any = None) -> Options:
        plain = {**arguments, "offload": None, "reshard": "auto", "shard_size": None, "comm_hook": None}
        if not self.is_oracle:
            return resolve({**plain, "engine": self.job["engine"], "zero_stage": self.job["stage"]}, defaults)
        self.follow_layout(resolve({**plain, "engine": "fsdp", "zero_stage": None}, defaults))
        alone = {"engine": SINGLE.engine, "zero_stage": None, "context_parallel": 1, "tensor_parallel": 1}
        return resolve(plain | alone, defaults)

    def follow_layout(self, options: Options) -> None:
        """Ranks that share a batch count once, so the oracle stands in for fewer."""
        asked, ranks = Layout(context=options.context_parallel, tensor=options.tensor_parallel), self.job["ranks"]
        if ranks % asked.group_size:
            raise ShardwrightError(f"{asked} does not divide {ranks} ranks.", f"Add --nproc {asked.group_size}.")
        if asked.group_size > 1:
            self.layout, self.stand_in.ranks = asked, ranks // asked.group_size

    def note_loader(self, iterate: Any, loader: Any) -> Any:
        caller = sys._getframe(2).f_globals["__name__"]
        if caller.startswith("accelerate."):
            with torch.random.fork_rng(devices=[]):  # each epoch draws a seed for its workers, which is no noise
                return iterate(loader)
        if not caller.startswith(_LIBRARIES):
            self.remarks["hints"].add(
                "a DataLoader was iterated that was not prepared, so all ranks get the same batches."
            )
        return iterate(loader)

    def note_size(self, size: int) -> int:
        self.reads_size |= not sys._getframe(2).f_globals["__name__"].startswith(_LIBRARIES)
        return size

    def note_discard(self, allows: Any, window: Window) -> Any:
        if window.unstepped is not None:
            self.remarks["doubts"].add(
                "the script drops some batches after their backward pass. One process takes the ranks' batches in turn "
                "and drops others, so the comparison is meaningless unless it came out equal."
            )
        return allows(window)

    def note_gradients(self, update: Any, stepper: Stepper, *args: Any) -> Any:
        found = {
            w: g.detach().float().cpu()
            for w in stepper.window.params
            if (g := w.tensor.grad) is not None and not g.is_sparse
        }
        typical = (sum(g.square().sum() for g in found.values()) / max(sum(map(torch.numel, found.values())), 1)) ** 0.5
        for info, gradient in found.items():
            self.noisy[info] = ((gradient != 0) & (gradient.abs() < _NOISE * typical)) | self.noisy.get(info, False)
        return update(stepper, *args)

    def step(self, step: Any, stepper: Stepper, *args: Any) -> Any:
        if self.has_compared_all:
            current_world().control.barrier("the step after the last that `check` compares")
            self.end("equal")
        infos = [info for info in stepper.window.params if info.trains]
        if self.is_oracle:
            self.look_for_doubts()
            if (device := stepper.window.mesh.device).type != "cpu":
                self.devices = asdict(Devices.like(device))
            self.start |= {w: w.tensor.detach().to("cpu", copy=True) for w in infos if w not in self.start}
        with self.at_the_oracles_rates(stepper):
            result = step(stepper, *args)
        if not stepper.window.stepped:
            return result
        self.steps += 1
        file = self.folder / f"step-{self.steps}.pt"
        values: list[Any] = [gather_to_main(info) for info in infos]
        difference = ""
        if self.is_oracle:
            pairs = list(zip(infos, values, strict=True))
            moved = max((_size(value - self.start[info]) for info, value in pairs), default=0.0)
            torch.save(
                [moved, [v.masked_fill(self.noisy[w], torch.nan) if w in self.noisy else v for w, v in pairs]], file
            )
        elif current_world().is_main:
            exact = stepper.window.options.precision in ("auto", "fp32") and all(w.dtype.itemsize > 2 for w in infos)
            moved, expected = torch.load(file, weights_only=True)
            difference = _first_difference(infos, values, moved, expected, _TOLERANCE[exact])
        if difference := current_world().control.broadcast(difference):
            self.difference = self.difference or f"at step {self.steps}, {difference}"
            if not self.job["has_doubts"]:
                self.end("differs", self.difference)
        if self.is_oracle and self.has_compared_all:
            self.end("equal")
        return result

    @contextlib.contextmanager
    def at_the_oracles_rates(self, stepper: Stepper) -> Iterator[None]:
        """A script that scales its schedule by `num_processes`, as accelerate asks, has other rates in one process."""
        file = self.folder / f"rates-{self.steps + 1}.json"
        groups = [group for group in stepper.optimizer.param_groups if isinstance(group.get("lr"), float)]
        own = rates = [group["lr"] for group in groups]
        if self.is_oracle:
            file.write_text(json.dumps(own))
        elif self.job["reads_size"] and stepper.window.will_step:
            rates = json.loads(file.read_text())
        if rates == own:
            yield
            return
        self.remarks["notes"].add(
            "the script reads num_processes, and has other learning rates on several ranks. All runs took those of "
            "one process, so its schedule was not checked."
        )
        _set_rates(groups, rates)
        yield
        _set_rates(groups, own)

    def look_for_doubts(self) -> None:
        streams = rng.capture(current_world().device)
        self.random.add(
            digest([v.tolist() if isinstance(v, torch.Tensor) else (v[1][-1], v[2]) for v in streams.values()])
        )
        if len(self.random) > 1 and not self.remarks["hints"]:
            self.remarks["doubts"].add(
                "the script draws random numbers in its loop. Each rank has its own, so the comparison is meaningless "
                "unless it came out equal."
            )
        for engine in all_engines:
            if any(uses_batch_statistics(m) for m in engine.module.modules()):
                synchronized = engine.options.sync_batchnorm
                self.remarks["doubts" if synchronized else "notes"].add(
                    "synchronized batch statistics span several micro-batches, so the comparison is meaningless."
                    if synchronized
                    else "batch statistics are per micro-batch. Comparing running statistics, or with one large batch, "
                    "would be meaningless, so only weights are compared."
                )


def _around_trainers_start(wrapper: Callable[..., None]) -> None:
    """Must come before `drop_in.install`, to find the stock class, whose `__init__` every Trainer runs."""
    after_import("transformers.trainer", lambda module: around(module.Trainer, "__init__", wrapper))


def _set_rates(groups: list[dict[str, Any]], rates: list[float]) -> None:
    for group, rate in zip(groups, rates, strict=False):
        group["lr"] = rate


def _in_one_order(prepare: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Left to itself, accelerate shuffles otherwise in one process than in several."""
    vars(accelerator.dataloader_config).update(use_seedable_sampler=True, data_seed=0)
    return prepare(accelerator, *args, **kwargs)


def _size(tensor: torch.Tensor) -> float:
    return float(tensor.float().nan_to_num().square().mean().sqrt()) if tensor.numel() else 0.0


def _first_difference(infos: list[Any], values: list[Any], moved: float, expected: list[Any], tolerance: float) -> str:
    if [value.shape for value in values] != [value.shape for value in expected]:
        return "the optimizer holds other weights"
    for info, value, wanted in zip(infos, values, expected, strict=True):
        error, rounding = _size(value - wanted), _size(wanted) * torch.finfo(wanted.dtype).eps
        if error > tolerance * moved + rounding or (value.isnan() & ~wanted.isnan()).any():
            return f"{display_path(info.path)} is off by {error:.1e}, where updates are {moved:.1e}"
    return ""


if __name__ == "__main__":
    Rehearsal(Path(sys.argv[1])).run()
