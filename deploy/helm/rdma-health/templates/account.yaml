{{- if .Values.condition.enabled }}
{{- $name := include "rdma-health.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rdma-health.metadata" (list . dict) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "rdma-health.labels" . | nindent 4 }}
rules:
  # This is needed even without enforcement, to remove an earlier taint from a repaired node.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "rdma-health.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# RBAC can only grant access to every field of every node. This policy restricts a pod to
# rdma-health's own condition, taint and label, on the node where the pod runs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "rdma-health.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-ours
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  # Each variable is a pair of values: the one before the change, and the one after it.
  variables:
    - name: nodes
      expression: "[dyn(oldObject), dyn(object)]"
    - name: taints
      expression: >-
        variables.nodes.map(n, n.spec.?taints.orValue([]).filter(t,
        t.key != "rdma-health/unhealthy" || t.effect != "NoSchedule"))
    - name: conditions
      expression: >-
        variables.nodes.map(n, n.status.?conditions.orValue([]).filter(c, c.type != "RDMAUnhealthy"))
    {{- $parts := dict "metadata" "labels,managedFields" "spec" "taints" "status" "conditions" "labels" "rdma-health/tainted" }}
    {{- range $part, $_ := $parts }}
    - name: {{ $part }}
      expression: variables.nodes.map(n, n.{{ eq $part "labels" | ternary "metadata.?labels.orValue({})" $part }})
    {{- end }}
  validations:
    - message: rdma-health may change only the node that it runs on
      expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
        == [object.metadata.name]
    - message: rdma-health may change no other taint
      expression: variables.taints[0] == variables.taints[1]
    - message: rdma-health may change no other condition
      expression: >-
        variables.conditions.all(list, list.all(c, variables.conditions.all(other, c in other)))
    {{- range $part, $free := $parts }}
    - message: rdma-health may change nothing else in a node's {{ $part }}
      expression: >-
        variables.{{ $part }}.all(part, part.all(key, key in {{ splitList "," $free | toJson }}
        || variables.{{ $part }}.all(other, key in other && other[key] == part[key])))
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "rdma-health.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
