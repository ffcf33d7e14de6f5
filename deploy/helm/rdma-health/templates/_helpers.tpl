{{- define "rdma-health.name" -}}
{{ contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "rdma-health.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rdma-health.labels" -}}
{{ include "rdma-health.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The argument is a list of the template context and any further labels. */}}
{{- define "rdma-health.metadata" -}}
{{- $root := first . -}}
name: {{ include "rdma-health.name" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "rdma-health.labels" $root | nindent 2 }}
  {{- range $key, $value := last . }}
  {{ quote $key }}: {{ quote $value }}
  {{- end }}
{{- end }}

{{- define "rdma-health.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
{{- end }}

{{- define "rdma-health.unprivileged" -}}
securityContext:
  runAsUser: 10792
  runAsGroup: 10792
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The pod must tolerate rdma-health's own taint, because only the pod can remove it. */}}
{{- define "rdma-health.tolerations" -}}
{{ append .Values.tolerations (dict "key" "rdma-health/unhealthy" "operator" "Exists") | toJson }}
{{- end }}
