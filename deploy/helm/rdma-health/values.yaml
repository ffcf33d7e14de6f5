# docs/kubernetes.md explains these.

image:
  repository: localhost/rdma-health
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The nodes with RDMA devices.
nodeSelector: {}
affinity: {}
# A node that others have taken out is still watched.
tolerations:
  - {operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
# Of each container.
resources:
  requests: {cpu: 5m, memory: 16Mi}

# Whether your RDMA pods run as another user than root. IPC_LOCK cannot free those, so a low memlock
# limit then fails the node. Otherwise it only warns.
nonRootPods: false

# On the host's network.
port: 10791
# The text of config.toml.
config: ""
# A Secret with `web.yml` and the files that it names, for TLS and passwords.
webConfigSecret: ""

reader:
  # Without it, what only root can read is `unreadable`.
  enabled: true

condition:
  # Keeps the node condition RDMAUnhealthy.
  enabled: true
  interval: 1m
  # The findings for which a node is also tainted, or [all].
  enforceCodes: []
  # The most nodes that are kept tainted.
  maxTainted: 10

# These three are for the Prometheus operator and Grafana's sidecar, which select by `labels`.
podMonitor:
  enabled: false
  labels: {}
  # Hosts are compared only with others of the same `cluster` label.
  cluster: kubernetes
  # Further fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
