apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rdma-health.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rdma-health.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        {{- include "rdma-health.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ .Values.config | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: daemon
    spec:
      hostPID: true
      hostNetwork: true
      # Only the container `condition` gets a token.
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- if .Values.condition.enabled }}
      serviceAccountName: {{ include "rdma-health.name" . }}
      {{- end }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ include "rdma-health.tolerations" . }}
      containers:
        - name: daemon
          {{- include "rdma-health.image" . | nindent 10 }}
          # The container starts as root only to remove its memlock limit, which each trial lowers
          # again, and to make two symlinks. The first is needed because the container's own /dev
          # has only the devices that existed when it started. The second is needed because
          # systemctl does nothing unless /run shows that systemd has booted.
          # The daemon runs as uid 1, because dbus-daemon refuses a uid that the host does not
          # know, and every host has a user with uid 1.
          command:
            - sh
            - -ec
            - |
              [ ! -e /dev/infiniband ] || mv /dev/infiniband /dev/infiniband.at-start
              ln -s /host/dev/infiniband /dev/infiniband
              ln -sfn /host/run/systemd /run/systemd
              exec prlimit --memlock=unlimited --nofile=4096 --core=0 \
                setpriv --reuid=1 --regid=10791 --clear-groups --no-new-privs \
                  --inh-caps=-all --bounding-set=-all rdma-health "$@"
            - sh
          args:
            - serve
            - --path.rootfs=/host
            - --web.listen-address=:{{ int .Values.port }}
            - --web.socket=/run/rdma-health/http.sock
            {{- if .Values.condition.enabled }}
            - --web.fresh-uid=10792
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/rdma-health-web/web.yml
            {{- end }}
          env:
            - {name: STATE_DIRECTORY, value: /var/lib/rdma-health}
            - {name: SYSTEMD_IGNORE_CHROOT, value: "1"}
            {{- if .Values.nonRootPods }}
            - {name: RDMA_HEALTH_KUBERNETES__NON_ROOT_PODS, value: "true"}
            {{- end }}
          securityContext: &starts-as-root
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          {{- $probe := .Values.webConfigSecret | empty | ternary "httpGet: {path: /healthz, port: http}" "tcpSocket: {port: http}" }}
          startupProbe:
            {{ $probe }}
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 60
          # Like the packaged service's watchdog, this restarts a daemon whose cycle is stuck.
          livenessProbe:
            {{ $probe }}
            timeoutSeconds: 10
            periodSeconds: 30
            failureThreshold: 4
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - &host {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: config, mountPath: /etc/rdma-health, readOnly: true}
            - {name: state, mountPath: /var/lib/rdma-health}
            - {name: reader-socket, mountPath: /run}
            - {name: http-socket, mountPath: /run/rdma-health}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/rdma-health-web, readOnly: true}
            {{- end }}
        {{- if .Values.reader.enabled }}
        - name: reader
          {{- include "rdma-health.image" . | nindent 10 }}
          {{- $capabilities := "-all,+dac_read_search,+syslog,+sys_ptrace,+sys_admin" }}
          # Like the packaged reader, this one has no network and does not run as the daemon's user.
          command:
            - unshare
            - --net
            - setpriv
            - --reuid=10793
            - --regid=10791
            - --clear-groups
            - --no-new-privs
            - --bounding-set={{ $capabilities }}
            - --inh-caps={{ $capabilities }}
            - --ambient-caps={{ $capabilities }}
            - rdma-health
          args: [reader, --listen, --path.rootfs=/host]
          securityContext: *starts-as-root
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - *host
            - {name: reader-socket, mountPath: /run}
        {{- end }}
        {{- if .Values.condition.enabled }}
        - name: condition
          {{- include "rdma-health.image" . | nindent 10 }}
          args:
            - node-condition
            - --node=$(NODE_NAME)
            - --launcher=kubernetes
            - {{ printf "--interval=%s" .Values.condition.interval | quote }}
            - --max-tainted={{ int .Values.condition.maxTainted }}
            {{- range .Values.condition.enforceCodes }}
            - --enforce-codes={{ . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- include "rdma-health.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: http-socket, mountPath: /run/rdma-health, readOnly: true}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- end }}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: config, configMap: {name: {{ include "rdma-health.name" . }}}}
        - {name: state, emptyDir: {}}
        - {name: reader-socket, emptyDir: {}}
        - {name: http-socket, emptyDir: {}}
        {{- with .Values.webConfigSecret }}
        - {name: web, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- if .Values.condition.enabled }}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rdma-health.metadata" (list . dict) | nindent 2 }}
data:
  config.toml: {{ toJson .Values.config }}
