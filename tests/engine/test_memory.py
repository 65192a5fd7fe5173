import psutil
import pytest

from baton.engine.memory import DRIVER_BYTES, GIB, available_host_memory, cpu_pool_blocks, gpu_pool_blocks
from baton.errors import StartError

MIB = 2**20


def on_cpu(available, wanted=None):
    return cpu_pool_blocks(available=available, weights=2 * GIB, block_bytes=MIB, wanted=wanted)


def on_gpu(**changes):
    sizes = {"total": 80 * GIB, "free": 62 * GIB, "peak": 20 * GIB, "held": 17 * GIB, "block_bytes": MIB}
    return gpu_pool_blocks(**sizes | {"utilization": 0.5, "wanted": None} | changes)


def test_a_cpu_pool_is_a_quarter_of_what_the_weights_leave_up_to_a_limit():
    assert on_cpu(6 * GIB) == 1024
    assert on_cpu(500 * GIB) == 4096
    assert on_cpu(2 * GIB + 3 * MIB) == 1
    assert on_cpu(6 * GIB, wanted=4000) == 4000


def test_a_gpu_pool_with_its_scratch_block_fills_the_workers_share():
    assert (on_gpu() + 1) * MIB + 20 * GIB + DRIVER_BYTES == 40 * GIB
    assert on_gpu(wanted=50_000) == 50_000  # an explicit size overrides the share


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        (lambda: on_cpu(300 * MIB), "weights need 2.0 GiB of memory, but this machine has 300 MiB free"),
        (lambda: on_cpu(3 * GIB, wanted=2048), "needs 2.0 GiB .* 1.0 GiB is left .* lower --kv-cache-tokens"),
        (lambda: on_gpu(utilization=0.25), "take 21.0 GiB of the 20.0 GiB .* raise --gpu-memory-utilization"),
        (lambda: on_gpu(free=10 * GIB), "has 7.0 GiB left; lower --gpu-memory-utilization or stop what else"),
        (lambda: on_gpu(wanted=60 * 1024), "has 59.0 GiB left; lower --kv-cache-tokens"),
    ],
)
def test_too_little_memory_names_the_sizes_and_the_remedy(size, reason):
    with pytest.raises(StartError, match=reason):
        size()


def v2(group, limit, used):
    stat = f"anon {used * MIB}\nfile {90 * MIB}\n"
    return {f"sys/fs/cgroup/{group}/memory.max": limit, f"sys/fs/cgroup/{group}/memory.stat": stat}


def v1(group, limit, used):
    folder = f"sys/fs/cgroup/memory/{group}"
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.stat": f"rss 0\ntotal_rss {used * MIB}\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "room"),
    [
        pytest.param("0::/", v2("", 100 * MIB, 30), 70, id="a container"),
        pytest.param("0::/a/b", v2("a/b", "max", 5) | v2("a", 100 * MIB, 40), 60, id="a service in a limited slice"),
        pytest.param("0::/a/b", v2("a/b", 20 * MIB, 5) | v2("a", 100 * MIB, 40), 15, id="the tighter of two"),
        pytest.param("5:cpu:/\n4:memory:/docker/x\n0::/", v1("", 100 * MIB, 30), 70, id="a container on cgroups v1"),
        pytest.param("4:memory:/a", v1("a", 2**63 - 4096, 30), 1024, id="no limit on cgroups v1"),
        pytest.param("0::/", v2("", "max", 30), 1024, id="no limit"),
        pytest.param(None, {}, 1024, id="no cgroups"),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, memberships, files, room):
    machine = psutil.virtual_memory()._replace(available=GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    for name, content in (files | ({"proc/self/cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert available_host_memory(tmp_path) == room * MIB
