{{- /*
A pod that is stopped cannot tell an uninstall from a reboot or an upgrade, and a failed node must
stay tainted through those. So this Job removes the conditions and taints instead. It runs after the
pods' service account is deleted, so that no pod can set them again. It runs even if the condition
is disabled, because it may have been enabled earlier.
*/}}
{{- $name := printf "%s-cleanup" (include "rdma-health.name" .) }}
{{- define "rdma-health.hook" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "rdma-health.hook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- include "rdma-health.hook" 0 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- include "rdma-health.hook" 0 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "rdma-health.hook" 1 | nindent 2 }}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      # The Job uses the DaemonSet's nodes and network, which have the image and reach the API.
      hostNetwork: true
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ include "rdma-health.tolerations" . }}
      containers:
        - name: cleanup
          {{- include "rdma-health.image" . | nindent 10 }}
          args: [node-condition, --remove-all]
          {{- include "rdma-health.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
