version: 1

tenant_defaults:
  requests_per_minute: 600
  excess_max_tokens: cut

tenants:
  search:
    key_files: [keys/search]
    weight: 3
    highest_priority: -10
    requests_per_minute: null
  batch:
    key_files: [keys/batch]
    tokens_per_minute: 200000
    max_output_tokens: 1024
    excess_max_tokens: refuse

pools:
  offline:
  long:
  canary:
    model: models/small-v2

rules:
  - tenants: [batch]
    pools: {offline: 1}
    fall_back: false
  - min_prompt_tokens: 2000
    pools: {long: 1}
  - pools: {default: 95, canary: 5}

models:
  large:
    model: models/large
    load_format: dummy
    max_model_len: 2048
    max_input_tokens: 1024
    max_output_tokens: 512
    pools:
      essays:
    rules:
      - min_output_tokens: 256
        max_output_tokens: 512
        max_prompt_tokens: 100
        pools: {essays: 1}
