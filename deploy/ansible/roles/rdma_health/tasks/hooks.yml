---
- name: Add the hooks to slurm.conf
  rdma_health_slurm:
    conf: "{{ rdma_health_slurm_conf }}"
    hooks: "{{ rdma_health_hooks | select('match', 'slurm-') | list }}"
    reached: "{{ omit if rdma_health_hooks_despite_missing_nodes | bool else rdma_health_reached }}"
  environment: "{{ rdma_health_scheduler_environment }}"
  register: rdma_health_slurm
  when: rdma_health_hooks | select('match', 'slurm-') is any
  notify: Reconfigure Slurm

- name: Refuse to pass over a slurm.conf that no host has
  ansible.builtin.fail:
    msg: No host has {{ rdma_health_slurm_conf }}. Set rdma_health_slurm_conf, and include the controller.
  run_once: true # noqa: run-once[task]
  when:
    - rdma_health_hooks | select('match', 'slurm-') is any
    - ansible_play_hosts | map('extract', hostvars, ['rdma_health_slurm', 'found']) | select | list == []

- name: Reconfigure at once
  ansible.builtin.meta: flush_handlers

- name: Add the hooks to Grid Engine
  rdma_health_sge:
    queues: "{{ rdma_health_sge_queues }}"
    hooks: "{{ rdma_health_hooks | select('match', 'sge-') | list }}"
    reached: "{{ omit if rdma_health_hooks_despite_missing_nodes | bool else rdma_health_reached }}"
  environment: "{{ rdma_health_scheduler_environment }}"
  delegate_to: "{{ rdma_health_sge_admin_host }}"
  run_once: true # noqa: run-once[task]
  when: rdma_health_hooks | select('match', 'sge-') is any
