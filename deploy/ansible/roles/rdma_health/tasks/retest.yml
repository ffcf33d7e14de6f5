---
- name: Write the arguments of retest
  ansible.builtin.copy:
    content: "ARGS={{ rdma_health_retest_args | map('quote') | join(' ') | quote }}\n"
    dest: /etc/default/rdma-health-retest
    owner: root
    group: root
    mode: "0644"
  when: inventory_hostname == rdma_health_retest_host

- name: Run the timer of retest on that host alone
  ansible.builtin.systemd_service:
    name: rdma-health-retest.timer
    enabled: "{{ inventory_hostname == rdma_health_retest_host }}"
    state: "{{ 'started' if inventory_hostname == rdma_health_retest_host else 'stopped' }}"
  when: rdma_health_is_there
