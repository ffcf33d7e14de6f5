---
- name: Refresh the lists of packages
  ansible.builtin.command:
    argv: "{{ rdma_health_format.refresh }}"
  changed_when: true

- name: Install from the repository
  vars:
    rdma_health_pin: "{{ rdma_health_format.before_version ~ rdma_health_version if rdma_health_version else '' }}"
  ansible.builtin.command:
    argv: "{{ rdma_health_format.install + ['rdma-health' ~ rdma_health_pin] }}"
  environment:
    DEBIAN_FRONTEND: noninteractive
  changed_when: true
