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
