"""Two nodes on one machine: network namespaces that are joined by a cable, and have no route to anything else."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from scripts import on_node


@dataclass(frozen=True)
class Node:
    """Each has the interface `wire` to the other, and `decoy`, which leads nowhere."""

    namespace: str
    name: str
    address: str
    decoy: str
    etc: Path

    def resolve_own_name_to(self, address):
        """None leaves the name unknown. The other node's name stands for its address on the wire."""
        hosts = {"localhost": "127.0.0.1", "node0": "10.13.0.1", "node1": "10.13.0.2", self.name: address}
        (self.etc / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items() if ip))

    def enter(self):
        """Moves this process to the node for good."""
        on_node.enter(self.namespace, self.name, self.etc)

    def command(self, *words):
        return sys.executable, "-I", on_node.__file__, self.namespace, self.name, self.etc, *words


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def two_nodes(folder):
    """Yields the nodes. As on Debian, each one's own name resolves to 127.0.1.1."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need root and `ip`")
    unique = f"shardwright-{uuid.uuid4().hex[:8]}"
    nodes = [
        Node(f"{unique}-{n}", f"node{n}", f"10.13.0.{n + 1}", f"10.14.{n}.1", folder / f"etc{n}") for n in range(2)
    ]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            try:
                _ip("netns", "add", node.namespace)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this root may not make network namespaces: {error.stderr.decode()}")
            stack.callback(_ip, "netns", "delete", node.namespace)
            _ip("-n", node.namespace, "link", "add", "decoy", "type", "veth", "peer", "name", "nowhere")
        first, second = (node.namespace for node in nodes)
        _ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for node in nodes:
            _ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "wire")
            _ip("-n", node.namespace, "address", "add", f"{node.decoy}/24", "dev", "decoy")
            for interface in ("lo", "wire", "decoy"):
                _ip("-n", node.namespace, "link", "set", interface, "up")
            node.etc.mkdir()
            (node.etc / "nsswitch.conf").write_text("hosts: files\n")
            node.resolve_own_name_to("127.0.1.1")
        yield nodes
