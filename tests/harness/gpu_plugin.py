"""The pytest plugin behind `make test-gpu`. docs/gpu-tests.md describes it."""

import collections
import importlib.util
import os
import sys
import time
from pathlib import Path

import pytest
import torch

from harness import ENGINES, gpu_order, gpus, ranks
from harness.gpu_results import Results
from harness.gpus import GPU, GPU_ALONE, NOT_REACHED
from harness.programs import ROOT
from shardwright.cli.sharing import use_loopback


def pytest_addoption(parser):
    add = parser.getgroup("gpu", "cases on a GPU").addoption
    add("--real-devices", action="store_true", help="run only the cases on CUDA devices")
    add("--rehearse-gpu", action="store_true", help="run those cases with one simulated device for the GPU")
    add("--part", type=int, help="run only this part, from 1 (default: all)")
    add("--budget", type=float, default=450, help="seconds after which the rest of a part is not reached")
    add("--share-by", choices=["gloo"], help="share a GPU by this backend, and do not try NCCL")
    add("--results", type=Path, default=ROOT / "results", help="the folder of the results file")


def pytest_configure(config):
    gpus.settings.rehearsal, gpus.settings.backend = config.option.rehearse_gpu, config.option.share_by
    if not (config.option.real_devices or config.option.rehearse_gpu):
        if config.option.part is not None:
            raise pytest.UsageError("--part needs --real-devices or --rehearse-gpu")
        return
    if not gpus.devices().count:
        raise pytest.UsageError("--real-devices: torch finds no CUDA device. ARGS=--rehearse-gpu needs none")
    if config.getoption("numprocesses", None):
        raise pytest.UsageError("the GPU cases keep one clock and one results file: leave out -n")
    use_loopback()
    config.pluginmanager.register(GpuRun(config))


def _param(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def on_gpu(item):
    return _param(item, "device") in (GPU, GPU_ALONE)


def _absent_package(item):
    package = ENGINES.get(_param(item, "engine"), {}).get("engine")
    return package if package in ("deepspeed", "fairscale") and not importlib.util.find_spec(package) else None


def _is_repeat(item):
    return _param(item, "device") == GPU_ALONE and _param(item, "engine") == "single"


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not on_gpu(item) or (gpus.devices().count and not _is_repeat(item))]


def first_use(job):
    """Runs on a rank. Loads cuBLAS and cuDNN, which from a cold disk could outlast a case's timeout."""
    sys.path.insert(0, str(ROOT))  # other packages install a `benchmarks` too
    from benchmarks.machine import describe

    images = torch.ones(1, 1, 2, 2, device=job.device)
    assert torch.conv2d(images @ images, images).item() == 8
    return describe()


