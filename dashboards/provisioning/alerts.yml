# Generated from deploy/prometheus/alerts.yml by dashboards/source/generate.py.
apiVersion: 1
groups:
- orgId: 1
  name: rdma-health-alerts
  folder: RDMA health
  interval: 30s
  rules:
  - uid: RdmaLauncherNotReady
    title: RdmaLauncherNotReady
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, launcher, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="launcher_not_ready"}
            >= 2 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: 'RDMA jobs started by {{ $labels.launcher }} fail on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}: {{ or $labels.code "no finding" }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmalaunchernotready
  - uid: RdmaNodeFailing
    title: RdmaNodeFailing
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_failing"}
            >= 2 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: 'RDMA jobs fail on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}, whatever starts them: {{ $labels.code }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodefailing
  - uid: RdmaNodeSuspected
    title: RdmaNodeSuspected
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_suspected"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: info
    annotations:
      summary: Jobs have blamed {{ $values.A.Value }} node(s) of {{ $labels.cluster }} for {{ $labels.code }}, and no retest has decided that
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodesuspected
  - uid: RdmaSubmitLimitDrift
    title: RdmaSubmitLimitDrift
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, launcher, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="submit_limit_drift"}
            >= 2 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: '{{ $values.A.Value }} submit host(s) of {{ $labels.cluster }} send {{ $labels.launcher }} jobs a memlock limit below what the compute nodes need'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmasubmitlimitdrift
  - uid: RdmaTrialFailing
    title: RdmaTrialFailing
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, step) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="trial_failing"}
            >= 10 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: Trials fail at step {{ $labels.step }} on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmatrialfailing
  - uid: RdmaTrialStuck
    title: RdmaTrialStuck
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="trial_stuck"}
            >= 5 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: 'Trials hang or crash on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}: {{ $labels.code }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmatrialstuck
  - uid: RdmaRestartLowersLimit
    title: RdmaRestartLowersLimit
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, launcher) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="restart_lowers_limit"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: A restart or reboot would lower the limits of {{ $labels.launcher }} on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmarestartlowerslimit
  - uid: RdmaNodeDiffersFromPeers
    title: RdmaNodeDiffersFromPeers
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, trait) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="differs_from_peers"}
            >= 30 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ $values.A.Value }} node(s) of {{ $labels.cluster }} differ from their peers in {{ $labels.trait }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodediffersfrompeers
  - uid: RdmaRailDiffersFromPeers
    title: RdmaRailDiffersFromPeers
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, trait) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="rail_differs_from_peers"}
            >= 10 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: 'Jobs across {{ $values.A.Value }} node(s) of {{ $labels.cluster }} and their peers may fail: {{ $labels.trait }} differs'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaraildiffersfrompeers
  - uid: RdmaNodeWarning
    title: RdmaNodeWarning
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="node_warning"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ $values.A.Value }} node(s) of {{ $labels.cluster }} warn of {{ $labels.code }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmanodewarning
  - uid: RdmaSubmitHostWarning
    title: RdmaSubmitHostWarning
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="submit_host_warning"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: 'Jobs from {{ $values.A.Value }} submit host(s) of {{ $labels.cluster }} are at risk: {{ $labels.code }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmasubmithostwarning
  - uid: RdmaJobsAtRisk
    title: RdmaJobsAtRisk
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem, code) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="jobs_at_risk"}
            >= 5 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: info
    annotations:
      summary: 'Some users'' jobs are at risk on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}: {{ $labels.code }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmajobsatrisk
  - uid: RdmaStatusUnknown
    title: RdmaStatusUnknown
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="status_unknown"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: rdma-health cannot tell whether jobs work on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmastatusunknown
  - uid: RdmaCollectionStale
    title: RdmaCollectionStale
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="collection_stale"}
            >= 5 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: rdma-health serves old data on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmacollectionstale
  - uid: RdmaExporterDown
    title: RdmaExporterDown
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          count by (cluster, problem) (
            time() - instance:rdma_health_problem:start_time_seconds{problem="exporter_down"}
            >= 15 * 60
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: rdma-health does not answer on {{ $values.A.Value }} node(s) of {{ $labels.cluster }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaexporterdown
  - uid: RdmaExporterAbsent
    title: RdmaExporterAbsent
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          group by (cluster) (last_over_time(up{job="rdma-health"}[2h]))
          unless group by (cluster) (up{job="rdma-health"})
          or absent(last_over_time(up{job="rdma-health"}[2h]))
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Prometheus has no rdma-health targets{{ with $labels.cluster }} in {{ . }}{{ end }}
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmaexporterabsent
  - uid: RdmaPreflightFailed
    title: RdmaPreflightFailed
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          max by (cluster, host, device, code) (cause:rdma_health_preflight_hosts{severity="fail"})
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: 'The fabric test of {{ $labels.cluster }} failed: {{ $labels.code }} on {{ with $labels.host }}{{ . }}{{ else }}{{ $values.A.Value }} node(s){{ end -}} {{ with $labels.device }}, {{ . }}{{
        end }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightfailed
  - uid: RdmaPreflightWarning
    title: RdmaPreflightWarning
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          max by (cluster, host, device, code) (cause:rdma_health_preflight_hosts{severity="warn"})
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    annotations:
      summary: 'The fabric test of {{ $labels.cluster }} warns: {{ $labels.code }} on {{ with $labels.host }}{{ . }}{{ else }}{{ $values.A.Value }} node(s){{ end -}} {{ with $labels.device }}, {{ . }}{{
        end }}'
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightwarning
  - uid: RdmaPreflightUnknown
    title: RdmaPreflightUnknown
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          group by (cluster) (
            (
              rdma_health_preflight_status{status="unknown"} == 1
              or rdma_health_preflight_finding{severity="unknown"}
              or sum by (cluster, instance) (rdma_health_preflight_links{result!="unknown"}) == 0
            )
            and on (cluster, instance) instance:rdma_health_preflight_newest
          )
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 26h
    labels:
      severity: warning
    annotations:
      summary: For over a day, the fabric test of {{ $labels.cluster }} could not tell whether all links work
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightunknown
  - uid: RdmaPreflightStale
    title: RdmaPreflightStale
    condition: B
    data:
    - refId: A
      datasourceUid: rdma-health-prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          time() - cluster:rdma_health_preflight_end:timestamp_seconds > 26 * 3600
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: $A > 0
    noDataState: OK
    execErrState: Error
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: No fabric test of {{ $labels.cluster }} has ended for over a day
      runbook_url: file:///usr/share/doc/rdma-health/monitoring.md#rdmapreflightstale
