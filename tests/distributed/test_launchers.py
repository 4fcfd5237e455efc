"""One script under the real launchers, and the variables that they set."""

import sys

import pytest

from harness import run_on_ranks
from harness.launched import TRAIN, assert_trained
from harness.programs import python, run, tool
from harness.ranks import free_port
from shardwright import ShardwrightError
from shardwright.cli import parser_for
from shardwright.cli.nodes import shape_of
from shardwright.distributed.launcher import first_slurm_host, read_launch

MPI_ANYWHERE = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1, "PRTE_ALLOW_RUN_AS_ROOT": 1}
COMMANDS = {
    "torchrun": lambda: ("torchrun", "--nproc-per-node", 2, "--master-port", free_port()),
    "deepspeed": lambda: ("deepspeed", "--num_accelerators", 2, "--master_port", free_port()),
    "mpirun": lambda: (tool("mpirun", in_ci=True), "--oversubscribe", "--bind-to", "none", "-n", 2, sys.executable),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("launcher", COMMANDS)
def test_two_ranks(launcher, tmp_path):
    run(*COMMANDS[launcher](), TRAIN, tmp_path, env=MPI_ANYWHERE)
    assert [report["local_rank"] for report in assert_trained(tmp_path)] == [0, 1]


def test_accelerate_launch_with_its_config_file(tmp_path):
    config = tmp_path / "fsdp.yaml"
    config.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nmixed_precision: 'no'\nnum_processes: 2\n"
        "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true, fsdp_transformer_layer_cls_to_wrap: Block}\n"
    )
    run("accelerate", "launch", "--config_file", config, "--main_process_port", free_port(), TRAIN, tmp_path)
    assert assert_trained(tmp_path)[0]["class"] == "FSDPNet"


def test_notebook_launcher(tmp_path):
    cell = f"""
import sys, accelerate
from scripts.train import main
accelerate.notebook_launcher(main, (sys.argv[1:],), num_processes=2, use_port="{free_port()}")
"""
    python("-c", cell, tmp_path)
    assert_trained(tmp_path)


STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8"}
TORCH = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "1234"}


@pytest.mark.slow
def test_plain_python_in_an_allocation_is_one_process(tmp_path):
    python(TRAIN, tmp_path, env={"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_NNODES": 2})
    assert_trained(tmp_path, 1)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({**STEP, "SLURM_STEP_NODELIST": "gpu[03-04]"}, (5, 8, 1, "gpu03")),
        ({**STEP, **TORCH}, (1, 2, 1, "a")),
        ({**STEP, "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "1"}, (0, 1, 0, "127.0.0.1")),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, (0, 1, 0, "127.0.0.1")),
        ({**STEP, "SLURM_PTY_PORT": "1"}, (0, 1, 0, "127.0.0.1")),
        ({"LOCAL_RANK": "-1"}, (0, 1, 0, "127.0.0.1")),
    ],
)
def test_what_the_variables_mean(variables, expected):
    launch = read_launch(variables)
    assert (launch.rank, launch.size, launch.local_rank, launch.address) == expected


ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_PROCID": "0"}
# mpirun starts its daemon with srun on the second node only.
DAEMONS_STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n2", "SLURM_STEP_NUM_NODES": "1", "SLURM_NNODES": "1"}
OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


@pytest.mark.parametrize("names", [OPEN_MPI, MPICH], ids=["Open MPI", "MPICH"])
@pytest.mark.parametrize(("told", "address"), [({}, "n1"), ({"MASTER_ADDR": "head"}, "head")])
def test_mpiruns_ranks_in_an_allocation_meet_at_one_place(names, told, address):
    first = read_launch({**ALLOCATION, **told, **dict(zip(names, ("0", "16", "0", "8"), strict=True))})
    ninth = read_launch({**ALLOCATION, **DAEMONS_STEP, **told, **dict(zip(names, ("8", "16", "0", "8"), strict=True))})
    assert (first.address, ninth.address, ninth.port, ninth.rank) == (address, address, first.port, 8)


def test_a_launcher_under_mpirun_does_not_take_its_number_from_the_daemons_step():
    chosen = parser_for("launch").parse_args(["--nnodes=2", "--nproc=1", "--rdzv-endpoint=n1:1234", "train.py"])
    env = {**ALLOCATION, **DAEMONS_STEP, "SLURM_NODEID": "0", **dict(zip(OPEN_MPI, "1201", strict=True))}
    assert shape_of(chosen, {}, "cpu", env).node_rank is None


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b", "a"), ("n[007-012,020],b", "n007"), ("r[1-2]-n[3,5]x", "r1-n3x")]
)
def test_slurms_host_lists(hosts, first):
    assert first_slurm_host({"SLURM_JOB_NODELIST": hosts}) == first


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"RANK": "0"}, "RANK=0 but not WORLD_SIZE"),
        ({"WORLD_SIZE": "2"}, "not RANK"),
        ({**TORCH, "RANK": "2"}, "RANK=2 contradicts WORLD_SIZE=2"),
        ({**TORCH, "MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({**TORCH, "MASTER_PORT": "http"}, "MASTER_PORT='http'"),
        ({**TORCH, "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}, "OMPI_COMM_WORLD_RANK=0"),
    ],
)
def test_half_set_or_contradictory_variables_are_named(variables, phrase):
    with pytest.raises(ShardwrightError, match=phrase):
        read_launch(variables)


def own_group(job):
    import torch.distributed as dist

    from zoo.plain import Net

    dist.init_process_group("gloo")
    group = dist.group.WORLD
    job.assert_trains_as_alone(Net)
    assert dist.group.WORLD is group


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_users_own_process_group_is_adopted(device, tmp_path):
    run_on_ranks(own_group, 2, "fsdp", device, tmp_path, fresh=True)
