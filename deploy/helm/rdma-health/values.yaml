# docs/kubernetes.md describes the chart.

image:
  repository: localhost/rdma-health
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Select the nodes that have RDMA devices.
nodeSelector: {}
affinity: {}
# By default the pods also run on nodes that are tainted for other reasons.
tolerations:
  - {operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
# These apply to each container of the pod.
resources:
  requests: {cpu: 5m, memory: 16Mi}

# Set this if your RDMA pods run as a user other than root. IPC_LOCK does not exempt such pods from
# the memlock limit, so a low limit then fails the node. Otherwise a low limit only warns.
nonRootPods: false

# The daemon's TCP port, on the host's network.
port: 10791
# The text of config.toml.
config: ""
# A Secret with `web.yml` and the files that it names, for TLS and passwords.
webConfigSecret: ""

reader:
  # The reader reads the files that only root can. Without it, they are reported as `unreadable`.
  enabled: true

condition:
  # Publishes the verdict as the node condition RDMAUnhealthy.
  enabled: true
  interval: 1m
  # The codes of the findings for which a node is also tainted, or [all].
  enforceCodes: []
  # At most this many nodes are tainted at a time.
  maxTainted: 10

# The next three sections create objects for the Prometheus operator and for Grafana's sidecar.
# Set `labels` to the labels by which those select their objects.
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
