import pytest

from baton.settings import EngineSettings
from baton_cli.shares import share_out, usable_cores


@pytest.mark.parametrize(
    ("device", "workers", "gpus", "expected"),
    [
        ("auto", 2, 8, [("cuda:0", 0.9), ("cuda:1", 0.9)]),
        ("auto", 2, 1, [("cuda:0", 0.45), ("cuda:0", 0.45)]),
        ("cuda", 3, 2, [("cuda:0", 0.45), ("cuda:1", 0.9), ("cuda:0", 0.45)]),
        ("cuda:3", 2, 8, [("cuda:3", 0.45), ("cuda:3", 0.45)]),
        ("cuda", 1, 0, [("cuda", 0.9)]),  # never a silent move to the CPU
        ("auto", 1, 0, [("cpu", 0.9)]),
        ("cpu", 2, 8, [("cpu", 0.9), ("cpu", 0.9)]),
    ],
)
def test_workers_get_gpus_of_their_own_or_divide_one(device, workers, gpus, expected):
    shares = share_out(EngineSettings(device=device), workers=workers, gpus=gpus, cores=4)
    assert [(share.device, share.gpu_memory_utilization) for share in shares] == expected


@pytest.mark.parametrize(
    ("threads", "cores", "expected"), [(None, 8, [3, 3, 2]), (None, 2, [1, 1, 1]), (5, 8, [5, 5, 5])]
)
def test_cpu_workers_divide_the_cores(threads, cores, expected):
    shares = share_out(EngineSettings(threads=threads), workers=3, gpus=0, cores=cores)
    assert [share.threads for share in shares] == expected


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    assert usable_cores(tmp_path) == 64
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == 64
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert usable_cores(tmp_path) == 3
