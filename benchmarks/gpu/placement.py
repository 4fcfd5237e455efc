"""Times weights on their way from the host to one device, against a copy of as many bytes from pinned memory.

A contender is a function that does what is not timed, and returns the work that is. The work returns the placed
tensors by name.
"""

import gc
import itertools
import math
import tempfile
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import shardwright as sw
from benchmarks.contenders import accelerator
from benchmarks.gpu.results import LIMIT, PLACEMENT_TARGET, judged
from benchmarks.gpu.weights import Weights
from benchmarks.timing import against, in_turns, seconds
from shardwright.distributed.world import world_alone
from shardwright.engines import ENGINES
from shardwright.loading.place import stage, transfer_settings
from shardwright.loading.transfer import MIB, Settings
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import survey

BF16, FP32 = torch.bfloat16, torch.float32
NAMES = {BF16: "bf16", FP32: "fp32"}
RANKS = 8  # of the FSDP job whose first rank's share is placed
RIVALS = ("plain .to()", "accelerate")


class Case:
    """One placement: the weights, from memory or from `folder`, as `dtype`, for the first of `ranks` ranks."""

    def __init__(self, weights, dtype, ranks=1, folder=None):
        self.weights, self.dtype, self.ranks, self.folder = weights, dtype, ranks, folder
        self.world = world_alone("auto", ranks)
        self.device = self.world.device
        self.nbytes = sum(weights.sizes.values()) // ranks * dtype.itemsize
        self.options = {
            "engine": "fsdp" if ranks > 1 else "single",
            "precision": "bf16-true" if dtype == BF16 else "fp32",
            "weights": str(folder) if folder else None,
        }
        self.plan = make_plan([survey(self.model(), {})], [], sw.Options(**self.options), self.world, ENGINES, False)

    def model(self):
        return self.weights.meta_model() if self.folder else self.weights.model()

    def describe(self):
        dtypes = " → ".join(dict.fromkeys([NAMES[self.weights.dtype], NAMES[self.dtype]]))
        return {
            "shape": self.weights.shape,
            "dtypes": dtypes,
            "ranks": self.ranks,
            "source": "files" if self.folder else "memory",
            "bytes": self.nbytes,
            "settings": asdict(transfer_settings(self.plan.models[0], self.plan)),
        }

    def staging(self, settings=None):
        def work():
            staged = stage(self.plan.models[0], self.plan, settings)
            return {info.fqn: value for info, value in staged.items()}

        return work

    def first_call(self):
        """With nothing cached, so that the driver allocates both the device's memory and the pinned buffers."""
        torch.accelerator.empty_cache()
        if empty := getattr(torch._C, "_host_emptyCache", None):
            empty()
        return self.staging()

    def whole_prepare(self):
        model = self.model()
        return lambda: dict(sw.prepare(model, **self.options).named_parameters())

    def plain(self):
        def work():
            files = sorted(self.folder.glob("*.safetensors")) if self.folder else None
            return {
                name: tensor[: len(tensor) // self.ranks].to(self.device, self.dtype)
                for tensors in (map(load_file, files) if files else [self.weights.tensors])
                for name, tensor in tensors.items()
            }

        return work

    def with_accelerate(self):
        from accelerate import load_checkpoint_in_model

        model, made = self.model(), accelerator("single")

        def from_memory():
            prepared = made.prepare(model.to(self.dtype))
            made._models.clear()  # or it outlives the round
            return dict(prepared.named_parameters())

        def from_files():
            with _files_reach_simulated_devices() if self.device.type == "sim" else nullcontext():
                load_checkpoint_in_model(model, str(self.folder), {"": self.device.index}, dtype=self.dtype)
            return dict(model.named_parameters())

        return from_files if self.folder else from_memory

    def sample(self, name, contender):
        """The seconds of one checked run."""
        gc.collect()
        # The allocator then holds the memory for every contender alike, and no earlier result lies in it.
        sizes = [size // self.ranks for size in self.weights.sizes.values()]
        poison = [torch.full((size,), math.nan, dtype=self.dtype, device=self.device) for size in sizes]
        del poison
        duration, placed = seconds(contender())
        self.weights.check(name, placed, self.device, self.dtype, self.ranks)
        return duration

    def limit(self):
        """The measure of the pinned copy. A gigabyte is far more than any cache holds, and is sent repeatedly."""
        size = min(self.nbytes, 1024 * MIB)
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(7)
        target = torch.empty(size, dtype=torch.uint8, device=self.device)
        lengths = [min(size, self.nbytes - start) for start in range(0, self.nbytes, size)]
        copies = [(target[:length], pinned[:length]) for length in lengths]

        def measure():
            target.zero_()
            duration, _ = seconds(lambda: [to.copy_(part, non_blocking=True) for to, part in copies])
            if not target.eq(7).all():
                raise AssertionError("the pinned copy did not arrive")
            return duration

        return measure


def _files_reach_simulated_devices():
    """safetensors takes a device's index to mean CUDA."""

    def load(file, device):
        return {name: tensor.to(device) for name, tensor in load_file(file).items()}

    return mock.patch("accelerate.utils.modeling.safe_load_file", load)


def compare(case, tiny):
    contenders = {"shardwright": case.staging, "first call": case.first_call, "plain .to()": case.plain}
    if case.ranks == 1:  # for a share, these two would need the other ranks
        contenders |= {"prepare()": case.whole_prepare, "accelerate": case.with_accelerate}
    measures, failed = {LIMIT: case.limit()}, {}
    measures[LIMIT]()
    for name, contender in contenders.items():
        try:
            case.sample(name, contender)  # the warm-up
            measures[name] = partial(case.sample, name, contender)
        except Exception as error:
            if name not in RIVALS:
                raise
            traceback.print_exc()  # another library's failure is reported, and does not cost the other figures
            failed[name] = type(error).__name__
    samples = in_turns(measures, 1 if tiny else 9, warm_up=0, budget=6)
    return {**case.describe(), **judged(samples, LIMIT, PLACEMENT_TARGET), "failed": failed}


@contextmanager
def in_files(weights):
    with tempfile.TemporaryDirectory() as folder:
        weights.move_to_files(Path(folder))
        yield Path(folder)


def from_memory(shapes, tiny):
    """Yields a row for each case, as do the other parts."""
    for shape, stored in itertools.product(shapes, (BF16, FP32)):
        weights = Weights(shape, stored)
        for ranks in (1, RANKS):
            yield compare(Case(weights, BF16, ranks), tiny)
        del weights
        gc.collect()


def from_files(shapes, tiny):
    """The files are in the page cache, and every run opens them anew."""
    for shape in shapes:
        weights = Weights(shape, BF16)
        with in_files(weights) as folder:
            for dtype, ranks in ((BF16, 1), (BF16, RANKS), (FP32, 1)):
                yield compare(Case(weights, dtype, ranks, folder), tiny)


def sweep(shapes, tiny):
    threads, sizes = ((0, 2), (1 << 14,)) if tiny else ((0, 4, 8, 12, 14, 16), (2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB))
    grid = [Settings(threads=count, buffer_bytes=size) for count, size in itertools.product(threads, sizes)]
    yield _sweep(Case(Weights(shapes[0], FP32), BF16), grid, tiny)
    weights = Weights(shapes[0], BF16)
    yield _sweep(Case(weights, BF16), grid, tiny)
    with in_files(weights) as folder:
        read = [replace(settings, read_files=True) for settings in grid if settings.threads]
        mapped = [settings for settings in grid if tiny or settings.buffer_bytes == 4 * MIB]
        yield _sweep(Case(weights, BF16, folder=folder), read + mapped, tiny)


def _sweep(case, grid, tiny):
    measures = {settings: partial(case.sample, settings, partial(case.staging, settings)) for settings in grid}
    figures = against(in_turns({LIMIT: case.limit(), **measures}, 1 if tiny else 3), LIMIT)
    return {**case.describe(), LIMIT: figures[LIMIT], "grid": [{**asdict(each), **figures[each]} for each in grid]}
