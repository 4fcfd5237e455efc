"""A small job for tests of launchers. It writes `rank-N.json` into its folder, and does what the flags say."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import shardwright as sw
from harness.oracle import build, sgd
from zoo.plain import Net, samples

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("folder", type=Path)
parser.add_argument(
    "--fault", choices=["raise", "kill", "kill once", "kill unnoticed", "slow", "stall", "stop", "leave"]
)
parser.add_argument("--own-group", action="store_true")
parser.add_argument("--culprit", type=int, default=1)


def main(arguments):
    flags, _ = parser.parse_known_args(arguments)
    model = build(Net)
    if flags.own_group:
        torch.distributed.init_process_group("gloo")
    here = sw.world()
    model, opt, loader = sw.prepare(model, sgd(model), DataLoader(samples(24), 4 // here.size))
    resumed = sw.load(flags.folder / "run", model, opt, loader, missing_ok=True) is not None
    for batch in loader:
        model(**batch).backward()
        opt.step()
        opt.zero_grad()
        stop = here.should_stop()
        sw.save(flags.folder / "run", model, opt, loader)
        (flags.folder / f"pid-{here.rank}").write_text(str(os.getpid()))
        if stop:
            break
        if flags.fault == "slow" and not resumed:
            time.sleep(2)
        if opt.steps == 2 and flags.fault in ("stall", "stop"):
            sw.world(timeout=3)
        if opt.steps == 2 and flags.fault == "kill unnoticed" and not resumed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            here.barrier()
            time.sleep(0.2 if here.rank == flags.culprit else 130)  # as under NCCL, the others do not crash
            os.kill(os.getpid(), signal.SIGKILL)
        if here.rank == flags.culprit and opt.steps == 2:
            if flags.fault == "stall":
                time.sleep(60)
            if flags.fault == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            if flags.fault == "leave":
                return
            if flags.fault == "raise":
                raise ValueError("the data is bad")
            if flags.fault == "kill" or (flags.fault == "kill once" and not resumed):
                os.kill(os.getpid(), signal.SIGKILL)
    facts = {"size": here.size, "local_rank": here.local_rank, "steps": opt.steps, "resumed": resumed}
    facts |= {"arguments": arguments, "threads": torch.get_num_threads(), "class": type(model).__name__}
    facts["restarts"] = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    facts["weights"] = {key: value.tolist() for key, value in sw.state_dict(model).items()}
    (flags.folder / f"rank-{here.rank}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if not word.startswith("--local_rank")])
