"""A TCP relay whose connections can be cut without a word to either end, as by a network."""

import asyncio
import contextlib


class Relay(contextlib.AbstractAsyncContextManager):
    def __init__(self, target):
        self._target = target.rsplit(":", 1)
        self._writers, self._whole, self._mended = [], set(), True

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def cut(self):
        """Until `mend`, new connections get no answer."""
        self._whole, self._mended = set(), False

    def mend(self):
        """What was open stays silent, as while TCP backs off."""
        self._mended = True

    async def _serve(self, reader, writer):
        self._writers.append(writer)
        if self._mended:
            self._whole.add(writer)
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            self._writers.append(far_writer)
            with contextlib.suppress(ConnectionError, asyncio.CancelledError):
                await asyncio.gather(self._pump(reader, far_writer, writer), self._pump(far_reader, writer, writer))

    async def _pump(self, reader, writer, connection):
        while data := await reader.read(2**16):
            if connection in self._whole:
                writer.write(data)
        if connection in self._whole:
            writer.close()
