# Passes traffic between nodes, with one pod on each. Pod 0 prints the result.
# Set the image, your device plugin's resource, and the number of nodes (in completions,
# parallelism and --ranks).
apiVersion: v1
kind: Service
metadata:
  name: rdma-preflight
spec:
  # This headless Service gives pod 0 the DNS name to which the other pods connect.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: rdma-preflight}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rdma-preflight
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A run that warns or is unknown, as when a pod starts too late, is repeated once. One that fails
  # is not, and ends no other pod, so that pod 0's log stays.
  backoffLimitPerIndex: 1
  podFailurePolicy:
    rules:
      - action: FailIndex
        onExitCodes: {containerName: preflight, operator: In, values: [86]}
  template:
    spec:
      restartPolicy: Never
      subdomain: rdma-preflight
      # Use the same network as your jobs. For a secondary network, replace the next two lines with
      # that network's annotation.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {batch.kubernetes.io/job-name: rdma-preflight}
      # On a GPU node, preflight warns of a container's default of 64 MiB of shared memory.
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
      containers:
        - name: preflight
          image: registry.example.org/rdma-health:0.2.0
          # The timeout is long because pods can start minutes apart while images are pulled.
          args:
            - preflight
            - --ranks=2
            - --rendezvous=rdma-preflight-0.rdma-preflight
            - --timeout=5m
            - --fail-status=86
          # Without a key, any pod that reaches pod 0 can join as a rank. Set one with:
          #   head -c 16 /dev/urandom | base64 | kubectl create secret generic rdma-preflight --from-file=key=/dev/stdin
          env:
            - name: RDMA_HEALTH_RUN_KEY
              valueFrom:
                secretKeyRef: {name: rdma-preflight, key: key, optional: true}
          resources:
            limits: {rdma/hca: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
