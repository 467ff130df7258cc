"""Running a test as an ordinary user, with a network and a small disk that are its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.machine import put

SMALL_DISK = Path(os.environ.get("TEST_SMALL_DISK", "/nonexistent"))
"""100 MB and 20,000 inodes that nothing else writes to."""
OUTSIDE, LAN, OWN, NEIGHBOUR = "203.0.113.5", "10.1.2.3", "198.51.100.7", "198.51.100.8"

_HOSTS = f"""
127.0.0.1 localhost loopback.inward.test
{OUTSIDE} files.test deep.down.wild.test wild.test unlisted.test notwild.test
{LAN} lan.inward.test
{OWN} own.inward.test
{NEIGHBOUR} neighbour.inward.test
64:ff9b::{LAN} translated.inward.test
"""

_SET_UP = f"""
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
ip route add local {OUTSIDE} dev lo
ip route add local {LAN} dev lo
ip address add {OWN}/24 dev lo
echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
mount --bind "$0" /etc/hosts
mount -t tmpfs -o size=100m,nr_inodes=20000 none "$TEST_SMALL_DISK"
exec unshare --map-user=1000 --map-group=1000 "$@"
"""


@pytest.fixture
def folder():
    """For the inner pytest. Root's folders seem a stranger's there, so it finds no cache."""
    return Path(tempfile.mkdtemp(dir=SMALL_DISK.parent))


def apart(test):
    """A process with threads cannot enter a namespace, so another pytest runs the test."""
    if "TEST_SMALL_DISK" in os.environ:
        return test

    def run_inside(request, folder):
        (disk := folder / "disk").mkdir()
        enter = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", _SET_UP]
        inner = [sys.executable, "-m", "pytest", "--tb=short", "-pno:cacheprovider", "-p", __name__]
        done = subprocess.run(
            [*enter, put(folder / "hosts", _HOSTS), *inner, "-m", "", request.node.nodeid],
            cwd=request.config.rootpath,
            env={**os.environ, "TEST_SMALL_DISK": str(disk)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run_inside
