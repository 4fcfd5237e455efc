"""accelerate's sizes become our options, from its YAML, its launcher's variables and its object."""

import json

import pytest

from harness import refusal
from shardwright.options import resolve
from shardwright.options.parallelism import read_parallelism_object, require_sizes_match
from shardwright.options.reading import Reading

pytestmark = pytest.mark.filterwarnings("ignore:.*no effect here")


def from_yaml(folder, sizes, kind="FSDP", **options):
    lines = "".join(f"  parallelism_config_{name}_size: {size}\n" for name, size in sizes.items())
    (folder / "config.yaml").write_text(f"distributed_type: {kind}\nparallelism_config:\n{lines}")
    return resolve({"config": folder / "config.yaml", **options})


def mesh_of(options):
    return options.engine, options.context_parallel, options.tensor_parallel, options.shard_size


@pytest.mark.parametrize(
    ("sizes", "ranks", "expected"),
    [
        ({"cp": 8}, 8, ("fsdp", 8, 1, 8)),
        ({"dp_replicate": 2, "dp_shard": 2, "tp": 2}, 8, ("fsdp", 1, 2, 2)),
        ({"dp_replicate": 2, "dp_shard": 3, "cp": 2, "tp": 2}, 24, ("fsdp", 2, 2, 6)),
        ({"dp_replicate": 2, "tp": 2}, 4, ("fsdp", 1, 2, 1)),
        ({"sp": 2}, 6, ("fsdp", 2, 1, None)),
        ({"dp_shard": 2, "cp": 1, "tp": 1}, 6, ("fsdp", 1, 1, 2)),
        ({"dp_replicate": 4}, 2, ("fsdp", 1, 1, None)),
    ],
)
def test_the_yaml_and_the_launchers_variables_give_the_same_mesh(tmp_path, monkeypatch, sizes, ranks, expected):
    options = from_yaml(tmp_path, sizes)
    require_sizes_match(options, ranks)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    for name, size in sizes.items():
        monkeypatch.setenv(f"PARALLELISM_CONFIG_{name.upper()}_SIZE", str(size))
    assert mesh_of(options) == mesh_of(resolve({})) == expected


def test_sizes_for_another_job_are_refused_unless_an_option_replaces_them(tmp_path):
    with refusal("is for 4 ranks (dp_shard_size=2 × cp_size=2)", "has 8", "dp_shard_size 4"):
        require_sizes_match(from_yaml(tmp_path, {"dp_shard": 2, "cp": 2}), 8)
    options = from_yaml(tmp_path, {"dp_shard": 2, "cp": 2}, context_parallel=3)
    require_sizes_match(options, 3)
    assert mesh_of(options) == ("fsdp", 3, 1, None)
    assert mesh_of(from_yaml(tmp_path, {"tp": 2}, "MULTI_GPU")) == ("fsdp", 1, 2, 1)
    with refusal("line 4", "cp_size and sp_size"):
        from_yaml(tmp_path, {"cp": 2, "sp": 2})
    with refusal("parallelism_config_pp_size=2"):
        from_yaml(tmp_path, {"pp": 2})


def test_a_handlers_settings_are_reported_only_if_they_were_chosen():
    utils = pytest.importorskip("accelerate.utils")
    ring = utils.TorchContextParallelConfig(cp_comm_strategy="alltoall")
    fixed = utils.DeepSpeedSequenceParallelConfig(sp_seq_length=8, sp_attn_implementation="sdpa")
    for settings, idle in [
        ({"cp_size": 2}, []),
        ({"sp_size": 2}, []),
        ({"cp_size": 2, "cp_handler": ring}, ["cp_comm_strategy"]),
        ({"sp_size": 2, "sp_handler": fixed}, ["sp_seq_length", "sp_attn_implementation"]),
    ]:
        read_parallelism_object(utils.ParallelismConfig(**settings), "ParallelismConfig", reading := Reading())
        assert (reading.idle, reading.options["context_parallel"]) == (idle, 2)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"tensor_parallel": {"autotp_size": 4}}, "tensor_parallel=4"),
        ({"sequence_parallel_size": 2}, "context_parallel=2"),
    ],
)
def test_deepspeeds_own_parallelism_is_refused_with_ours(tmp_path, keys, advice):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, **keys}))
    with refusal(*keys, "engine='fsdp'", advice):
        resolve({"config": tmp_path / "ds.json"})
