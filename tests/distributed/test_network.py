"""Ranks on two nodes find an interface that joins them, or say which variable to set."""

import os
import time

import pytest
import torch.distributed as dist

import shardwright as sw
from harness import refusal, run_on_ranks
from harness.network import two_nodes
from shardwright.distributed import store
from zoo.plain import Net


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as made:
        yield made


def on_nodes(body, nodes, folder, master="node0", ranks=2, device="cpu", **arguments):
    env = {"MASTER_ADDR": master, "GLOO_SOCKET_IFNAME": ""}
    return run_on_ranks(body, ranks, "ddp", device, folder, env=env, nodes=nodes, **arguments)


def move(job, nodes, interfaces=(None, None)):
    node = 2 * job.rank // job.size
    nodes[node].enter()
    del os.environ["GLOO_SOCKET_IFNAME"]
    if interfaces[node]:
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces[node]


def train(job, nodes, interfaces=(None, None)):
    move(job, nodes, interfaces)
    job.assert_trains_as_alone(Net)
    dist.barrier(dist.new_group(backend="gloo"))  # the script's later groups connect too
    return os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize(("master", "ranks"), [("node0", 4), ("10.13.0.1", 2)])
def test_host_names_that_resolve_to_loopback(nodes, tmp_path, master, ranks):
    assert on_nodes(train, nodes, tmp_path, master, ranks) == ["wire"] * ranks


@pytest.mark.parametrize(("resolves_to", "chosen"), [("address", None), ("decoy", "wire"), ("nothing", "wire")])
def test_an_interface_is_chosen_only_where_the_host_name_will_not_do(nodes, tmp_path, resolves_to, chosen):
    for node in nodes:
        node.resolve_own_name_to(getattr(node, resolves_to, None))
    assert on_nodes(train, nodes, tmp_path, "10.13.0.1") == [chosen, chosen]


def train_in_own_group(job, nodes):
    move(job, nodes, ("wire", "wire"))  # for the simulated backend, as NCCL_SOCKET_IFNAME is for NCCL
    dist.init_process_group("sim:simccl")
    del os.environ["GLOO_SOCKET_IFNAME"]
    job.assert_trains_as_alone(Net)


def test_the_control_channel_beside_the_scripts_own_group_without_gloo(nodes, tmp_path):
    on_nodes(train_in_own_group, nodes, tmp_path, device="sim")


def refused(job, nodes, interface, phrase):
    move(job, nodes, ("wire", interface))
    start = time.monotonic()
    with refusal("rank 1 on node1", phrase, "set GLOO_SOCKET_IFNAME", "through wire"):
        sw.world("cpu")
    assert time.monotonic() - start < 20


@pytest.mark.parametrize(
    ("interface", "phrase"), [("lo", "at 127.0.0.1"), ("decoy", "at 10.14.1.1"), ("eth9", "none of its interfaces")]
)
def test_a_wrong_interface_is_refused_on_both_nodes_at_once(nodes, tmp_path, interface, phrase):
    on_nodes(refused, nodes, tmp_path, interface=interface, phrase=phrase)


def test_the_interface_that_the_refusal_names_works(nodes, tmp_path):
    assert on_nodes(train, nodes, tmp_path, interfaces=("wire", "wire")) == ["wire", "wire"]


def look_for_rank_0(job, nodes, seconds):
    move(job, nodes)
    store._WARN_UNREACHABLE = 0.2
    if job.rank == 1:
        with refusal("rank 1 cannot connect", "Set MASTER_ADDR"):
            sw.world("cpu", timeout=seconds)


@pytest.mark.parametrize(("master", "seconds"), [("10.14.0.1", 1800), ("node7", 0.5)], ids=["no route", "unknown name"])
def test_a_master_address_that_cannot_be_reached_is_named(nodes, tmp_path, master, seconds):
    on_nodes(look_for_rank_0, nodes, tmp_path, master, seconds=seconds)
