"""What would make hand-offs between GPUs slow is said aloud."""

import resource
import shutil

import pytest

from baton.transfer.host_limits import shortages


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
