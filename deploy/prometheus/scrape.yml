# A complete Prometheus configuration. Run it as it is, or merge it into yours.
rule_files:
  - recording-rules.yml
  - alerts.yml

scrape_configs:
  # The rules and dashboards look for this job name.
  - job_name: rdma-health
    scrape_interval: 30s
    static_configs:
      # List the hosts that jobs are submitted from as well as the compute nodes.
      # Hosts are compared only with others of the same `cluster`.
      - labels: {cluster: alpha}
        targets: ["head:10791", "n001:10791", "n002:10791"]
    relabel_configs:
      # Set `instance` to the host name without the port, unless the target already has that label.
      - source_labels: [instance, __address__]
        regex: ';(.+):\d+'
        target_label: instance
