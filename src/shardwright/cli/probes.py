"""The questions that `doctor` asks. Each runs in a process of its own, where it may crash or hang."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

ANSWER = "shardwright-answer "


def devices() -> dict[str, Any]:
    import torch

    from shardwright.distributed.device import capacity, choose_device

    choice = choose_device("auto", 0)
    found = []
    for index in range(torch.accelerator.device_count() if choice.device.type != "cpu" else 1):
        device = torch.device(choice.device.type, index)
        name = getattr(torch.get_device_module(device), "get_device_name", lambda _: "")(index)
        found.append(
            {
                "device": "cpu" if device.type == "cpu" else str(device),
                "name": name,
                "memory": capacity(device),
            }
        )
    built = torch.accelerator.current_accelerator()
    facts = {"auto": choice.device.type, "reason": choice.reason, "broken": choice.broken}
    return {**facts, "devices": found, "built_for": built.type if built else "cpu"}


def launcher() -> dict[str, Any]:
    from shardwright.distributed.launcher import read_launch
    from shardwright.options import resolve

    resolve({})
    return asdict(read_launch())


def module(name: str) -> dict[str, Any]:
    importlib.import_module(name)
    return {}


def deepspeed() -> dict[str, Any]:
    return {"believes": importlib.import_module("deepspeed.accelerator").get_accelerator().device_name()}


def compatibility() -> dict[str, Any]:
    from shardwright.versions import check_all_installed

    return {"failures": check_all_installed()}


def step(*engines: str) -> dict[str, Any]:
    """Runs an all-reduce, and one step on each engine against the same step in plain PyTorch."""
    import torch

    import shardwright as sw

    world = sw.world(timeout=60)
    total = torch.ones(1, device=world.device)
    torch.distributed.all_reduce(total, group=world.group)
    results = {"all-reduce": "" if total.item() == world.size else f"the sum of {world.size} ones was {total.item()}"}

    def stepped(rows: slice, **options: Any) -> dict[str, Any]:
        torch.manual_seed(0)
        model, data = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(world.size, 8)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        model, opt = sw.prepare(model, opt, **options) if options else (model, opt)
        model(data[rows]).square().mean().backward()
        opt.step()
        return sw.state_dict(model)

    for engine in engines:
        try:
            actual, expected = stepped(slice(world.rank, world.rank + 1), engine=engine), stepped(slice(None))
            same = all(torch.allclose(actual[key], value, atol=1e-3) for key, value in expected.items())
            results[engine] = "" if same else "its step gave other weights than plain PyTorch"
        except Exception as error:
            results[engine] = f"{type(error).__name__}: {error}"
    return results


def main(question: str, *arguments: str) -> None:
    questions: list[Callable[..., Any]] = [devices, launcher, module, deepspeed, compatibility, step]
    try:
        answer = next(ask for ask in questions if ask.__name__ == question)(*arguments)
    except Exception as error:
        if question == "step":  # the launcher knows which rank failed first
            raise
        answer = {"error": f"{type(error).__name__}: {error}"}
    if question != "step" or os.environ["RANK"] == "0":
        print(f"\n{ANSWER}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    sys.path[0] = os.getcwd()  # and not this folder, whose modules could hide others
    main(*sys.argv[1:])
