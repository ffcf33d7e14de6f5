---
# meta/argument_specs.yml describes each variable.
rdma_health_package_dirs:
  - "{{ role_path }}/../../../../target/packages"
  - "{{ role_path }}/../../../../target/packages-aarch64"
  - "{{ role_path }}/../../../../target/packages-x86_64"
rdma_health_version: ""
rdma_health_config: null
rdma_health_hook_settings: null
rdma_health_hooks: []
rdma_health_hooks_despite_missing_nodes: false
rdma_health_slurm_conf: /etc/slurm/slurm.conf
rdma_health_sge_admin_host: "{{ ansible_play_hosts | first }}"
rdma_health_sge_queues: [all.q]
rdma_health_scheduler_environment: {}
rdma_health_retest_host: null
rdma_health_retest_args: []
