"""grpcio ignores options that it does not know, so they are tested by their effect."""

import asyncio
import socket
from contextlib import asynccontextmanager

import grpc
import pytest

from baton.errors import StartError
from baton.rpc.endpoints import join_address, open_channel, open_server
from tests.support.membership import SECRET


@asynccontextmanager
async def serving(handler):
    server, port = open_server("127.0.0.1", 0, SECRET, port_flag="--port", public_services=["test"])
    methods = {"Call": grpc.unary_unary_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


async def echo(request, context):
    return request


def test_a_large_message_passes_both_ways_whatever_proxy_is_set(monkeypatch):
    async def main():
        async with serving(echo) as port, open_channel(f"127.0.0.1:{port}") as channel:
            return await channel.unary_unary("/test/Call")(bytes(2**23), timeout=60)

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        assert len(asyncio.run(main())) == 2**23


def test_a_silent_call_survives_its_clients_pings():
    async def silent(request, context):
        await asyncio.sleep(2)
        return b"done"

    async def main():
        eager = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
        async with serving(silent) as port, grpc.aio.insecure_channel(f"127.0.0.1:{port}", eager) as channel:
            return await channel.unary_unary("/test/Call")(b"", timeout=60)

    assert asyncio.run(main()) == b"done"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_is_never_shared(host):
    async def main():
        async with serving(echo) as port:
            with pytest.raises(StartError, match=f"{host}:{port} .*in use.*--my-port"):
                open_server(host, port, SECRET, port_flag="--my-port")
            with pytest.raises(RuntimeError):
                grpc.aio.server().add_insecure_port(f"127.0.0.1:{port}")

    asyncio.run(main())


def test_a_malformed_host_ends_the_start():
    with pytest.raises(StartError, match="--host"):
        open_server("127.0..1", 0, SECRET, port_flag="--port")


def test_an_ipv6_address_gets_brackets():
    assert [join_address(host, 1) for host in ("::1", "[::1]", "localhost")] == ["[::1]:1", "[::1]:1", "localhost:1"]
