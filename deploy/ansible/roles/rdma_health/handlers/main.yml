---
- name: Reload rdma-health
  ansible.builtin.systemd_service:
    name: rdma-health
    state: reloaded
  when: rdma_health_is_there

- name: Reconfigure Slurm
  ansible.builtin.command:
    argv: [scontrol, reconfigure]
  environment: "{{ {'SLURM_CONF': rdma_health_slurm_conf} | combine(rdma_health_scheduler_environment) }}"
  changed_when: true
  run_once: true # noqa: run-once[task]
