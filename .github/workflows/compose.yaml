# What needs a Docker engine: builds the image, and runs the CPU stack with Jaeger, Prometheus and Grafana.
name: compose

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  COMPOSE_FILE: compose.yaml:compose.cpu.yaml
  COMPOSE_PROFILES: monitoring
  BATON_PLACEMENT: split # `auto` would not hand off so short a prompt
  BATON_THREADS: "1"

defaults:
  run:
    shell: bash # for pipefail

jobs:
  cpu-stack:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - name: Build the image
        run: docker compose build

      - name: Start the stack, and wait until it is healthy
        run: docker compose up --wait --wait-timeout 900 --scale decode=2

      - name: Check a worker's container
        run: docker compose exec decode baton doctor

      - name: Get an answer through the split path
        run: |
          curl --fail-with-body --silent 127.0.0.1:8000/v1/completions --output reply.json --json \
            '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": "Hello", "max_tokens": 8, "ignore_eos": true}'
          cat reply.json
          jq --exit-status '.usage.completion_tokens == 8 and .route.transport == "nixl"' reply.json

      - name: Find its trace in Jaeger, also in a new container
        run: |
          trace=127.0.0.1:16686/api/traces/$(jq --raw-output .route.trace_id reply.json)
          find_trace() {
            for _ in {1..30}; do
              curl --fail --silent "$trace" | jq --exit-status '[.data[0].processes[].serviceName] | unique | length == 3' && return
              sleep 2
            done
            return 1
          }
          find_trace
          docker compose up --wait --force-recreate --no-deps jaeger
          find_trace

      - name: Check that Prometheus scrapes the scheduler
        run: |
          for _ in {1..30}; do
            curl --fail --silent 127.0.0.1:9090/api/v1/targets |
              jq --exit-status 'any(.data.activeTargets[]; .labels.instance == "scheduler:8000" and .health == "up")' && exit
            sleep 2
          done
          exit 1

      - name: Stop, and check that each of Baton's services left by itself
        run: |
          docker compose stop
          docker compose ps --all --format json scheduler prefill decode | jq --exit-status --slurp 'length == 4 and all(.ExitCode == 0)'

      - name: Show the logs
        if: failure()
        run: docker compose logs
