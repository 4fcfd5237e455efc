"""Reads this process's place in the job from the variables that launchers set."""

import os
import re
import signal
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.errors import ShardwrightError, listing

# How schedulers warn of a job's end. Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(frozen=True)
class Launch:
    """This process's rank, and the address of the job's store, as the launcher gave them."""

    launcher: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0  # None where the launcher does not say
    address: str = "127.0.0.1"
    port: int = 0


@dataclass(frozen=True)
class _Dialect:
    """The names of the environment variables that one launcher sets."""

    launcher: str
    rank: str
    size: str
    local_rank: str
    local_sizes: tuple[str, ...]


# In order of precedence: torchrun may run under mpirun, and either of them under srun.
_TORCH = _Dialect("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))
_OMPI = "OMPI_COMM_WORLD_"
_OPEN_MPI = _Dialect("mpirun", f"{_OMPI}RANK", f"{_OMPI}SIZE", f"{_OMPI}LOCAL_RANK", (f"{_OMPI}LOCAL_SIZE",))
_MPICH = _Dialect("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", ("MPI_LOCALNRANKS",))
_SLURM = _Dialect("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ())
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME")
# mpirun starts its daemons with srun, but not on its own node, so these differ among its ranks.
_OF_STEP = ("SLURM_STEP_", "SLURM_NNODES")
_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here


def read_launch(env: Mapping[str, str] = os.environ) -> Launch:
    env = {name: value.strip() for name, value in env.items() if value.strip()}
    in_step = in_slurm_step(env)
    if in_step:
        env.setdefault(_SLURM.size, env.get("SLURM_NTASKS", "1"))
    if env.get("LOCAL_RANK") == "-1":  # how transformers scripts spell "not distributed"
        del env["LOCAL_RANK"]
    dialects = [_TORCH, _OPEN_MPI]
    if _MPICH.local_rank in env or not in_step:
        dialects.append(_MPICH)
    if in_step:
        dialects.append(_SLURM)
    spoken = [dialect for dialect in dialects if dialect.rank in env and dialect.size in env]
    if not spoken:
        _refuse_half_set(dialects, env)
        return Launch()
    dialect = spoken[0]
    if dialect in (_OPEN_MPI, _MPICH):
        env = {name: value for name, value in env.items() if not name.startswith(_OF_STEP)}
    rank, size = _integer(env, dialect.rank), _integer(env, dialect.size)
    _require_below(env, dialect.rank, dialect.size)
    _refuse_contradictions(dialect, env)
    local_rank = _integer(env, dialect.local_rank) if dialect.local_rank in env else None
    if size == 1:
        return Launch(dialect.launcher, local_rank=local_rank or 0)
    return Launch(dialect.launcher, rank, size, local_rank, _address(dialect, env), _port(dialect, env))


def in_slurm_step(env: Mapping[str, str]) -> bool:
    """Whether `srun` started this process. A batch script and a shell inherit the task count, but run only once."""
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    return "SLURM_PROCID" in env and step.isdigit() and int(step) < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in env


def under_mpirun(env: Mapping[str, str]) -> bool:
    """Whether mpirun started this process. A SLURM step around it is then that of mpirun's daemons."""
    return _OPEN_MPI.rank in env or _MPICH.local_rank in env


def _integer(env: Mapping[str, str], name: str) -> int:
    if not env[name].isdecimal():
        raise ShardwrightError(f"{name}={env[name]!r} is not a whole number, 0 or more.", "Correct or unset it.")
    return int(env[name])


def _require_below(env: Mapping[str, str], low: str, high: str) -> None:
    if low in env and high in env and _integer(env, low) >= _integer(env, high):
        raise ShardwrightError(
            f"{low}={env[low]} contradicts {high}={env[high]}.", f"Ranks count from 0, so {low} must be below {high}."
        )


def _refuse_half_set(dialects: list[_Dialect], env: Mapping[str, str]) -> None:
    for dialect in dialects:
        names = (dialect.rank, dialect.size, dialect.local_rank)
        alone = dict(zip(names, ("0", "1", "0"), strict=True))
        # WORLD_SIZE=1 or LOCAL_RANK=0 by itself is one process; RANK=0 by itself may have peers that wait.
        if dialect.rank in env or any(env.get(name, value) != value for name, value in alone.items()):
            raise ShardwrightError(
                f"the launcher's variables are half set: found {listing(f'{n}={env[n]}' for n in names if n in env)} "
                f"but not {listing(name for name in names[:2] if name not in env)}.",
                "Start the script with a launcher such as torchrun, or unset them to run one process.",
            )


def _refuse_contradictions(dialect: _Dialect, env: Mapping[str, str]) -> None:
    for local_size in dialect.local_sizes:
        _require_below(env, dialect.local_rank, local_size)
        if local_size in env and _integer(env, local_size) > _integer(env, dialect.size):
            raise ShardwrightError(
                f"{local_size}={env[local_size]} contradicts {dialect.size}={env[dialect.size]}.",
                "A node cannot hold more ranks than the job. Correct or unset one of them.",
            )
    if env[dialect.size] != "1":
        _require_below(env, dialect.local_rank, dialect.size)
    started_by_agent = "TORCHELASTIC_RUN_ID" in env or "CROSS_RANK" in env
    if dialect is _TORCH and _OPEN_MPI.size in env and env[_OPEN_MPI.size] != "1" and not started_by_agent:
        for ours, theirs in ((_TORCH.rank, _OPEN_MPI.rank), (_TORCH.size, _OPEN_MPI.size)):
            if env[ours] != env.get(theirs):
                raise ShardwrightError(
                    f"{ours}={env[ours]} contradicts mpirun's {theirs}={env.get(theirs)}.", f"Unset {ours}."
                )


def _address(dialect: _Dialect, env: Mapping[str, str]) -> str:
    if "MASTER_ADDR" in env:
        return env["MASTER_ADDR"]
    if dialect is not _TORCH:
        one_node = env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES")) == "1"
        if one_node or any(env.get(name) == env[dialect.size] for name in dialect.local_sizes):
            return "127.0.0.1"
        if host := first_slurm_host(env):
            return host
    raise ShardwrightError(
        f"{dialect.size}={env[dialect.size]}, but MASTER_ADDR is not set, so the ranks cannot find each other.",
        "Set MASTER_ADDR to rank 0's host, and MASTER_PORT, on every rank.",
    )


def _port(dialect: _Dialect, env: Mapping[str, str]) -> int:
    if "MASTER_PORT" in env:
        if not 0 < _integer(env, "MASTER_PORT") < 65536:
            raise ShardwrightError(f"MASTER_PORT={env['MASTER_PORT']} is not a port.", "Use 1 to 65535.")
        return int(env["MASTER_PORT"])
    if dialect is _TORCH:
        raise ShardwrightError("MASTER_ADDR is set but MASTER_PORT is not.", "Set the same free port on every rank.")
    return job_port(env)


def job_port(env: Mapping[str, str]) -> int:
    """Returns a port below the ephemeral range that all of one job's ranks compute, and other jobs likely do not."""
    return 15000 + zlib.crc32(" ".join(env.get(name, "") for name in _JOB_IDS).encode()) % 15000


def first_slurm_host(env: Mapping[str, str]) -> str | None:
    """Returns the first name in a host list such as `gpu[007-012,020],big3` or `rack[1-2]-node[1-8]`."""
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0] if hosts else None
