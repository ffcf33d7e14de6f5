{{- /* files/ holds symlinks, so the chart has the same rules and dashboards as the packages. */}}
{{- with .Values.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "rdma-health.metadata" (list $ .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rdma-health.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # Set the labels that the rules and dashboards use. The pod's name is not among them, because
      # it would give each node new series at every upgrade.
      relabelings:
        - {action: replace, targetLabel: job, replacement: rdma-health}
        - {action: replace, targetLabel: cluster, replacement: {{ quote .cluster }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: labeldrop, regex: pod|container|namespace|endpoint}
      {{- with .endpoint }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rdma-health.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- range list "recording-rules" "alerts" }}
    {{- ($.Files.Get (printf "files/%s.yml" .) | fromYaml).groups | required "files/ lacks the rules" | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdma-health.name" . }}-grafana
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.dashboards.labels }}
data:
  {{- range $path, $_ := .Files.Glob "files/*.json" }}
  rdma-health-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
