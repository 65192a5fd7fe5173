import asyncio
import gc
import weakref

from baton_cli import service
from tests.support.worker_rig import on_loop, until


class Call:
    def __init__(self):
        self.cycle = self


@on_loop
async def test_a_service_keeps_collecting_the_cycles_of_long_calls(monkeypatch):
    async def serve(stop, drain):
        for _ in range(2):
            call = Call()
            gc.collect(1)  # it grows old
            left, call = weakref.ref(call), None
            await until(lambda left=left: left() is None)

    monkeypatch.setattr(service, "COLLECT_EVERY_S", 0.01)
    gc.freeze()
    try:
        await service._serve_until_signalled(serve, drain_timeout_s=0)
    finally:
        gc.unfreeze()


@on_loop
async def test_nothing_is_collected_while_a_graph_capture_has_turned_that_off(monkeypatch):
    async def serve(stop, drain):
        left = weakref.ref(Call())
        await asyncio.sleep(0.1)
        assert left()

    monkeypatch.setattr(service, "COLLECT_EVERY_S", 0.01)
    gc.disable()
    try:
        await service._serve_until_signalled(serve, drain_timeout_s=0)
    finally:
        gc.enable()
