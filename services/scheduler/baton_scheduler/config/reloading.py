"""Reads the configuration at the start, and again whenever it changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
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
from baton_scheduler.config.tenants import TenantEntry, read_tenants, without_revoked_keys

log = structlog.get_logger()

POLL_S = 1.0


class Config(NamedTuple):
    tenants: dict[str, TenantEntry]
    models: dict[str, ModelEntry]


Apply = Callable[[Config], Awaitable[None]]


class _Draft(NamedTuple):
    """Files that are valid so far. Their models are still to be loaded."""

    document: Document | None
    tenants: dict[str, TenantEntry]


class ConfigSource:
    """One task watches the files and another loads models, so that no download delays the end of a revoked key."""

    _in_force: Config  # from `read` on

    def __init__(self, model: ModelSettings, settings: SchedulerSettings) -> None:
        self.path = Path(settings.config).expanduser() if settings.config else None
        self.error = ""  # why the file as it stands is not in force
        self.reloads = 0
        self._flag_keys = settings.api_key or ()
        self._models = ModelReader(model, settings)
        self._files = Files()  # as they were at the last attempt
        self._draft: _Draft | None = None  # of those
        self._drafted = asyncio.Event()

    def read(self) -> Config:
        """At the start. Blocks, and may download. Raises StartError."""
        self._in_force = self._load(self._read_draft(needs_keys=False))
        return self._in_force

    async def follow(self, reload: asyncio.Event, apply: Apply) -> None:
        """Reloads at once when `reload` is set, and otherwise when a change has stood for a whole poll."""
        if self.path:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch(reload, apply))
                group.create_task(self._load_drafts(apply))

    async def _watch(self, reload: asyncio.Event, apply: Apply) -> None:
        seen = self._files
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(reload.wait(), POLL_S)
            asked = reload.is_set()
            reload.clear()
            before, seen = seen, await on_thread("config", self._files.again)
            if asked or before.contents == seen.contents != self._files.contents:
                self._files, self._draft = seen, None
                await self._take_change(apply)

    async def _take_change(self, apply: Apply) -> None:
        tenants, models = self._in_force
        draft = None
        try:
            draft = await on_thread("config", partial(self._read_draft, needs_keys=DEFAULT_TENANT not in tenants))
        except Exception as error:
            self._refuse(error)
        left = without_revoked_keys(tenants, draft.tenants if draft else None, self._files)
        if losers := [name for name in tenants if len(left[name].keys) < len(tenants[name].keys)]:
            log.info("keys revoked", tenants=losers)
            self._in_force = Config(left, models)
            await apply(self._in_force)
        self._draft = draft
        self._drafted.set()

    async def _load_drafts(self, apply: Apply) -> None:
        """Whatever comes of a draft is dropped if the files have changed meanwhile."""
        while await self._drafted.wait():
            self._drafted.clear()
            if not (draft := self._draft):
                continue
            try:
                config = await on_thread("config", partial(self._load, draft))
            except Exception as error:  # whatever is wrong with a new checkpoint, serving goes on
                if draft is self._draft:
                    self._refuse(error)
                continue
            if draft is self._draft:
                self._in_force, self.error = config, ""
                self.reloads += 1
                self._files.forget_unused()
                await apply(config)
                log.info("config reloaded", file=str(self.path), tenants=len(config.tenants), models=[*config.models])

    def _read_draft(self, *, needs_keys: bool) -> _Draft:
        document = Document(self.path, self._files) if self.path else None
        tenants = read_tenants(self._flag_keys, document, self._files)
        if document and needs_keys and DEFAULT_TENANT in tenants:
            # A file that is cut short must not open the server to everybody.
            raise document.error(("tenants",), "is gone, so no key would be needed; for that, restart the scheduler")
        return _Draft(document, tenants)

    def _load(self, draft: _Draft) -> Config:
        return Config(draft.tenants, self._models.read(draft.document, draft.tenants))

    def _refuse(self, error: Exception) -> None:
        expected = isinstance(error, StartError)
        self.error = str(error) if expected else f"{self.path} could not be loaded; the log has the cause."
        log.error("config refused; the old settings stay in force", reason=self.error, exc_info=not expected)
