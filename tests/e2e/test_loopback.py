"""An embedded run on a warm cache, under strace: nothing is reached or offered beyond this machine."""

import ipaddress
import re
import shutil
import subprocess

import pytest

from tests.support.command import VREPRO, users_env, vrepro

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_nothing_leaves_loopback(tmp_path):
    assert vrepro("python", "-c", "").returncode == 0  # warms the cache
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-yy",
        "-e",
        "trace=connect,listen,bind",
        "-o",
        tmp_path / "trace",
    ]
    run = [*VREPRO, "run", "glm-boot", "--profile", "mini", "--results", tmp_path]
    done = subprocess.run([*trace, *run], env=users_env(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls = (tmp_path / "trace").read_text()
    reached = re.findall(r'connect\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    offered = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>", calls)
    assert len(offered) > 5 and len(reached) > 5
    assert {address for address in reached if not is_loopback(address)} == set()
    assert {address for address in offered if not is_loopback(address)} == set()
