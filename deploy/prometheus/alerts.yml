# Each alert counts the nodes of a cluster that have had one problem for some minutes, so one
# cause is one alert however many nodes it hits. Needs recording-rules.yml.
# Grafana's alerts are made from this file by dashboards/source/generate.py.
groups:
  - name: rdma-health-alerts
    interval: 30s
    rules:
      - alert: RdmaLauncherNotReady
        expr: |
          count by (cluster, problem, launcher, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="launcher_not_ready"}
            >= 2 * 60
          )
        labels: {severity: critical}
        annotations:
          summary: >-
            RDMA jobs started by {{ $labels.launcher }} fail on {{ $value }} node(s) of
            {{ $labels.cluster }}: {{ or $labels.code "no finding" }}
          nodes: &nodes >-
            {{ $match := printf "cluster=%q,problem=%q,launcher=%q,code=%q,step=%q,trait=%q"
            $labels.cluster $labels.problem $labels.launcher $labels.code $labels.step $labels.trait -}}
            {{ range $i, $node := printf "instance:rdma_health_problem:start_time_seconds{%s}" $match | query | sortByLabel "instance" -}}
            {{ if eq $i 10 }} and more{{ else if lt $i 10 }}{{ if $i }}, {{ end }}{{ $node.Labels.instance }}{{ end -}}
            {{ end }}
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmalaunchernotready

      - alert: RdmaNodeFailing
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_failing"}
            >= 2 * 60
          )
        labels: {severity: critical}
        annotations:
          summary: >-
            RDMA jobs fail on {{ $value }} node(s) of {{ $labels.cluster }}, whatever starts them:
            {{ $labels.code }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodefailing

      - alert: RdmaNodeSuspected
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_suspected"}
            >= 15 * 60
          )
        labels: {severity: info}
        annotations:
          summary: >-
            Jobs have blamed {{ $value }} node(s) of {{ $labels.cluster }} for {{ $labels.code }},
            and no retest has decided that
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodesuspected

      - alert: RdmaSubmitLimitDrift
        expr: |
          count by (cluster, problem, launcher, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="submit_limit_drift"}
            >= 2 * 60
          )
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} submit host(s) of {{ $labels.cluster }} send {{ $labels.launcher }} jobs
            a memlock limit below what the compute nodes need
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmasubmitlimitdrift

      - alert: RdmaTrialFailing
        expr: |
          count by (cluster, problem, step) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="trial_failing"}
            >= 10 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            Trials fail at step {{ $labels.step }} on {{ $value }} node(s) of
            {{ $labels.cluster }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmatrialfailing

      - alert: RdmaTrialStuck
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="trial_stuck"}
            >= 5 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            Trials hang or crash on {{ $value }} node(s) of {{ $labels.cluster }}:
            {{ $labels.code }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmatrialstuck

      - alert: RdmaRestartLowersLimit
        expr: |
          count by (cluster, problem, launcher) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="restart_lowers_limit"}
            >= 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            A restart or reboot would lower the limits of {{ $labels.launcher }} on {{ $value }}
            node(s) of {{ $labels.cluster }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmarestartlowerslimit

      - alert: RdmaNodeDiffersFromPeers
        expr: |
          count by (cluster, problem, trait) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="differs_from_peers"}
            >= 30 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} node(s) of {{ $labels.cluster }} differ from their peers in
            {{ $labels.trait }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodediffersfrompeers

      - alert: RdmaRailDiffersFromPeers
        expr: |
          count by (cluster, problem, trait) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="rail_differs_from_peers"}
            >= 10 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            Jobs across {{ $value }} node(s) of {{ $labels.cluster }} and their peers may fail:
            {{ $labels.trait }} differs
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaraildiffersfrompeers

      - alert: RdmaNodeWarning
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_warning"}
            >= 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} node(s) of {{ $labels.cluster }} warn of {{ $labels.code }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodewarning

      - alert: RdmaSubmitHostWarning
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="submit_host_warning"}
            >= 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            Jobs from {{ $value }} submit host(s) of {{ $labels.cluster }} are at risk:
            {{ $labels.code }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmasubmithostwarning

      - alert: RdmaJobsAtRisk
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="jobs_at_risk"}
            >= 5 * 60
          )
        labels: {severity: info}
        annotations:
          summary: >-
            Some users' jobs are at risk on {{ $value }} node(s) of {{ $labels.cluster }}:
            {{ $labels.code }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmajobsatrisk

      - alert: RdmaStatusUnknown
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="status_unknown"}
            >= 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            rdma-health cannot tell whether jobs work on {{ $value }} node(s) of
            {{ $labels.cluster }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmastatusunknown

      - alert: RdmaCollectionStale
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="collection_stale"}
            >= 5 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            rdma-health serves old data on {{ $value }} node(s) of {{ $labels.cluster }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmacollectionstale

      - alert: RdmaExporterDown
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="exporter_down"}
            >= 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            rdma-health does not answer on {{ $value }} node(s) of {{ $labels.cluster }}
          nodes: *nodes
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaexporterdown

      - alert: RdmaExporterAbsent
        expr: |
          group by (cluster) (last_over_time(up{job="rdma-health"}[2h]))
          unless group by (cluster) (up{job="rdma-health"})
          or absent(last_over_time(up{job="rdma-health"}[2h]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Prometheus has no rdma-health targets{{ with $labels.cluster }} in {{ . }}{{ end }}
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaexporterabsent

      # The remaining alerts watch a scheduled `preflight --metrics`. Without one, they never fire.
      - alert: RdmaPreflightFailed
        expr: |
          max by (cluster, host, device, code) (cause:rdma_health_preflight_hosts{severity="fail"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The fabric test of {{ $labels.cluster }} failed: {{ $labels.code }} on
            {{ with $labels.host }}{{ . }}{{ else }}{{ $value }} node(s){{ end -}}
            {{ with $labels.device }}, {{ . }}{{ end }}
          nodes: &hosts >-
            {{ $match := printf "cluster=%q,code=%q,device=%q" $labels.cluster $labels.code $labels.device -}}
            {{ range $i, $node := printf "group by (host) (host:rdma_health_preflight_finding{%s})" $match | query | sortByLabel "host" -}}
            {{ if eq $i 10 }} and more{{ else if lt $i 10 }}{{ if $i }}, {{ end }}{{ $node.Labels.host }}{{ end -}}
            {{ end }}
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightfailed

      - alert: RdmaPreflightWarning
        expr: |
          max by (cluster, host, device, code) (cause:rdma_health_preflight_hosts{severity="warn"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The fabric test of {{ $labels.cluster }} warns: {{ $labels.code }} on
            {{ with $labels.host }}{{ . }}{{ else }}{{ $value }} node(s){{ end -}}
            {{ with $labels.device }}, {{ . }}{{ end }}
          nodes: *hosts
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightwarning

      # A run that also has a warning has the status warn, so its findings are checked too.
      - alert: RdmaPreflightUnknown
        expr: |
          group by (cluster) (
            (
              rdma_health_preflight_status{status="unknown"} == 1
              or rdma_health_preflight_finding{severity="unknown"}
              or sum by (cluster, instance) (rdma_health_preflight_links{result!="unknown"}) == 0
            )
            and on (cluster, instance) instance:rdma_health_preflight_newest
          )
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: >-
            For over a day, the fabric test of {{ $labels.cluster }} could not tell whether all
            links work
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightunknown

      - alert: RdmaPreflightStale
        expr: |
          time() - cluster:rdma_health_preflight_end:timestamp_seconds > 26 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            No fabric test of {{ $labels.cluster }} has ended for over a day
          runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightstale
