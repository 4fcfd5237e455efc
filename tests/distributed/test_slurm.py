"""`srun` and `launch/slurm.sbatch` under a real SLURM of one node, which the test starts for itself."""

import getpass
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from harness.launched import TRAIN, assert_trained, reports
from harness.programs import ROOT, run, started, tool, until
from harness.ranks import free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    munged, controller, node = map(tool, ("munged", "slurmctld", "slurmd"))
    if os.getuid():
        pytest.skip("SLURM's daemons need root")
    with tempfile.TemporaryDirectory() as name:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=host, ports=(free_port(), free_port()), user=getpass.getuser(), folder=folder)
        )
        env = {"SLURM_CONF": folder / "slurm.conf"}
        files = [
            f"--{flag}={folder}/{file}"
            for flag, file in (("socket", "munge.socket"), ("key-file", "key"), ("pid-file", "p"), ("seed-file", "s"))
        ]
        with started(munged, "--foreground", "--force", *files):
            until((folder / "munge.socket").exists)
            with started(controller, "-D", env=env), started(node, "-D", env=env):
                until(lambda: run("sinfo", "-ho", "%t", env=env, check=False).stdout.strip() == "idle", 40)
                yield env
                run("scancel", "--me", env=env)
                until(lambda: not run("squeue", "-h", env=env).stdout)


def test_srun_starts_a_rank_for_each_task(slurm, tmp_path):
    run("srun", "--ntasks", 2, sys.executable, TRAIN, tmp_path, env=slurm)
    assert [report["local_rank"] for report in assert_trained(tmp_path)] == [0, 1]


@pytest.mark.slow
def test_the_batch_script_saves_and_queues_itself_again(slurm, tmp_path):
    script = (ROOT / "launch/slurm.sbatch", TRAIN, tmp_path, "--fault", "slow")
    job = run("sbatch", "--parsable", *script, env={**slurm, "NPROC": 2}, cwd=tmp_path).stdout.strip()
    until((tmp_path / "pid-1").exists)
    run("scancel", "--batch", "--signal=USR1", job, env=slurm)
    until(lambda: run("squeue", "-ho", "%T", env=slurm).stdout.strip() == "PENDING")
    assert [report["steps"] < 6 for report in reports(tmp_path)] == [True, True]
    run("scancel", job, env=slurm)  # SLURM holds a requeued job back for two minutes
    run("sbatch", "--wait", *script, env={**slurm, "NPROC": 2}, cwd=tmp_path)
    assert all(report["resumed"] for report in assert_trained(tmp_path))
