# A pod whose job starts only if it can allocate RDMA queues and memory.
# Set both images, the job's command, and your device plugin's resource.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  hostNetwork: true
  # NCCL needs more shared memory than a container's default of 64 MiB.
  volumes:
    - name: shm
      emptyDir: {medium: Memory}
  initContainers:
    # Give this container the same user, capabilities, devices and NCCL or UCX settings as the job,
    # or its result says nothing about the job. It checks only its own pod, even in an indexed Job.
    - name: preflight
      image: registry.example.org/rdma-health:0.2.0
      # With the command `true`, only a failure stops the pod. A warning or an unknown exits with 0.
      args: [preflight, --, "true"]
      terminationMessagePolicy: FallbackToLogsOnError
      resources: &resources
        limits: {rdma/hca: 1}
      volumeMounts: &mounts
        - {name: shm, mountPath: /dev/shm}
      securityContext: &user
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  containers:
    - name: train
      image: registry.example.org/train:1
      command: [./train]
      resources: *resources
      volumeMounts: *mounts
      securityContext: *user
