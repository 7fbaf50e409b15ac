import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.ports import free_port

KERNEL_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


@pytest.mark.skipif(not KERNEL_RANGE.exists(), reason="only Linux has this file")
def test_the_kernel_gives_such_a_port_to_no_other_socket():
    lowest, highest = map(int, KERNEL_RANGE.read_text().split())
    if lowest < 32768:
        pytest.skip("this kernel's range is wider than the default")
    assert not lowest <= free_port() <= highest


def test_no_port_is_given_twice_here_or_to_another_process(pytestconfig):
    ours = {free_port() for _ in range(50)}
    code = "from tests.servers.ports import *; print(*[free_port() for _ in range(50)])"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath)
    assert len(ours | set(map(int, printed.split()))) == 100
