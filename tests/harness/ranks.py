"""Starts ranks, hands them a function, and turns a hang into a failure."""

import atexit
import faulthandler
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from harness import gpus
from harness.gpus import GPU, cuda_devices

TESTS = Path(__file__).parents[1]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness.warm"])
_pools = {}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def _why_no_sim():
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "the simulated devices need a C++ compiler"
    if cuda_devices():
        return "the simulated devices need a CPU build of torch"
    built = subprocess.run([sys.executable, "-c", "import simgpu"], cwd=TESTS, capture_output=True, text=True)
    return f"the simulated devices did not build:\n{built.stderr[-2000:]}" if built.returncode else ""


def stop_forking():
    """Starts every later rank from nothing, which takes seconds each."""
    global _context
    _context = multiprocessing.get_context("spawn")


def require(device, ranks=1):
    if device == "sim" and _why_no_sim():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(_why_no_sim())
    if device == GPU:
        gpus.require(ranks)


def run_on_ranks(body, ranks, engine, device, folder, *, fresh=False, timeout=60, env=None, **arguments):
    """Returns each rank's result. `body` is a module-level function, and gets a `Job`."""
    require(device, ranks)
    key = (ranks, device)
    pool = Pool(ranks, device, env) if fresh or env else _pools.pop(key, None) or Pool(ranks, device, None)
    body = inspect.unwrap(body)
    arguments = {name: _Named(value) if _is_of_a_test(value) else value for name, value in arguments.items()}
    try:
        results = pool.run((_Named(body), engine, folder, arguments), timeout)
    except BaseException:
        pool.end()
        raise
    if fresh or env:
        pool.end()
    else:
        _pools[key] = pool
    return results


def _is_of_a_test(value):
    return (inspect.isfunction(value) or inspect.isclass(value)) and "test_" in value.__module__


class _Named:
    """A function or class of a test file, which pytest imports under a name that no other process knows."""

    def __init__(self, thing):
        self.file, self.name = sys.modules[thing.__module__].__file__, thing.__name__

    def find(self):
        name = "ranks_" + "_".join(Path(self.file).with_suffix("").parts[-2:])
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, self.file)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        found = getattr(sys.modules[name], self.name)
        return inspect.unwrap(found) if inspect.isfunction(found) else found


class Pool:
    def __init__(self, ranks, device, env):
        self.logs = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        port, shared, visible = free_port(), None, max(ranks, 2)
        if device == GPU:
            shared, visible, device = gpus.shared_by(ranks), gpus.devices().count, gpus.devices().type
        for rank in range(ranks):
            ours, theirs = _context.Pipe()
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "SIMGPU_DEVICES": visible, **(env or {})}
            process = _context.Process(target=_serve, args=(theirs, variables, device, shared, self.log(rank)))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def log(self, rank):
        return Path(self.logs.name, f"{rank}.log")

    def run(self, task, timeout):
        for pipe in self.pipes:
            pipe.send(task)
        answers, deadline = {}, time.monotonic() + min(timeout, gpus.seconds_left())
        while len(answers) < len(self.pipes) and (left := deadline - time.monotonic()) > 0:
            for pipe in wait([p for rank, p in enumerate(self.pipes) if rank not in answers], left):
                try:
                    answer = pipe.recv()
                except (EOFError, ConnectionError):
                    answer = ("died", "")
                answers[self.pipes.index(pipe)] = answer
                if answer[0] not in ("done", "skipped"):
                    deadline = min(deadline, time.monotonic() + 1)  # its peers may wait for it for ever
        for state, text in answers.values():
            if state == "left out":  # what the other ranks say follows from it
                pytest.skip(text)
        failures = [
            f"rank {rank} {state}\n{text}" for rank, (state, text) in answers.items() if state in ("failed", "died")
        ]
        if hung := [rank for rank in range(len(self.pipes)) if rank not in answers] * (not failures):
            gpus.require_time()
            for rank in hung:
                os.kill(self.processes[rank].pid, signal.SIGUSR2)  # prints its stack
            time.sleep(0.5)
            failures = [f"ranks {hung} hung for {timeout} s"]
        if failures:
            for rank in range(len(self.pipes)):
                print(f"--- output of rank {rank}\n{self.log(rank).read_text()[-6000:]}")
            pytest.fail(failures[0], pytrace=False)
        for state, text in answers.values():
            if state == "skipped":
                pytest.skip(text)
        return [answers[rank][1] for rank in range(len(self.pipes))]

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.logs.cleanup()


@atexit.register
def end_all():
    while _pools:
        _pools.popitem()[1].end()


def _take_races():
    return sys.modules["simgpu"].take_races() if "simgpu" in sys.modules else []


def _serve(pipe, variables, device, shared, log):
    os.environ.update({name: str(value) for name, value in variables.items()})
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    import torch
    import torch.nn.functional as F

    from harness.job import Job
    from harness.warm import add_devices
    from shardwright.distributed.layout import set_layout

    add_devices(device)
    if shared:
        shared.share(int(os.environ["RANK"]))
    gc.freeze()
    linear, seed = F.linear, 1000 + int(os.environ.get("RANK") or 0)
    while True:
        body, engine, folder, arguments = pipe.recv()
        os.ftruncate(output, 0)
        torch.default_generator.manual_seed(seed)  # whatever test came before
        try:
            arguments = {name: v.find() if isinstance(v, _Named) else v for name, v in arguments.items()}
            with warnings.catch_warnings():
                answer = "done", body.find()(Job(engine, device, folder), **arguments)
            assert not (races := _take_races()), f"something caught this error: {races[0]}"
        except pytest.skip.Exception as reason:
            answer = "skipped", str(reason)
        except BaseException as error:
            answer = "failed", traceback.format_exc()
            if shared and str(error).startswith("gloo cannot run"):
                answer = "left out", str(error).partition("\n")[0]
        set_layout(None)
        F.linear = linear  # a stock ZeRO-3 engine replaces it for the whole process
        sys.stdout.flush(), sys.stderr.flush()
        gc.collect()
        gc.freeze()  # later collections need not scan what this test has imported and cached
        pipe.send(answer)
