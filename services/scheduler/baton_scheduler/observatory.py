"""All that an operator can see of the scheduler: the status, and the page of metrics."""

import time
from importlib.metadata import version

from baton.rpc.stubs import status_pb2
from baton.settings import SchedulerSettings
from baton_scheduler.callers import Callers
from baton_scheduler.catalog import Catalog
from baton_scheduler.config.reloading import ConfigSource
from baton_scheduler.journal import Journals
from baton_scheduler.metrics.fleet import FleetMetrics
from baton_scheduler.metrics.gauges import show_links, show_queues, show_workers
from baton_scheduler.metrics.requests import RequestMetrics
from baton_scheduler.metrics.series import Page, total
from baton_scheduler.policy.routing import pools_open_to
from baton_scheduler.policy.workers import DEFAULT_POOL
from baton_scheduler.recording.file import TraceFile
from baton_scheduler.recording.recorder import Recorder
from baton_scheduler.status import fleet_status


class Observatory:
    def __init__(
        self,
        model_name: str,
        settings: SchedulerSettings,
        catalog: Catalog,
        callers: Callers,
        config: ConfigSource,
        trace: TraceFile | None,
    ) -> None:
        """`model_name` is that of --model. It also labels whatever belongs to no model."""
        self._settings, self._catalog, self._callers, self._config = settings, catalog, callers, config
        self._version, self._began_s = version("baton-llm"), time.monotonic()
        self.page = page = Page(model_name=model_name)
        self._requests = RequestMetrics(page)
        self.fleet = FleetMetrics(page)
        recorder = Recorder(trace, lambda name: catalog.offer(name).model, page) if trace else None
        self.journals = Journals(model_name, self._requests, recorder)
        strangers = page.counter("baton:unauthenticated_requests_total", "Calls without a valid API key.", ())
        strangers.series[()] = callers.refused
        page.gauge("baton:serving", "1 while a request can be served.", ("model_name",), self._serving_by_model)
        page.gauge("baton:config_valid", "0 while --config is refused.", (), lambda: [((), not config.error)])
        show_queues(page, catalog)
        show_workers(page, catalog)
        show_links(page, catalog)

    @property
    def serving(self) -> bool:
        return any(serving for _, serving in self._serving_by_model())

    def configured(self) -> None:
        """To be called whenever tenants, models or rules have changed."""
        for offer in self._catalog.offers.values():
            for tenant in self._callers.by_name:
                self._requests.start_at_zero(offer.model, tenant, pools_open_to(offer.rules, tenant))

    def status(self) -> status_pb2.GetStatusResponse:
        requests, config, first = self._requests, self._config, self._catalog.offer(None).pools[DEFAULT_POOL]
        status = status_pb2.GetStatusResponse(
            model=first.name.model,
            revision=first.weights,
            version=self._version,
            placement=self._settings.placement,
            serving=self.serving,
            draining=self.journals.draining,
            max_queued_requests=self._settings.max_queued_requests,
            config_error=config.error.encode(errors="replace").decode(),
            config_reloads=config.reloads,
            uptime_s=time.monotonic() - self._began_s,
            requests_ended=total(requests.successes) + total(requests.errors),
            errors=total(requests.errors),
            prompt_tokens=total(requests.prompt_tokens),
            output_tokens=total(requests.output_tokens),
            preemptions=total(self.fleet.preemptions),
            requests_prepared=sum(times.count for times in requests.prepare_times.series.values()),
            prepare_seconds=sum(times.sum for times in requests.prepare_times.series.values()),
        )
        status.MergeFrom(fleet_status(self._catalog.pools, self._callers.by_name))
        return status

    def _serving_by_model(self) -> list[tuple[tuple[str], bool]]:
        return [((name,), offer.serving and not self.journals.draining) for name, offer in self._catalog.offers.items()]