class GpuRun:
    def __init__(self, config):
        self.config, self.part, self.results = config, None, None
        self.part_began = time.monotonic()  # the first part also pays for collection and the probes
        self.chosen = []

    def say(self, text):
        self.config.get_terminal_writer().line(text)
        self.config.get_terminal_writer().flush()

    @pytest.hookimpl(tryfirst=True)  # before -k and -m, so that a case is in the same part whatever is selected
    def pytest_collection_modifyitems(self, items):
        cases = [item for item in items if on_gpu(item) and not _is_repeat(item)]
        self.absent = sorted({package for item in cases if (package := _absent_package(item))})
        self.parts = gpu_order.in_parts(item for item in cases if not _absent_package(item))
        self.part_of = {item: number for number, part in enumerate(self.parts, 1) for item in part}
        wanted = self.config.option.part
        if wanted is not None and not 1 <= wanted <= len(self.parts):
            raise pytest.UsageError(f"there is no part {wanted}: the parts are 1 to {len(self.parts)}")
        items[:] = [item for item, number in self.part_of.items() if wanted in (None, number)]

    def pytest_report_collectionfinish(self):
        for number, part in enumerate(self.parts, 1):
            topics = ", ".join(dict.fromkeys(map(gpu_order.topic_of, part)))
            yield f"part {number} of {len(self.parts)}: {len(part)} cases ({topics})"
        if self.absent:
            yield f"not installed, so left out: {', '.join(self.absent)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if self.config.option.collectonly or session.testsfailed or not session.items:
            return
        if gpus.settings.rehearsal:
            self.prepare_rehearsal()
        self.sharing = "no case has more ranks than there are GPUs, so none is shared"
        if max(map(gpu_order.ranks_of, session.items)) > gpus.devices().count:
            self.sharing = gpus.sharing()[1]
        self.say(self.sharing)
        self.open_results(self.describe_machine())
        # A part that ran out of time goes on where it stopped.
        session.items.sort(key=lambda item: (self.part_of[item], self.results.is_reached(item.nodeid)))
        self.chosen = list(session.items)

    def prepare_rehearsal(self):
        os.environ["SIMGPU_DEVICES"] = "1"
        try:
            ranks.require("sim")  # compiles it, which the probe has no time for
        except (pytest.skip.Exception, pytest.fail.Exception) as reason:
            pytest.exit(str(reason), pytest.ExitCode.USAGE_ERROR)

    def describe_machine(self):
        def attempt():
            return ranks.run_on_ranks(first_use, 1, "single", GPU, None, fresh=True, timeout=150)[0]

        try:
            return attempt()
        except pytest.fail.Exception as failure:
            self.say(f"a forked rank cannot use the GPU, so ranks are spawned, which is slower:\n{failure}")
        ranks.stop_forking()
        try:
            return attempt()
        except pytest.fail.Exception as failure:
            pytest.exit(f"the GPU does not work: {failure}", pytest.ExitCode.TESTS_FAILED)

    def open_results(self, machine):
        name = "test-gpu-rehearsal.json" if gpus.settings.rehearsal else "test-gpu.json"
        self.results = results = Results(self.config.option.results / name, machine)
        if results.set_aside:
            self.say(f"the earlier results are of other code or another machine, and are now {results.set_aside}")
        results.data["not_installed"] = self.absent
        results.data["all_files"] |= self.config.args_source == pytest.Config.ArgsSource.TESTPATHS
        results.data["sharing"] = sorted({*results.data["sharing"], self.sharing})
        for item, number in self.part_of.items():
            results.expect(item.nodeid, part=number, topic=gpu_order.topic_of(item))
        results.write()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self.part_of[item] != self.part:
            began = self.part_began if self.part is None else time.monotonic()
            self.part, gpus.settings.deadline = self.part_of[item], began + self.config.option.budget
        gpus.require_time()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.passed and report.when != "call":
            return report
        reason = report.longreprtext
        if isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason != NOT_REACHED:
            facts = {"outcome": report.outcome, "reason": reason[-2000:], "seconds": round(report.duration, 2)}
            self.results.expect(item.nodeid, ran=_way(gpu_order.ranks_of(item)), **facts)
            if time.monotonic() - self.results.written_at > 5:  # in case the run is killed
                self.results.write()
        return report

    def not_reached(self):
        return [item for item in self.chosen if not self.results.is_reached(item.nodeid)]

    def pytest_sessionfinish(self, session):
        if self.results is not None:
            self.results.write()
        if session.exitstatus == pytest.ExitCode.OK and self.not_reached():
            session.exitstatus = pytest.ExitCode.INTERRUPTED

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # after pytest's own list of failures, where it is seen
    def pytest_terminal_summary(self, terminalreporter):
        yield
        if self.results is None:
            return
        terminalreporter.section("GPU cases")
        self.say(self.sharing)
        left = collections.Counter((self.part_of[item], item.nodeid.partition("::")[0]) for item in self.not_reached())
        for (number, file), count in left.items():
            self.say(f"{NOT_REACHED} in part {number}: {count} of {file}")
        if left:
            self.say("Run the part again, and it begins with those.")
        self.say(self.results.statement())
        self.say(f"results: {self.results.file}")


def _way(size):
    if size == 1:
        return "at one rank"
    shared = gpus.shared_by(size)
    return f"on ranks that share a device over {shared.backend}" if shared else "on a device for each rank"
