# prometheus.yml, for a scheduler that serves HTTPS.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The scheduler reports for its workers too. The alerts look for this job's name.
  - job_name: baton
    static_configs:
      - targets: [scheduler:8000]
    scheme: https
    # Its certificate is for the name that clients use, and a scrape sends nothing secret.
    tls_config: {insecure_skip_verify: true}
