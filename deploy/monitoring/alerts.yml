# Each alert is about one scheduler, or one of its models or pools. `namespace` is there on Kubernetes, for routing.
groups:
  - name: baton-fleet
    rules:
      # A new pod downloads its model before it answers, which is no trouble while another of its Service does.
      - alert: BatonDown
        expr: >
          up{job="baton"} == 0
          unless (max_over_time(up{job="baton"}[1d]) == 0 and on (namespace, service) up{job="baton"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The scheduler at {{ $labels.instance }} does not answer.
          runbook: docs/runbook.md#batondown

      # On Kubernetes, a pod that cannot be placed is no target, and so is never down.
      - alert: BatonMissing
        expr: absent(up{job="baton"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus knows of no scheduler.
          runbook: docs/runbook.md#batonmissing

      - alert: BatonNotServing
        expr: baton:serving{job="baton"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No request for {{ $labels.model_name }} can be served.
          runbook: docs/runbook.md#batonnotserving

      - alert: BatonRestarting
        expr: changes(process_start_time_seconds{job="baton"}[30m]) > 1
        labels: { severity: warning }
        annotations:
          summary: The scheduler at {{ $labels.instance }} restarted {{ $value }} times in 30 minutes.
          runbook: docs/runbook.md#batonrestarting

      - alert: BatonConfigRefused
        expr: baton:config_valid{job="baton"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The scheduler at {{ $labels.instance }} has refused a change of its config.
          runbook: docs/runbook.md#batonconfigrefused

      - alert: BatonWorkerLost
        expr: sum by (namespace, instance, model_name, role) (increase(baton:workers_lost_total{job="baton"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A {{ $labels.role }} worker left without draining.
          runbook: docs/runbook.md#batonworkerlost

      - alert: BatonWorkerUnpaired
        expr: sum by (namespace, instance, model_name, role) (baton:workers{job="baton", state="unpaired"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A {{ $labels.role }} worker has no peer with which it can share KV.
          runbook: docs/runbook.md#batonworkerunpaired

      - alert: BatonSlowLink
        expr: baton:links{job="baton", state=~"slow|failed"} > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Links between workers whose check says {{ $labels.state }}: {{ $value }}."
          runbook: docs/runbook.md#batonslowlink

      - alert: BatonIdleGpu
        expr: >
          avg_over_time(baton:gpu_compute_utilization{job="baton"}[2m]) < 0.2
          and on (namespace, instance, model_name, pool) vllm:num_requests_waiting{job="baton"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests wait while the GPU of {{ $labels.worker }} is {{ $value | humanizePercentage }} busy.
          runbook: docs/runbook.md#batonidlegpu

  - name: baton-requests
    rules:
      - alert: BatonLastingQueue
        expr: vllm:num_requests_waiting{job="baton"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The queue has not been empty for 5 minutes, and holds {{ $value }} requests.
          runbook: docs/runbook.md#batonlastingqueue

      # Long prompts take long by nature.
      - alert: BatonSlowFirstToken
        expr: >
          histogram_quantile(0.95, sum by (namespace, instance, model_name, pool, le) (
            rate(vllm:time_to_first_token_seconds_bucket{job="baton", prompt_length!="long"}[5m])
          )) > 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over {{ $value | humanizeDuration }} for its first token.
          runbook: docs/runbook.md#batonslowfirsttoken

      - alert: BatonSlowStreams
        expr: >
          histogram_quantile(0.95, sum by (namespace, instance, model_name, pool, le) (
            rate(vllm:inter_token_latency_seconds_bucket{job="baton"}[5m])
          )) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One gap between tokens in twenty is over {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#batonslowstreams

      - alert: BatonPreemptions
        expr: >
          sum by (namespace, instance, model_name, pool) (rate(vllm:num_preemptions_total{job="baton"}[5m]))
          / sum by (namespace, instance, model_name, pool) (rate(vllm:request_success_total{job="baton"}[5m]))
          > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: There are {{ $value | printf "%.2f" }} preemptions for each request.
          runbook: docs/runbook.md#batonpreemptions

      # Requests that callers got wrong count neither as errors nor as traffic.
      - alert: BatonErrors
        expr: >
          sum by (namespace, instance, model_name) (rate(baton:request_errors_total{job="baton", fault="server"}[5m]))
          / (
            sum by (namespace, instance, model_name) (rate(baton:request_errors_total{job="baton", fault!="client"}[5m]))
            + sum by (namespace, instance, model_name) (rate(vllm:request_success_total{job="baton"}[5m]))
          ) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their callers."
          runbook: docs/runbook.md#batonerrors

      # A tenant at its own rate limit is no sign of overload.
      - alert: BatonOverloaded
        expr: >
          sum by (namespace, instance, model_name) (
            rate(vllm:admission_rejections_total{job="baton", reason!="rate_limit"}[2m])
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | printf "%.1f" }} requests a second are refused for overload.'
          runbook: docs/runbook.md#batonoverloaded
