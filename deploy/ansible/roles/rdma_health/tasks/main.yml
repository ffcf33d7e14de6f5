---
- name: Install the package
  ansible.builtin.import_tasks: package.yml

- name: Write the settings
  ansible.builtin.import_tasks: settings.yml

- name: Run the service
  ansible.builtin.systemd_service:
    name: rdma-health
    enabled: true
    state: started
  when: rdma_health_is_there

- name: Add the hooks
  ansible.builtin.import_tasks: hooks.yml

- name: Retest blamed nodes
  ansible.builtin.import_tasks: retest.yml
  when: rdma_health_retest_host is not none
