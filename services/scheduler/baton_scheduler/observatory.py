"""All that an operator can see of the scheduler: the status, and the page of metrics."""

import time
from importlib.metadata import version

from baton.rpc.stubs import fleet_pb2, status_pb2
from baton.settings import SchedulerSettings
from baton_scheduler.journal import Journals
from baton_scheduler.metrics.fleet import FleetMetrics, show_links, show_workers
from baton_scheduler.metrics.requests import RequestMetrics
from baton_scheduler.metrics.series import Page, total
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.links import Pair, Verdict
from baton_scheduler.policy.workers import Worker
from baton_scheduler.recording.file import TraceFile
from baton_scheduler.recording.recorder import Recorder
from baton_scheduler.validation import ServedModel
from baton_scheduler.vitals import Vitals


class Observatory:
    def __init__(
        self, model: ServedModel, settings: SchedulerSettings, dispatcher: Dispatcher, trace: TraceFile | None
    ) -> None:
        self._model, self._placement, self._dispatcher = model, settings.placement, dispatcher
        self._version, self._began_s = version("baton-llm"), time.monotonic()
        self._vitals: dict[Worker, Vitals] = {}
        self.page = page = Page(model_name=model.name)
        self._requests = RequestMetrics(page, model.max_model_len)
        self.fleet = FleetMetrics(page)
        self.journals = Journals(model.name, self._requests, Recorder(trace, model, page) if trace else None)
        page.gauge("baton:serving", "1 while a request can be served.", (), lambda: [((), self.serving)])
        page.gauge("vllm:num_requests_waiting", "Requests in the queue.", (), lambda: [((), dispatcher.queued)])
        show_workers(page, dispatcher, self._vitals)
        show_links(page, dispatcher)

    @property
    def serving(self) -> bool:
        return self._dispatcher.serving and not self.journals.draining

    def joined(self, worker: Worker, hello: fleet_pb2.Hello) -> None:
        self._vitals[worker] = Vitals(hello.hardware, dict(hello.versions))
        self.fleet.joined(worker)

    def reported(self, worker: Worker, report: fleet_pb2.Report) -> None:
        vitals = self._vitals[worker]
        if report.HasField("steps"):
            self.fleet.stepped(worker, report.steps)
        if report.HasField("load"):
            vitals.waiting = report.load.waiting
        if report.HasField("device_use"):
            vitals.use.CopyFrom(report.device_use)
        if report.HasField("cost"):
            vitals.step_cost.CopyFrom(report.cost)

    def left(self, worker: Worker) -> None:
        del self._vitals[worker]
        self.fleet.left(worker)

    def status(self) -> status_pb2.GetStatusResponse:
        dispatcher, requests = self._dispatcher, self._requests
        workers = sorted(self._vitals, key=lambda worker: (worker.role == "decode", worker.id))
        return status_pb2.GetStatusResponse(
            model=self._model.name,
            revision=self._model.identity or next((worker.link.weights for worker in workers), ""),
            version=self._version,
            placement=self._placement,
            serving=self.serving,
            draining=self.journals.draining,
            queued=dispatcher.queued,
            max_queued_requests=dispatcher.max_queued,
            workers=map(self._worker_status, workers),
            links=map(_link_status, dispatcher.links.overview.worst),
            link_counts={str(state): count for state, count in dispatcher.links.overview.counts.items()},
            uptime_s=time.monotonic() - self._began_s,
            requests_ended=total(requests.successes) + total(requests.errors),
            errors=total(requests.errors),
            prompt_tokens=total(requests.prompt_tokens),
            output_tokens=total(requests.output_tokens),
            preemptions=total(self.fleet.preemptions),
            requests_prepared=sum(times.count for times in requests.prepare_times.series.values()),
            prepare_seconds=sum(times.sum for times in requests.prepare_times.series.values()),
        )

    def _worker_status(self, worker: Worker) -> status_pb2.WorkerStatus:
        vitals = self._vitals[worker]
        return status_pb2.WorkerStatus(
            id=worker.id,
            role=worker.role,
            state=self._dispatcher.state_of(worker),
            pid=worker.pid,
            device=worker.device,
            running=worker.running,
            waiting=vitals.waiting,
            kv_blocks_total=worker.kv_blocks_total,
            kv_blocks_held=worker.kv_blocks_held,
            block_size=worker.link.block_size,
            max_num_seqs=worker.max_num_seqs,
            max_num_batched_tokens=worker.max_num_batched_tokens,
            max_model_len=worker.max_model_len,
            dtype=worker.link.dtype,
            transport=worker.link.transport,
            hardware=vitals.hardware,
            versions=vitals.versions,
            step_cost=vitals.step_cost if worker.cost else None,
            memory_used_bytes=vitals.measured("memory_used_bytes"),
            memory_total_bytes=vitals.measured("memory_total_bytes"),
            peak_memory_bytes=vitals.measured("memory_peak_bytes"),
            compute_use=vitals.measured("compute_use"),
            bandwidth_use=vitals.measured("bandwidth_use"),
            power_watts=vitals.measured("power_watts"),
            gpu_uuid=vitals.use.gpu_uuid,
        )


def _link_status(pair: Pair) -> status_pb2.LinkStatus:
    verdict = pair.verdict or Verdict()
    return status_pb2.LinkStatus(
        prefill_worker=pair.prefill.id,
        decode_worker=pair.decode.id,
        state=pair.state,
        transport=pair.decode.link.transport,
        gb_per_s=verdict.gb_per_s,
        plain_copy_gb_per_s=verdict.plain_copy_gb_per_s,
        problem=verdict.failure or verdict.slow_cause,
    )
