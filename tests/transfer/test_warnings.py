"""What would make hand-offs between GPUs slow is said aloud."""

import resource
import shutil

import pytest
from structlog.testing import capture_logs

from baton.transfer.host_limits import shortages
from baton.transfer.link_check import LinkCheck


def verdicts(*reads):
    check = LinkCheck()
    with capture_logs() as logs:
        for peer, megabytes, seconds in reads:
            check.record(peer, megabytes * 10**6, seconds)
    return [(line["peer"], line["log_level"], line["gb_per_s"]) for line in logs]


def test_each_link_gets_one_verdict():
    assert verdicts(*[("tcp", 100, 0.4), ("ipc", 100, 0.001)] * 20) == [("tcp", "warning", 0.25), ("ipc", "info", 100)]


def test_reads_that_waited_behind_others_do_not_condemn_a_link():
    assert verdicts(*[("ipc", 100, 0.4)] * 3, ("ipc", 100, 0.002)) == [("ipc", "info", 50)]


def test_small_reads_say_nothing_of_a_link():
    assert verdicts(*[("ipc", 1, 0.01)] * 20) == []


def test_little_shared_memory(tmp_path):
    (tmp_path / "shm").mkdir()
    assert not list(shortages(tmp_path, enough_shared_bytes=1))
    (shortage,) = shortages(tmp_path, enough_shared_bytes=2 * shutil.disk_usage(tmp_path).total)
    assert "--shm-size" in shortage


@pytest.fixture
def dockers_memlock():
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 * 1024, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


@pytest.mark.usefixtures("dockers_memlock")
def test_a_memlock_limit_matters_only_with_rdma(tmp_path):
    assert not list(shortages(tmp_path, enough_shared_bytes=0))
    (tmp_path / "infiniband").mkdir()
    (shortage,) = shortages(tmp_path, enough_shared_bytes=0)
    assert "64 KiB" in shortage
    assert "--ulimit memlock=-1" in shortage
