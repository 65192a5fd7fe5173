"""Reaches a running scheduler, and puts a failed call into words."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from baton.rpc.endpoints import open_channel
from baton_cli.terminal import CommandError


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[grpc.aio.Channel]:
    async with open_channel(address) as channel:
        try:
            yield channel
        except grpc.aio.AioRpcError as error:
            # Baton's own errors all have google.rpc details; those without come from the connection.
            if "grpc-status-details-bin" in dict(tuple(error.trailing_metadata() or ())):
                raise CommandError(f"{error.details()} ({error.code().name})") from error
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise CommandError("The request is too large; send less text.") from error
            raise CommandError(
                f"No Baton answers at {address} ({error.code().name}); start one with `baton up`, or give its address "
                "with --scheduler-address."
            ) from error
