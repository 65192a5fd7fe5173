import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from baton.settings import ClusterSettings, TlsSettings
from baton_cli import health as command
from baton_cli import service
from baton_cli.terminal import CommandError


def check_health(address):
    command.check_health(address, "", TlsSettings(), ClusterSettings())


def test_only_a_service_that_is_serving_is_healthy(capsys):
    server, checks = grpc.server(ThreadPoolExecutor(1)), health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    check_health(address)
    assert capsys.readouterr().out == "ready\n"
    checks.set("", HealthCheckResponse.NOT_SERVING)
    with pytest.raises(CommandError, match="is not ready"):
        check_health(address)
    server.stop(None).wait()
    with pytest.raises(CommandError, match=f"No scheduler or worker answers at {address}"):
        check_health(address)


@pytest.mark.parametrize(
    ("signals", "drain_timeout_s", "drains", "stops"),
    [
        ([signal.SIGTERM], 60, True, False),
        ([signal.SIGTERM], -service.DRAIN_MARGIN_S, True, True),
        ([signal.SIGINT], 60, False, True),
        ([signal.SIGTERM, signal.SIGTERM], 60, True, True),
        ([signal.SIGTERM, signal.SIGINT], 60, True, True),
    ],
)
def test_the_first_sigterm_drains_and_any_other_signal_stops(signals, drain_timeout_s, drains, stops):
    seen = []

    async def serve(stop, drain):
        for number in signals:
            os.kill(os.getpid(), number)
        for _ in range(10):  # turns of the loop, in which it hears of them
            await asyncio.sleep(0.001)
        seen.extend([drain.is_set(), stop.is_set()])

    asyncio.run(service._serve_until_signalled(serve, drain_timeout_s))
    assert seen == [drains, stops]
