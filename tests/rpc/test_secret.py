"""Every internal RPC needs the cluster's secret, on the scheduler and on a worker."""

import importlib
import pkgutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import grpc
import pytest
from structlog.testing import capture_logs

from baton.errors import StartError
from baton.rpc import stubs
from baton.rpc.endpoints import open_channel
from baton.rpc.secret import HEADER, make_missing_secret_file, read_secret
from baton.settings import ClusterSettings
from baton_cli.internal_calls import Insider, can_be_insider
from baton_cli.pass_file import Pass, find_pass, leave_pass
from tests.support import worker_rig
from tests.support.membership import SECRET
from tests.support.standins import running_scheduler
from tests.support.worker_rig import Rig, on_loop

Code = grpc.StatusCode
STRANGERS = [(), [(HEADER, SECRET[:-1])], [(HEADER, SECRET + "s")], [("authorization", f"Bearer {SECRET}")]]


def internal_methods():
    names = [module.name for module in pkgutil.iter_modules(stubs.__path__) if module.name.endswith("_pb2")]
    files = [importlib.import_module(f"{stubs.__name__}.{name}").DESCRIPTOR for name in names]
    services = [
        each for file in files if file.package == "baton.internal.v1" for each in file.services_by_name.values()
    ]
    return [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]


async def answer(channel, method, metadata):
    """The status of a call with one empty message, or OK as soon as anything comes back."""
    call = channel.unary_stream(method)(b"", metadata=metadata, timeout=30)
    try:
        await call.read()
    except grpc.aio.AioRpcError as error:
        return error.code()
    finally:
        call.cancel()
    return Code.OK


@on_loop
async def test_no_internal_call_is_answered_without_the_secret(tiny_model):
    served = []
    with capture_logs() as logs, running_scheduler(tiny_model, api_key=["a-key"]) as fleet:
        async with Rig(tiny_model, "grpc") as rig:
            for address in fleet.address, (await rig.worker()).hello.address:
                async with open_channel(address) as channel:
                    for method in internal_methods():
                        if (to_a_member := await answer(channel, method, [(HEADER, SECRET)])) is not Code.UNIMPLEMENTED:
                            served.append(method)
                            assert to_a_member is not Code.UNAUTHENTICATED
                            for metadata in *STRANGERS, [("authorization", "Bearer a-key")]:
                                assert await answer(channel, method, metadata) is Code.UNAUTHENTICATED
                    assert await answer(channel, "/grpc.health.v1.Health/Check", ()) is Code.OK
    assert sorted(served) == sorted(internal_methods())
    assert len(served) >= 7
    assert SECRET[:-1] not in repr(logs)


@on_loop
async def test_a_worker_with_another_secret_ends_and_says_so(tiny_model):
    with mock.patch.object(worker_rig, "SECRET", "of-another-cluster"):
        async with Rig(tiny_model, "grpc") as rig:
            worker = await rig.worker()
            failure = await rig.failure_of(worker)
    assert isinstance(failure, StartError)
    assert "has another secret; give both the same BATON_CLUSTER_SECRET" in str(failure)
    assert not worker.attachments


def test_services_that_race_to_make_the_file_agree_on_it(tmp_path):
    settings = ClusterSettings(cluster_secret_file=str(tmp_path / "secret"))

    def start(_):
        make_missing_secret_file(settings)
        return read_secret(settings)

    with ThreadPoolExecutor(8) as services:
        [secret] = set(services.map(start, range(32)))
    assert len(secret) == 64
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, "secret is missing: give the scheduler and every worker the same BATON_CLUSTER_SECRET"),
        ({"cluster_secret": "hush"}, "BATON_CLUSTER_SECRET must hold 16 to 1024"),
        ({"cluster_secret": "hush hush hush hush"}, "without spaces"),
        ({"cluster_secret_file": "/dev/null"}, "--cluster-secret-file /dev/null must hold"),
        ({"cluster_secret_file": "/"}, r"Cannot read --cluster-secret-file / \(Is a directory\)"),
        ({"cluster_secret_file": "/dev/null/secret"}, "is missing, and cannot be made"),
    ],
)
def test_a_secret_that_cannot_serve_ends_the_start(settings, problem):
    def start(settings):
        make_missing_secret_file(settings)
        read_secret(settings)

    with pytest.raises(StartError, match=problem) as refusal:
        start(ClusterSettings(**settings))
    assert "hush" not in str(refusal.value) + repr(ClusterSettings(**settings))


def test_a_pass_serves_one_address_for_as_long_as_its_scheduler_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    nothing = ClusterSettings()
    with ExitStack() as stack:
        leave_pass("0.0.0.0:7000", Pass("127.0.0.1:7001", ClusterSettings(SECRET)), stack)
        [path] = tmp_path.glob("*/*")
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
        insider = Insider.at("localhost:7000", nothing)
        assert (insider.address, insider.membership.secret) == ("127.0.0.1:7001", SECRET)
        assert Insider.at("localhost:7000", ClusterSettings("x" * 16)).membership.secret == "x" * 16
        (file := tmp_path / "secret").write_text("y" * 16)
        assert Insider.at("localhost:7000", ClusterSettings(None, str(file))).membership.secret == "y" * 16
        assert not any(can_be_insider(other, nothing) for other in ("elsewhere.invalid:7000", "127.0.0.1:7002"))
        with monkeypatch.context() as terminal:
            terminal.setenv("XDG_RUNTIME_DIR", str(tmp_path.parent))
            assert find_pass("127.0.0.1:7000")
        left = path.read_bytes()
    assert not path.exists()
    path.write_bytes(left)  # as after SIGKILL
    assert find_pass("127.0.0.1:7000") is None
    path.parent.chmod(0o777)
    with ExitStack() as stack, pytest.raises(PermissionError, match="this user's alone"):
        leave_pass("0.0.0.0:7000", Pass("127.0.0.1:7001", ClusterSettings(SECRET)), stack)
