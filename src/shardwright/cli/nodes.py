"""Works out the shape of a job from flags, a config file, SLURM and the machine."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.distributed.launcher import first_slurm_host, in_slurm_step, job_port, under_mpirun
from shardwright.errors import ShardwrightError, plural
from shardwright.options import values
from shardwright.options.document import Entry

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Shape:
    """How many nodes and ranks a job has, and where its nodes find each other."""

    nproc: int
    nnodes: int = 1
    node_rank: int | None = 0  # None: the nodes are numbered as they arrive
    host: str = "127.0.0.1"
    port: int = 0


def shape_of(chosen: argparse.Namespace, config: Mapping[str, Entry], device: str, env: Mapping[str, str]) -> Shape:
    slurm = _from_slurm(env)

    def first(flag: Any, name: str, key: str, check: values.Check) -> Any:
        if flag is not None:
            return check(f"--{name.replace('_', '-')}", flag)
        return slurm[name] if name in slurm else config[key].checked(check) if key in config else None

    nnodes = first(chosen.nnodes, "nnodes", "num_machines", values.count) or 1
    node_rank = first(chosen.node_rank, "node_rank", "machine_rank", values.size)
    if chosen.nproc is not None:
        nproc = values.count("--nproc", chosen.nproc)
    elif "num_processes" in config and config["num_processes"].text != "-1":
        nproc = max(config["num_processes"].checked(values.count) // nnodes, 1)
    else:
        nproc = 1 if device == "cpu" else torch.accelerator.device_count() or 1
    if nnodes == 1 and (chosen.nnodes is not None and chosen.node_rank is None):
        node_rank = 0
    if (node_rank or 0) >= nnodes:
        raise ShardwrightError(f"--node-rank {node_rank} contradicts --nnodes {nnodes}.", "Nodes count from 0.")
    endpoint = chosen.rdzv_endpoint or (nnodes > 1 and (slurm.get("endpoint") or _configured_endpoint(config)))
    if nnodes > 1 and not endpoint:
        raise ShardwrightError(f"{nnodes} nodes need a place to meet.", "Pass --rdzv-endpoint HOST:PORT, of node 0.")
    host, port = _split(endpoint) if endpoint else ("", 0)
    return Shape(nproc, port=port) if nnodes == 1 else Shape(nproc, nnodes, node_rank, host, port)


def _from_slurm(env: Mapping[str, str]) -> dict[str, Any]:
    if not in_slurm_step(env) or under_mpirun(env):
        return {}
    nodes = values.count("SLURM_STEP_NUM_NODES", env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
    tasks = values.count("SLURM_STEP_NUM_TASKS", env.get("SLURM_STEP_NUM_TASKS", nodes))
    if tasks > nodes:
        raise ShardwrightError(
            f"srun started {tasks} launchers on {nodes} {plural('node', nodes)}, and each would start all ranks.",
            "Use `srun --ntasks-per-node=1 shardwright launch ...`, or `srun python script.py` with a task a device.",
        )
    host = env.get("MASTER_ADDR") or first_slurm_host(env)
    endpoint = f"{host}:{env.get('MASTER_PORT') or job_port(env)}" if host else None
    return {"nnodes": nodes, "node_rank": values.size("SLURM_NODEID", env.get("SLURM_NODEID", 0)), "endpoint": endpoint}


def _configured_endpoint(config: Mapping[str, Entry]) -> str | None:
    port = config["main_process_port"].value if "main_process_port" in config else DEFAULT_PORT
    return f"{config['main_process_ip'].value}:{port}" if "main_process_ip" in config else None


def _split(endpoint: str) -> tuple[str, int]:
    host, colon, port = endpoint.rpartition(":")
    host, port = (host, port) if colon and not endpoint.endswith("]") else (endpoint, str(DEFAULT_PORT))
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ShardwrightError(f"--rdzv-endpoint {endpoint!r} is not valid.", "Use HOST:PORT.")
    return host.strip("[]"), int(port)
