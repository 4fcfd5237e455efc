"""Runs a command on a node of `harness.network`: on_node.py NAMESPACE HOST_NAME ETC_FOLDER COMMAND..."""

import ctypes
import os
import socket
import sys
from pathlib import Path

NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000


def call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def enter(namespace, host_name, etc):
    """The host name and the files that cover those in /etc are this process's own, and its children's."""
    with open(f"/var/run/netns/{namespace}") as file:
        call("setns", file.fileno(), NEW_NETWORK)
    call("unshare", NEW_MOUNTS | NEW_HOST_NAME)
    call("mount", b"none", b"/", None, ctypes.c_ulong(RECURSIVE | PRIVATE), None)
    for file in Path(etc).iterdir():
        call("mount", bytes(file), bytes(Path("/etc", file.name)), None, ctypes.c_ulong(BIND), None)
    socket.sethostname(host_name)


if __name__ == "__main__":
    enter(*sys.argv[1:4])
    os.execvp(sys.argv[4], sys.argv[4:])
