# A pod whose job starts only if it would get its queues and memory.
# Set both images, the job's command, and your device plugin's resource.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  hostNetwork: true
  initContainers:
    # It speaks for the job only with the job's user, capabilities, devices and NCCL or UCX settings.
    # It examines its own pod alone, also in an indexed Job.
    - name: preflight
      image: registry.example.org/rdma-health:0.2.0
      # With a command to become, it stops the pod on a failure, and not on a warning or unknown.
      args: [preflight, --, "true"]
      terminationMessagePolicy: FallbackToLogsOnError
      resources: &resources
        limits: {rdma/hca: 1}
      securityContext: &user
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  containers:
    - name: train
      image: registry.example.org/train:1
      command: [./train]
      resources: *resources
      securityContext: *user
