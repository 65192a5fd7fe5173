# Jaeger 2 in one process: it takes spans over OTLP, keeps them on disk, and serves its UI.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

processors:
  batch:

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories: # in the volume `traces`
            keys: /tmp/traces/keys
            values: /tmp/traces/values
          ttl:
            spans: ${env:TRACE_RETENTION}
  jaeger_query:
    storage:
      traces: disk
    http:
      endpoint: 0.0.0.0:16686
  healthcheckv2:
    use_v2: true
    http:
      endpoint: 127.0.0.1:13133

service:
  extensions: [jaeger_storage, jaeger_query, healthcheckv2]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [jaeger_storage_exporter]
