"""Reads the configuration at the start, and again whenever it changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog

from baton.background import on_thread
from baton.errors import StartError
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.classes import DEFAULT_TENANT
from baton_scheduler.config.document import Document
from baton_scheduler.config.files import Files
from baton_scheduler.config.models import ModelEntry, ModelReader
from baton_scheduler.config.tenants import TenantEntry, read_tenants

log = structlog.get_logger()

POLL_S = 1.0


class Config(NamedTuple):
    tenants: dict[str, TenantEntry]
    models: dict[str, ModelEntry]


class ConfigSource:
    def __init__(self, model: ModelSettings, settings: SchedulerSettings) -> None:
        self.path = Path(settings.config).expanduser() if settings.config else None
        self.error = ""  # why the file as it stands is not in force
        self.reloads = 0
        self._flag_keys = settings.api_key or ()
        self._models = ModelReader(model, settings)
        self._files = Files()  # as they were at the last attempt
        self._needs_keys = False

    def read(self) -> Config:
        """Blocks, and may download. Raises StartError."""
        document = Document(self.path, self._files) if self.path else None
        tenants = read_tenants(self._flag_keys, document, self._files)
        if document and self._needs_keys and DEFAULT_TENANT in tenants:
            # A file that is cut short must not open the server to everybody.
            raise document.error(("tenants",), "is gone, so no key would be needed; for that, restart the scheduler")
        config = Config(tenants, self._models.read(document, tenants))
        self._needs_keys = DEFAULT_TENANT not in tenants
        self._files.forget_unused()
        return config

    async def follow(self, reload: asyncio.Event, apply: Callable[[Config], Awaitable[None]]) -> None:
        """Reloads at once when `reload` is set, and otherwise when a change has stood for a whole poll."""
        seen = self._files
        while self.path:
            with suppress(TimeoutError):
                await asyncio.wait_for(reload.wait(), POLL_S)
            asked = reload.is_set()
            reload.clear()
            before, seen = seen, await on_thread("config", self._files.again)
            if asked or before.contents == seen.contents != self._files.contents:
                self._files = seen
                await self._reload(apply)

    async def _reload(self, apply: Callable[[Config], Awaitable[None]]) -> None:
        try:
            config = await on_thread("config", self.read)
        except Exception as error:  # whatever is wrong with a new checkpoint, serving goes on
            expected = isinstance(error, StartError)
            self.error = str(error) if expected else f"{self.path} could not be loaded; the log has the cause."
            log.error("config refused; the old settings stay in force", reason=self.error, exc_info=not expected)
            return
        self.error = ""
        self.reloads += 1
        await apply(config)
        log.info("config reloaded", file=str(self.path), tenants=len(config.tenants), models=list(config.models))
