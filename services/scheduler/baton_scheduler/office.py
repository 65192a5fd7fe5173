"""The parts that the fronts and the fleet's service share, and how a configuration reaches them."""

from concurrent.futures import Executor

from baton.settings import SchedulerSettings
from baton_scheduler.callers import Callers
from baton_scheduler.catalog import Catalog
from baton_scheduler.config.reloading import Config, ConfigSource
from baton_scheduler.coordinator import Coordinator
from baton_scheduler.intake import Intake
from baton_scheduler.metrics.fleet import PoolName
from baton_scheduler.observatory import Observatory
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet, Targets
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.recording.file import TraceFile


class Office:
    def __init__(
        self,
        settings: SchedulerSettings,
        source: ConfigSource,
        config: Config,
        text_threads: Executor,
        trace: TraceFile | None,
    ) -> None:
        self.settings = settings
        self.callers = Callers()
        self.catalog = Catalog(self._make_coordinator)
        self.intake = Intake(self.catalog, text_threads)
        self.observatory = Observatory(next(iter(config.models)), settings, self.catalog, self.callers, source, trace)
        self.journals = self.observatory.journals
        self.apply(config)

    def apply(self, config: Config) -> None:
        """All in one turn of the event loop, so no request sees half of it."""
        self.callers.apply(config.tenants)
        self.catalog.apply(config.models)
        self.observatory.configured()

    def close(self) -> None:
        self.journals.draining = True
        self.intake.close()
        for pool in self.catalog.pools:
            pool.coordinator.close()

    def _make_coordinator(self, name: PoolName) -> Coordinator:
        settings = self.settings
        targets = Targets(*(ms and ms / 1000 for ms in (settings.ttft_slo_ms, settings.itl_slo_ms)))
        dispatcher = Dispatcher(Fleet(settings.placement, targets), QueueRules.of(settings))
        return Coordinator(name, dispatcher, self.observatory.fleet)
