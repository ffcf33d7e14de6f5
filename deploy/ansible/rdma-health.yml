---
- name: Roll out rdma-health
  hosts: "{{ rdma_health_hosts | default('all') }}"
  become: true
  gather_facts: false
  roles:
    - rdma_health
