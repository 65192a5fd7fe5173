# The same stack with no GPU, and a model small enough for that: docker compose -f compose.yaml -f compose.cpu.yaml up
x-model: &model
  BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-worker: &worker
  environment:
    <<: *model
    BATON_DEVICE: cpu
    # Left to itself each worker would take every core, and they would spin on each other's.
    BATON_THREADS: ${BATON_THREADS:-2}

services:
  scheduler:
    environment: *model
  prefill:
    <<: *worker
    deploy: !reset null
  decode:
    <<: *worker
    deploy: !reset null
